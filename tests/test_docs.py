import re
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(code):
    """The README takes a model for granted."""
    exec(code, {"__name__": "example", "model": torch.nn.Conv3d(1, 2, 3)})


def test_chart_shows_every_peer_that_ran():
    peers = {"stock": {"seconds": 8.0}, "openvino": {"seconds": None}, "voxboost": {"seconds": 2.0}}
    machine = {"processor": "A processor", "instruction_set": "avx2", "threads": 2}
    report = {"machine": machine, "suites": {"nnunet": {"workloads": [{"name": "nnU-Net", "peers": peers}]}}}
    draw = runpy.run_path(str(ROOT / "examples" / "chart.py"))["draw"]
    (axes,) = draw(report).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["voxboost.accelerate", "PyTorch"]
    assert [text.get_text() for text in axes.texts] == ["4.0×  (2.0 s)", "1.0×  (8.0 s)"]
