"""A small nnU-Net that learns grey and white matter in under a minute, from the MNI152 template that nilearn ships."""

from pathlib import Path
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from nilearn import datasets

from voxboost.accelerate import accelerate
from voxboost.bench import nnunet_folders as folders

_STEPS, _PATCH, _FEATURES = 150, 48, 16


def template() -> tuple[numpy.ndarray, numpy.ndarray]:
    """The scan and its labels, at 1 mm."""
    scan = datasets.load_mni152_template(resolution=1).get_fdata().astype(numpy.float32)
    grey, white = (
        load(resolution=1).get_fdata() for load in (datasets.load_mni152_gm_template, datasets.load_mni152_wm_template)
    )
    return scan, numpy.argmax([1 - grey - white, grey, white], 0)


def trained_model(root: Path, scan: numpy.ndarray, labels: numpy.ndarray) -> Path:
    """The results folder of a network that nnU-Net has planned and trained on them, at 2 mm."""
    scan, labels = scan[::2, ::2, ::2].copy(), labels[::2, ::2, ::2].copy()

    def shrink(plans: dict[str, Any]) -> None:
        configuration = plans["configurations"]["3d_fullres"]
        arguments = configuration["architecture"]["arch_kwargs"]
        configuration["patch_size"], arguments["features_per_stage"] = [_PATCH] * 3, [_FEATURES] * arguments["n_stages"]

    def train(trainer: Any) -> None:
        accelerate(trainer.network)
        inside, scales = scan != 0, trainer._get_deep_supervision_scales()
        voxels = (scan - scan[inside].mean()) / scan[inside].std() * inside
        both = torch.from_numpy(numpy.stack([voxels.T, labels.T])).float()
        for _ in range(_STEPS):
            corners = [[int(torch.randint(length - _PATCH, ())) for length in both.shape[1:]] for _ in range(2)]
            batch = torch.stack([both[:, d : d + _PATCH, h : h + _PATCH, w : w + _PATCH] for d, h, w in corners])
            targets = [F.interpolate(batch[:, 1:], scale_factor=tuple(map(float, each))) for each in scales]
            trainer.train_step({"data": batch[:, :1].contiguous(), "target": targets})

    dataset = {"channel_names": {"0": "T1"}, "labels": {"background": 0, "grey": 1, "white": 2}}
    return folders.write(root, lambda _: ([scan], labels), (2, 2, 2), dataset, edit=shrink, train=train)
