import pytest
import torch
from volumes import NETS

from voxboost.cli import main


@pytest.fixture
def segment(tmp_path, monkeypatch, capsys):
    """The command, with a small network from `NETS`. Returns its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "large_nets.py").write_text(NETS)

    def run(*arguments, model="build", patch="16"):
        chosen = ["--model", f"large_nets:{model}", "--patch", patch] if model.isidentifier() else ["--model", model]
        with torch.random.fork_rng():
            status = main(["segment", *chosen, *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run
