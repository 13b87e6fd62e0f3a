"""Attention that is written out never holds its scores, unless the model looks at them."""

import pytest
import torch
from support import distance

from voxboost.core import recorder
from voxboost.core.settings import Settings
from voxboost.eager import watching


def attention(q, k, v, bias, mask, look=lambda scores, k, mask: None):
    scores = (q @ k.transpose(-2, -1)) * 0.3 + bias
    scores = (scores.view(2, 3, 4, 20, 20) + mask[None, :, None]).view(-1, 4, 20, 20)
    seen = look(scores, k, mask)
    return torch.nn.functional.dropout(scores.softmax(dim=-1), 0.1, False) @ v, seen


LOOKS = {
    "nothing": (lambda scores, k, mask: None, True),
    "the scores are returned": (lambda scores, k, mask: scores, True),
    "its operands change": (lambda scores, k, mask: k.zero_().sum() + mask.mul_(2).sum(), True),
    "the scores change": (lambda scores, k, mask: scores[:, 0].mul_(2), False),
    "a sum over the scores": (lambda scores, k, mask: scores.sum(1), False),
}


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("masked", [-100.0, -torch.inf])
def test_results_are_stocks(look, masked):
    operands = random_operands()
    operands[-1][1, 5] = masked  # with infinity, stock's softmax of this row is NaN
    with recorder.recording() as steps:
        y, seen = watching.call(attention, [*(x.clone() for x in operands), LOOKS[look][0]], {}, Settings())
    expected, stocks = attention(*(x.double() for x in operands), LOOKS[look][0])
    assert any(step.operator == "attention" for step in steps) == LOOKS[look][1]
    assert torch.equal(y.isnan(), expected.isnan()) and distance(y.nan_to_num(), expected.nan_to_num()) < 1e-5
    assert y.stride() == expected.stride()
    if seen is not None:
        torch.testing.assert_close(seen, stocks.float(), equal_nan=True)


def random_operands():
    mask = torch.zeros(3, 20, 20)
    mask[2, :, :9] = -torch.inf
    return [*torch.randn(3, 6, 4, 20, 8), torch.randn(4, 20, 20), mask]


@pytest.mark.parametrize("look", ["nothing", "the scores are returned", "the scores change"])
@pytest.mark.parametrize("trained", [(0, 1, 2, 3), (2,), (3,), (0, 4)])
@pytest.mark.parametrize("order", [1, 2])
def test_gradients_are_stocks(look, trained, order, monkeypatch):
    monkeypatch.setattr("voxboost.ops.attention_gradients._SCORES_AT_ONCE", 2000)
    operands = random_operands()

    def gradients(call, dtype):
        own = [x.to(dtype).detach().requires_grad_(i in trained) for i, x in enumerate(operands)]
        y, seen = call(*own, LOOKS[look][0])
        sources = [own[i] for i in trained] + ([seen] if look == "the scores are returned" and trained != (2,) else [])
        first = torch.autograd.grad(y.sin().sum(), sources, create_graph=order == 2)
        return first if order == 1 else torch.autograd.grad(sum(x.square().sum() for x in first), sources)

    ours = gradients(lambda *own: watching.call(attention, own, {}, Settings()), torch.float32)
    assert max(map(distance, ours, gradients(attention, torch.float64))) < 1e-5


def test_training_saves_no_scores():
    q, k, v = (torch.randn(4, 300, 8, requires_grad=True) for _ in range(3))
    y = watching.call(lambda: (q @ k.mT).softmax(-1) @ v, (), {}, Settings())
    assert sum(x.numel() for x in y.grad_fn.saved_tensors) == 3 * q.numel()


@pytest.mark.parametrize("cut", [torch.Tensor.detach, torch.no_grad()(lambda x: x.softmax(-1))])
def test_no_gradient_passes_a_cut(cut):
    q, k, v = (torch.randn(4, 30, 8, requires_grad=True) for _ in range(3))
    watching.call(lambda: cut(q @ k.mT).softmax(-1) @ v, (), {}, Settings()).sum().backward()
    assert q.grad is None and k.grad is None and v.grad is not None


@pytest.mark.parametrize(
    ("first", "second", "is_fused"),
    [("blxd,blyd->blxy", "bhxy,bhyd->bhxd", True), ("blxd,blyd->blyx", "bhxy,bhyd->bhxd", False),
     ("blxd,blyd->blxy", "bhyx,bhyd->bhxd", False), ("blxd,lbyd->blxy", "bhxy,bhyd->bhxd", False)],
)  # fmt: skip
def test_products_written_with_einsum(first, second, is_fused):
    def layers(q, k, v):
        return torch.einsum(second, torch.einsum(first, q, k).softmax(dim=-1), v)

    operands = torch.randn(3, 2, 2, 24, 8).unbind()
    with recorder.recording() as steps:
        y = watching.call(layers, operands, {}, Settings())
    assert distance(y, layers(*operands)) < 1e-5 and y.stride() == layers(*operands).stride()
    assert any(step.operator == "attention" for step in steps) == is_fused


ENDINGS = {
    "softmax into its input": lambda scores, v: (torch.softmax(scores.detach_(), -1, out=scores), scores @ v)[1],
    "scores added to themselves": lambda scores, v: (scores + scores[:, :1]).softmax(-1) @ v,
    "a residual in place": lambda scores, v: (scores.softmax(-1) @ v).add_(v),
    "scores scaled in place": lambda scores, v: scores.mul_(0.5).softmax(-1) @ v,
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("trains", [False, True])
def test_less_usual_endings(ending, trains):
    def function(q, k, v):
        return ENDINGS[ending](q @ k.mT * 0.3, v)

    operands = [x.clone().requires_grad_(trains) for x in random_operands()[:3]]
    results = watching.call(function, operands, {}, Settings()), function(*operands)
    assert distance(*results) < 1e-5 and not results[0]._is_view()
    if trains:
        slopes = (torch.autograd.grad(y.sin().sum(), operands, materialize_grads=True) for y in results)
        torch.testing.assert_close(*slopes, atol=1e-4, rtol=1e-4)
