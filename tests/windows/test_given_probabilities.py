"""A network may end in its own sigmoid or softmax."""

import numpy
import pytest
import torch
import torchscript
from torch import nn

import voxboost

pytestmark = pytest.mark.filterwarnings("ignore")


ENDINGS = {
    "sigmoid": (1, nn.Sigmoid(), None),
    "sigmoids": (2, nn.Sigmoid(), [2, 1]),
    "softmax": (3, nn.Softmax(1), None),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("is_scripted", [False, True])
def test_probabilities_get_no_second_activation(ending, is_scripted, tmp_path):
    classes, activation, regions = ENDINGS[ending]
    torch.manual_seed(1)
    logits, volume = nn.Conv3d(1, classes, 1).eval(), torch.randn(1, 12, 10, 9) * 3
    model = nn.Sequential(logits, activation).eval()
    model = torchscript.script(model) if is_scripted else model
    labels = voxboost.segment(model, volume, 8, regions=regions, probabilities=tmp_path / "p.npy")
    assert len(labels.unique()) > 1 and torch.equal(labels, voxboost.segment(logits, volume, 8, regions=regions))
    numpy.testing.assert_allclose(numpy.load(tmp_path / "p.npy"), model(volume[None])[0].detach(), atol=1e-5)


class Picker(nn.Module):
    def forward(self, x):
        return torch.cat([-x, 0 * x + 0.5, x], 1).argmax(1, keepdim=True)


@pytest.mark.parametrize("level", [0, 9])
def test_a_model_that_picks_its_own_labels_is_refused(level):
    with pytest.raises(ValueError, match="before its argmax"):
        voxboost.segment(Picker(), torch.full((8, 8, 8), float(level)), 8)


def test_logits_between_0_and_1_still_get_their_sigmoid():
    model = nn.Conv3d(1, 1, 1, bias=False)
    nn.init.ones_(model.weight)
    assert voxboost.segment(model, torch.full((8, 8, 8), 0.25), 8).all()
    with pytest.raises(ValueError, match="others logits"):
        voxboost.segment([model, nn.Sequential(model, nn.Sigmoid())], torch.ones(8, 8, 8), 8)
