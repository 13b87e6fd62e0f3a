"""A tiny CT dataset for nnU-Net to plan, and a predictor that needs no files."""

import numpy
import torch
from torch import nn

from voxboost.bench import nnunet_folders as folders
from voxboost.integrations.nnunet import example


def ct_case(number):
    voxels = folders.phantom((24, 20, 16), number)
    return [voxels], numpy.digitize(voxels, numpy.linspace(-400, 400, 39))


def narrow(plans):
    arguments = plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"]
    arguments["features_per_stage"] = [8] * arguments["n_stages"]


def initialise(predictor, folds=1, rank=3):
    """With a network of two convolutions and 11 classes, whose weights are the same every time."""
    convolution = getattr(nn, f"Conv{rank}d")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(1)
        layers = [(convolution(1, 4, 3, padding=1), nn.LeakyReLU(), convolution(4, 11, 1)) for _ in range(folds + 1)]
    network, *trained = (nn.Sequential(*each) for each in layers)
    states = [each.state_dict() for each in trained]
    example.initialise(predictor, network, states, [8] * rank, 11)
