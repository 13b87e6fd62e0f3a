import pytest
import torch
import torchscript

from voxboost.cli import main


@pytest.fixture
def segment(tmp_path, monkeypatch, capsys):
    """The command, with a model that gives label 1 to values over 500. Returns its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    threshold = torch.nn.Conv3d(1, 2, 1)
    threshold.weight.data, threshold.bias.data = torch.tensor([0.0, 1]).view(2, 1, 1, 1, 1), torch.tensor([0.0, -500])
    torchscript.script(threshold).save("model.pt")

    def run(*arguments):
        status = main(["segment", "--model", "model.pt", "--patch", "24", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run
