"""What a user does to a backward pass, or between the two passes, has stock's effect."""

import pytest
import torch
from support import distance, twins
from torch import nn

NORMS = [lambda: nn.BatchNorm3d(8), lambda: nn.InstanceNorm3d(8, affine=True), lambda: nn.GroupNorm(2, 8)]


def assert_same_slopes(norm, before=lambda model: None, between=lambda model: None):
    torch.manual_seed(0)
    models = twins(nn.Sequential(nn.Conv3d(8, 8, 3), norm(), nn.ReLU(), nn.Conv3d(8, 8, 3)))
    x, slopes = torch.randn(2, 8, 8, 8, 8), []
    for model in models:
        before(model)
        given = x.to(model[0].weight.dtype, copy=True).requires_grad_()
        y = model(given)
        between(model)
        slopes.append(torch.autograd.grad(y.square().sum(), [given, *model[1].parameters()]))
    assert all(distance(mine, theirs) < 1e-4 for mine, theirs in zip(*slopes, strict=True))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.filterwarnings("ignore")
def test_guided_backpropagation(norm):
    assert_same_slopes(norm, before=lambda model: model[2].register_backward_hook(lambda _, g, __: (g[0].relu(),)))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda bias: bias.data])
def test_a_norms_bias_changes_before_the_backward_pass(norm, alias):
    assert_same_slopes(norm, between=lambda model: alias(model[1].bias).add_(1))


BEFORE_A_SIGN = {
    "nothing": nn.Identity(),
    "norm": nn.InstanceNorm3d(8),
    "norm and activation": nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU()),
    "activation": nn.ReLU(),
    "max pooling": nn.MaxPool3d(2),
    "average pooling": nn.AvgPool3d(2),
    "upsampling": nn.Upsample(scale_factor=2),
}


@pytest.mark.parametrize("name", BEFORE_A_SIGN)
def test_a_gradient_of_zeros_that_has_no_memory(name):
    model, _ = twins(nn.Sequential(nn.Conv3d(8, 8, 3), BEFORE_A_SIGN[name]))
    x = torch.randn(1, 8, 6, 6, 6, requires_grad=True)
    assert not any(each.any() for each in torch.autograd.grad(model(x).sgn().sum(), [x, *model.parameters()]))
