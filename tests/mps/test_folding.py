"""On MPS if it is here. If not, CPU tensors take its path."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import distance, last, on_kernels
from torch import nn

import voxboost
from voxboost.core import devices, recorder
from voxboost.ops.table import BINDERS

NORMS = {
    "batch": nn.BatchNorm3d,
    "instance": lambda c: nn.InstanceNorm3d(c, affine=True),
    "group": lambda c: nn.GroupNorm(2, c),
}


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr("voxboost.core.torch_versions.mps_folds_batch_norm", lambda: False)
    if torch.backends.mps.is_available():
        return torch.device("mps")
    monkeypatch.setitem(devices.BACK_ENDS, "cpu", "mps")
    return torch.device("cpu")


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, last])
@pytest.mark.parametrize("kind", NORMS)
def test_fold_matches_and_copies_nothing(kind, layout, device, monkeypatch):
    stock, x = NORMS[kind](6).to(device), layout(torch.randn(2, 6, 3, 4, 5, device=device)).requires_grad_()
    ours, gradient = voxboost.accelerate(copy.deepcopy(stock)), layout(torch.randn_like(x))
    expected = stock(x)
    seen, norm = {}, getattr(F, f"{kind}_norm")

    def spy(flat, *arguments, **keywords):
        y = norm(flat, *arguments, **keywords)
        if flat.dim() == 5:
            return y
        y.register_hook(lambda gradient: seen.update(gradient=gradient.data_ptr()))
        seen.update(shape=flat.shape, input=flat.data_ptr(), output=y.data_ptr())
        return y

    monkeypatch.setattr(F, f"{kind}_norm", spy)
    monkeypatch.setitem(BINDERS, spy, BINDERS[norm])
    with on_kernels():
        y = ours(x)
    mine, theirs = (
        torch.autograd.grad(out, [x, *model.parameters()], gradient) for out, model in ((y, ours), (expected, stock))
    )
    assert seen == {
        "shape": (2, 6, 12, 5),
        "input": x.data_ptr(),
        "output": y.data_ptr(),
        "gradient": gradient.data_ptr(),
    }
    for a, b in zip([y, *mine, *ours.buffers()], [expected, *theirs, *stock.buffers()], strict=True):
        assert distance(a.cpu(), b.cpu()) < 1e-6


@pytest.mark.parametrize("enter", [voxboost.accelerate, lambda model: torch.compile(model, backend="voxboost")])
def test_other_operators_and_a_torch_that_folds_are_left_alone(enter, device, monkeypatch):
    monkeypatch.setattr("voxboost.core.torch_versions.mps_folds_batch_norm", lambda: True)
    torch.compiler.reset()
    stock = nn.Sequential(
        nn.Conv3d(2, 6, 3), nn.BatchNorm3d(6), nn.ReLU(inplace=True), nn.GroupNorm(2, 6), nn.ELU(inplace=True)
    )
    x = torch.randn(2, 2, 6, 6, 6, device=device)
    with recorder.recording() as records:
        y = enter(copy.deepcopy(stock.to(device)))(x)
    y.sum().backward()
    assert [record.operator for record in records if not record.fallback] == ["group_norm"]
    assert distance(y.cpu(), stock(x).cpu()) < 1e-6


@pytest.mark.parametrize(
    ("function", "message", "advice"),
    [
        ("conv_transpose3d", "ConvTranspose 3D is not supported on MPS", "ConvTranspose3d on MPS needs torch 2.8"),
        (
            "max_pool3d",
            "The operator 'aten::max_pool3d_with_indices' is not currently implemented for the MPS device.",
            "MaxPool3d on MPS needs torch 2.9 or later, not 2.7",
        ),
    ],
)
def test_a_missing_operator_names_the_release_that_has_it(function, message, advice, device, monkeypatch):
    def missing(*_, **__):
        raise NotImplementedError(message)

    monkeypatch.setattr("voxboost.core.torch_versions.VERSION", (2, 7))
    monkeypatch.setattr(F, function, missing)
    model = nn.Sequential(nn.ConvTranspose3d(2, 2, 2, 2), nn.MaxPool3d(2)).to(device)
    x = torch.ones(1, 2, 4, 4, 4, device=device)
    for call in (voxboost.accelerate(model), lambda x: getattr(voxboost.functional, function)(x, model[0].weight)):
        with pytest.raises(NotImplementedError, match=f"^{advice}") as caught:
            call(x)
        assert str(caught.value).splitlines()[1:] == [message]
