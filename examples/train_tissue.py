"""Trains a small U-Net twice from one seed, stock and accelerated, to find grey and white matter.

The scan and its tissue maps are the MNI152 2009 template (McConnell Brain Imaging Centre), as
nilearn ships it. A slab of it is held out for the Dice scores.
"""

import argparse
import time
from typing import NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from nilearn import datasets
from rich.progress import track

import voxboost

vars(torch.jit).setdefault("interface", lambda kind: kind)  # MONAI 1.6 needs it to import, and torch 2.16 lacks it
from monai.networks.nets import BasicUNet  # noqa: E402

TISSUES = {1: "grey", 2: "white"}


class Run(NamedTuple):
    losses: list[float]
    dice: list[float]
    seconds: float


def load(resolution: int) -> tuple[torch.Tensor, torch.Tensor]:
    loaders = (datasets.load_mni152_template, datasets.load_mni152_gm_template, datasets.load_mni152_wm_template)
    scan, grey, white = (torch.from_numpy(loader(resolution).get_fdata()).float().contiguous() for loader in loaders)
    return (scan - scan.mean()) / scan.std(), torch.stack([1 - grey - white, grey, white]).argmax(0)


def random_patches(parts: list[torch.Tensor], count: int, side: int) -> torch.Tensor:
    patches = []
    for _ in range(count):
        patch = parts[int(torch.randint(len(parts), ()))]
        for axis in (1, 2, 3):
            patch = patch.narrow(axis, int(torch.randint(patch.shape[axis] - side + 1, ())), side)
        patches.append(patch)
    return torch.stack(patches)


def train(accelerated: bool, scan: torch.Tensor, labels: torch.Tensor, steps: int, patch: int) -> Run:
    # Three slabs from back to front. The middle one is never trained on.
    back, held_out, front = torch.stack([scan, labels]).tensor_split(3, dim=2)
    torch.manual_seed(0)
    model = BasicUNet(
        in_channels=1, out_channels=3, features=(16, 16, 32, 64, 64, 16), norm=("group", {"num_groups": 4})
    )
    if accelerated:
        model = voxboost.accelerate(model)
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    losses, start = [], time.perf_counter()
    for _ in track(range(steps), "voxboost" if accelerated else "stock   "):
        batch = random_patches([back, front], 2, patch)
        optimiser.zero_grad()
        loss = F.cross_entropy(model(batch[:, :1]), batch[:, 1].long())
        loss.backward()
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
    seconds = time.perf_counter() - start
    with torch.no_grad():
        predicted, truth = model.eval()(held_out[None, :1]).argmax(1)[0], held_out[1]
    masks = [(predicted == tissue, truth == tissue) for tissue in TISSUES]
    return Run(losses, [float(2 * (a & b).sum() / (a.sum() + b.sum())) for a, b in masks], seconds)


def compare(steps: int, patch: int, resolution: int) -> dict[str, Run]:
    scan, labels = load(resolution)
    return {name: train(name == "voxboost", scan, labels, steps, patch) for name in ("stock", "voxboost")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", default="training.png", help="where to draw the loss curves")
    options = parser.parse_args()
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "cross-entropy", "yscale": "log"})
    for (name, run), style in zip(compare(options.steps, patch=32, resolution=2).items(), ("-", "--"), strict=True):
        scores = ", ".join(f"{tissue} {dice:.3f}" for tissue, dice in zip(TISSUES.values(), run.dice, strict=True))
        print(f"{name}: {run.seconds:.0f} s, held-out Dice {scores}")
        axes.plot(run.losses, style, linewidth=1, label=name)
    axes.legend()
    figure.savefig(options.plot)


if __name__ == "__main__":
    main()
