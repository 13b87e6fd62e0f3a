"""Small stores, and networks for them."""

from pathlib import Path

import numpy
import torch
import zarr

# Its norm makes each voxel depend on the whole window, so a window in the wrong place shows.
NETS = """
import os
from pathlib import Path
import torch
from torch import nn

def build(channels=1, classes=3, rank=3, padding=1):
    torch.manual_seed(1)
    convolution, norm = (nn.Conv3d, nn.InstanceNorm3d) if rank == 3 else (nn.Conv2d, nn.InstanceNorm2d)
    layers = convolution(channels, 8, 3, padding=padding), norm(8), nn.ReLU(), convolution(8, classes, 1)
    layers[-1].bias.data = -0.4 * layers[-1].weight.data.flatten(1).sum(1)  # so that every class is found
    return nn.Sequential(*layers).eval()

class Logged(nn.Module):
    # Notes each window in a file, and kills its process at those whose numbers are the names of files.
    def __init__(self):
        super().__init__()
        self.inner = build()
        with open("loads.txt", "a") as file:
            print(os.getpid(), file=file)

    def forward(self, x):
        with open("windows.txt", "a") as file:
            print(f"{os.getpid():9} {torch.get_num_threads():5}", file=file, flush=True)
            number = file.tell() // 16
        if os.path.exists(f"die-{number}") or os.path.exists("die-always") and number > 1:
            os.kill(os.getpid(), 9)
        return self.inner(x)

def from_a_file():
    model = build()
    model[0].weight.data += int(Path("shift.txt").read_text())
    return model

def unseeded():
    torch.seed()
    return nn.Conv3d(1, 3, 1)

def linear():
    torch.manual_seed(1)
    return nn.Conv3d(1, 3, 3, padding=1)

two_channels, one_class = lambda: build(channels=2), lambda: build(classes=1)
flat, valid, other = lambda: build(rank=2), lambda: build(padding=0), lambda: build(classes=2)
"""


def lines(name):
    return [line.split() for line in Path(name).read_text().splitlines()]


def network(name="build"):
    exec(NETS, scope := {})
    with torch.random.fork_rng():
        return scope[name]()


def voxels(*shape, dtype="u2"):
    return numpy.random.default_rng(0).integers(1, 100, shape).astype(dtype)


def write_ome(path, values, axes="zyx", scale=(2, 0.5, 0.25), version="0.5", unit="micrometer", chunks=12, shift=None):
    kinds = {"t": "time", "c": "channel"}
    named = [{"name": each, "type": kinds.get(each, "space")} for each in axes]
    named = [{**each, "unit": unit} if unit and each["type"] == "space" else each for each in named]
    steps = [{"type": "scale", "scale": [*[1] * (len(axes) - len(scale)), *scale]}]
    steps += [{"type": "translation", "translation": shift}] if shift else []
    pyramid = {"axes": named, "datasets": [{"path": "s0", "coordinateTransformations": steps}]}
    if version == "0.5":
        group = zarr.create_group(path, attributes={"ome": {"version": version, "multiscales": [pyramid]}})
    else:
        group = zarr.create_group(path, zarr_format=2, attributes={"multiscales": [{**pyramid, "version": version}]})
    group.create_array("s0", data=values, chunks=(chunks,) * values.ndim)
    return group


def result(path="out.zarr", level=0):
    return zarr.open_array(f"{path}/{level}", mode="r")[:]
