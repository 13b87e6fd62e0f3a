import re
import runpy

import pytest
import torch
from support import PAGES, ROOT, documented

EXAMPLES = [
    pytest.param(code, id=f"{page}-{number}")
    for number, (page, code) in enumerate(documented("python"))
    if page not in ("clusters.md", "distributed.md", "segmenter.md")  # which run among the commands, with their files
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(code, tmp_path, monkeypatch):
    """The README takes a model for granted."""
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": "example", "model": torch.nn.Conv3d(1, 2, 3)})


def test_no_example_is_in_a_language_that_no_test_runs():
    languages = {language for page in PAGES for language in re.findall(r"```(\w+)", page.read_text("utf-8"))}
    assert languages == {"python", "sh", "dockerfile", "c", "cmake"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_chart_shows_every_peer_that_ran():
    peers = {"stock": {"seconds": 8.0}, "openvino": {"seconds": None}, "voxboost": {"seconds": 2.0}}
    machine = {"processor": "A processor", "instruction_set": "avx2", "threads": 2}
    report = {"machine": machine, "suites": {"nnunet": {"workloads": [{"name": "nnU-Net", "peers": peers}]}}}
    draw = runpy.run_path(str(ROOT / "examples" / "chart.py"))["draw"]
    (axes,) = draw(report).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["voxboost.accelerate", "PyTorch"]
    assert [text.get_text() for text in axes.texts] == ["4.0×  (2.0 s)", "1.0×  (8.0 s)"]
