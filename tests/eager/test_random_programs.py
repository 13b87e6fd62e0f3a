"""Seeded random programs, spread over a parent and its children, give stock's outputs, gradients and side effects."""

import copy
import random

import pytest
import torch
from random_programs import CHANNELS, assert_alike, network, outcome, program, seeds, vary_the_rules

import voxboost


@pytest.mark.parametrize("seed", seeds(210))
@pytest.mark.filterwarnings("ignore")
def test_random_program(seed, monkeypatch):
    rng = random.Random(seed)
    rank = 2 if seed % 3 == 0 else 3
    print(source := program(rng, rank))
    vary_the_rules(seed, rng, monkeypatch)
    stock, x = network(source, rank).train(rng.random() < 0.5), torch.randn(2, CHANNELS, *[6] * (rank - 1), 8)
    ours = voxboost.accelerate(copy.deepcopy(stock))
    mode = rng.choice([torch.enable_grad, torch.enable_grad, torch.no_grad, torch.inference_mode])
    may_convert = "layer_norm" in source  # which leaves volumes channels-last, but results take the input's layout
    assert_alike(*(outcome(model, x, mode, may_convert) for model in (ours, stock)), may_convert)
