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
@pytest.mark.parametrize("trains", [False, True])
def test_results_are_stocks(look, masked, trains, monkeypatch):
    monkeypatch.setattr("voxboost.ops.attention._SCORES_AT_ONCE", 2000)
    operands = [*torch.randn(3, 6, 4, 20, 8), torch.randn(4, 20, 20).requires_grad_(trains), torch.zeros(3, 20, 20)]
    operands[-1][1, 5], operands[-1][2, :, :9] = masked, masked
    with recorder.recording() as steps:
        y, seen = watching.call(attention, [*(x.clone() for x in operands), LOOKS[look][0]], {}, Settings())
    expected, stocks = attention(*(x.double() for x in operands), LOOKS[look][0])
    assert any(step.operator == "attention" for step in steps) == (LOOKS[look][1] and masked == -100 and not trains)
    assert torch.equal(y.isnan(), expected.isnan()) and distance(y.nan_to_num(), expected.nan_to_num()) < 1e-5
    assert y.stride() == expected.stride() and y.requires_grad == trains
    if seen is not None:
        torch.testing.assert_close(seen, stocks.float(), equal_nan=True)
