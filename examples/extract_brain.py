"""Extracts the brain from an MRI with deepbet's pretrained network, stock and then accelerated.

    python examples/extract_brain.py [SCAN.nii.gz]

Without an argument, the scan is the averaged T1 head in the pydeface package. Both it and deepbet are
under the MIT licence, and only their data files are used.
"""

import argparse
import importlib.metadata
import statistics
import time
from pathlib import Path

import matplotlib.pyplot as plt
import nibabel
import torch
import torch.nn.functional as F

import voxboost
from voxboost.bench.networks import deepbet

SIDE, CALLS = 256, 3


def example_scan() -> Path:
    return Path(str(importlib.metadata.distribution("pydeface").locate_file("pydeface/data/mean_reg2mean.nii.gz")))


def as_trained(scan: torch.Tensor, side: int) -> torch.Tensor:
    """The size and the intensities that deepbet's networks expect."""
    scan = F.interpolate(scan[None, None], (side,) * 3, mode="nearest-exact")
    scan = scan.clamp(*scan[..., ::2, ::2, ::2].quantile(torch.tensor([0.005, 0.995])))
    return ((scan - scan.mean()) / scan.std() * 0.226 + 0.449).contiguous()


@torch.no_grad()
def around_the_brain(path: Path) -> torch.Tensor:
    """A second, coarse network finds the box that the main one looks at."""
    image = nibabel.as_closest_canonical(nibabel.squeeze_image(nibabel.load(path)))
    scan = torch.from_numpy(image.get_fdata().copy()).float()
    rough, box = deepbet("bbox_model")(as_trained(scan, 128))[0, 1] > 0.5, []
    for axis, size in enumerate(scan.shape):
        found = (rough.movedim(axis, 0).float().mean((1, 2)) > 0.02).nonzero() * size / 128
        margin = (found.max() - found.min()) / 10
        box.append(slice(max(int(found.min() - margin), 0), int(found.max() + margin)))
    return as_trained(scan[tuple(box)], SIDE)


@torch.no_grad()
def extract(model: torch.nn.Module, scan: torch.Tensor, name: str) -> tuple[torch.Tensor, float]:
    seconds = []
    for _ in range(1 + CALLS):
        start = time.perf_counter()
        probabilities = model(scan)
        seconds.append(time.perf_counter() - start)
    median = statistics.median(seconds[1:])
    print(f"{name:10}{median:6.2f} s a scan (first call {seconds[0]:.1f} s)")
    return probabilities[0, 1] > 0.5, median


def draw(scan: torch.Tensor, masks: dict[str, torch.Tensor], path: Path) -> None:
    figure, rows = plt.subplots(len(masks), 3, figsize=(9, 6.6), layout="constrained", subplot_kw={"frame_on": False})
    for (title, mask), row in zip(masks.items(), rows, strict=True):
        row[1].set_title(title)
        for axis, panel in enumerate(row):
            panel.imshow(scan.select(axis, SIDE // 2).T, cmap="gray", origin="lower")
            panel.contour(mask.select(axis, SIDE // 2).T, [0.5], colors="#e69f00", linewidths=1.2)
            panel.set(xticks=[], yticks=[])
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scan", nargs="?", type=Path, help="a T1 scan of a head")
    path = parser.parse_args().scan or example_scan()
    scan = around_the_brain(path)
    print(f"deepbet on {path.name}, at {SIDE}³, on {torch.get_num_threads()} threads.")
    model = deepbet()
    expected, stock_seconds = extract(model, scan, "stock")
    mask, seconds = extract(voxboost.accelerate(model), scan, "voxboost")
    print(f"{stock_seconds / seconds:.1f} times faster. {(mask != expected).sum()} of {mask.numel():,} voxels differ.")
    draw(scan[0, 0], {f"stock, {stock_seconds:.2f} s": expected, f"voxboost, {seconds:.2f} s": mask}, Path("demo.png"))
    print("The picture is demo.png.")


if __name__ == "__main__":
    main()
