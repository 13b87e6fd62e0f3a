import copy
import inspect
import json
import shutil

import pytest
import torch
import torchscript
from torch import nn

import voxboost
from voxboost.cli import main
from voxboost.explain import advice

HOSTILE = '<img src=x onerror="alert(1)">\x1b[2J'


class Wasteful(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Conv3d(1, 32, 3, padding=1), nn.BatchNorm3d(32), nn.ReLU())
        self.norm, self.head = nn.InstanceNorm3d(64), nn.Conv3d(64, 2, 1)

    def forward(self, x):
        y = self.block(x)
        joined = torch.cat([y, y], 1).cumsum(2)
        return self.head(self.norm(joined))


def example():
    return torch.randn(1, 1, 32, 32, 32)


def steps_of(report):
    return {step["operator"] + " " + step["layer"]: step for step in json.loads(report.json())["steps"]}


def test_modules_show_kernels_fusion_conversions_fallbacks_and_advice(monkeypatch):
    monkeypatch.setattr(advice, "_LEAST_SHARE", 0)  # so that no timing decides
    report = voxboost.explain(Wasteful().eval(), example())
    steps = steps_of(report)
    assert steps["convolution block.0"]["fused"] == ["bias", "batch norm", "relu"]
    assert steps["convolution block.0"]["kernel"] != "PyTorch" == steps["cumsum "]["kernel"]
    line = inspect.getsourcelines(Wasteful.forward)[1] + 2
    copy_, *_ = (step for step in json.loads(report.json())["steps"] if step["operator"] == "convert")
    assert (copy_["file"], copy_["line"]) == (__file__, line)
    assert copy_["conversions"] == [{"to": "channels-first", "bytes": 64 * 32**3 * 4}]
    assert steps["convert head"]["conversions"][0]["to"] == "channels-last"
    assert "channels-first input" in steps["instance_norm norm"]["fallback"]
    ending = str(report).split("What would help most:")[1]
    assert f"at {__file__}:{line}" in ending and "no kernel for cumsum" in ending


def test_totals_account_for_the_time_on_stock():
    model = nn.Sequential(nn.Conv3d(1, 2, 1), nn.Linear(32, 2048), nn.LogSigmoid(), nn.Softmax(-1))
    report = voxboost.explain(model, example())
    data = json.loads(report.json())
    uncovered = {each["operator"]: each["seconds"] for each in data["totals"] if "not covered" in each["runs_on"]}
    assert uncovered.keys() == {"log_sigmoid", "softmax"}
    assert sum(uncovered.values()) == pytest.approx(data["uncovered_seconds"]) and data["advice"]
    assert sum(each["seconds"] for each in data["totals"]) == pytest.approx(sum(s["seconds"] for s in data["steps"]))
    assert "operators that voxboost does not cover" in str(report) and "Nothing" not in str(report)


def test_kernels_show_in_torchs_profiler():
    with torch.profiler.profile() as profile:
        voxboost.accelerate(nn.Sequential(nn.Conv3d(1, 32, 3), nn.GroupNorm(2, 32)))(example()).sum().backward()
    names = {event.name for event in profile.events()}
    assert {"voxboost::normalization.apply", "voxboost::convolution.dense_gradient.accumulate"} <= names


@pytest.mark.parametrize("entrance", ["compile", "script", "export"])
@pytest.mark.filterwarnings("ignore")
def test_graphs_name_their_layers_and_the_conversion(entrance):
    model, x = Wasteful().eval(), example()
    model = {
        "compile": lambda: torch.compile(model, backend="voxboost"),
        "script": lambda: torchscript.script(model),
        "export": lambda: torch.export.export(model, (x,)),
    }[entrance]()
    steps = steps_of(voxboost.explain(model, x)).values()
    first = next(step for step in steps if step["operator"] == "convolution")
    assert first["layer"].startswith("block.") and first["fused"] == ["bias", "batch norm", "relu"]
    assert any(step["operator"] == "cumsum" and step["kernel"] == "PyTorch" for step in steps)


@pytest.mark.parametrize("package", [torch, voxboost])
def test_code_in_a_package_with_a_longer_name_is_the_models_own(package):
    file = f"{package.__path__[0]}vision/video.py"
    model = type("Video", (nn.Module,), {"forward": eval(compile("lambda self, x: x.flip(2)", file, "eval"))})()
    assert steps_of(voxboost.explain(model, example()))["flip "]["file"] == file


def test_nothing_is_changed():
    model, x = nn.Sequential(nn.ReLU(inplace=True), Wasteful(), nn.Dropout()), example()
    model.register_buffer("calls", torch.zeros(1))
    model.register_forward_hook(lambda module, *_: setattr(module, "calls", module.calls + 1))
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    voxboost.explain(model, x)
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, atol=0, rtol=0)
    assert type(model[1].head) is nn.Conv3d


def hostile():
    model = nn.Sequential()
    model.add_module(HOSTILE, Wasteful())
    return model


def test_page_in_a_browser(tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    report = voxboost.explain(hostile().eval(), example())
    assert "\x1b" not in str(report)
    (path := tmp_path / "report.html").write_text(report.html(), encoding="utf-8")
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=browser).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert requests == [path.as_uri()] and page.locator("img, script").count() == 0
        bars = page.locator("#timeline a").all()
        assert len(bars) == page.locator("tbody tr").count() == len(json.loads(report.json())["steps"])
        widths = [bar.bounding_box()["width"] for bar in bars]
        data, whole = json.loads(report.json()), page.locator("#timeline").bounding_box()["width"]
        assert widths == pytest.approx([step["seconds"] / data["seconds"] * whole for step in data["steps"]], abs=1.1)
        bars[widths.index(max(widths))].click()
        assert "<img src=x" in page.locator("tr:target").inner_text()


@pytest.mark.filterwarnings("ignore")
def test_command(tmp_path, capsys):
    torchscript.script(Wasteful()).save(model := tmp_path / "modèle 1.pt")
    files = ["--json", str(tmp_path / "a.json"), "--html", str(tmp_path / "a.html")]
    assert main(["explain", str(model), "--shape", "1,1,16,16,16", *files]) == 0
    assert "in convolution kernels" in capsys.readouterr().out
    assert json.loads((tmp_path / "a.json").read_text("utf-8"))["entrance"] == "graph"
    torch.save(Wasteful().state_dict(), weights := tmp_path / "weights.pt")
    (cut := tmp_path / "cut.pt").write_bytes(model.read_bytes()[:999])
    for arguments, cause in [
        ([model], "fails on [1, 3, 16, 16, 16]"),
        ([weights], "weights but no network"),
        ([cut], "cut short"),
        ([model, "--html", model], "is an input"),
        (["missing.pt"], "neither a model file"),
        (["missing:build"], "No module named 'missing'"),
        (["voxboost.bench.networks:nnunet", "--weights", weights], "does not fit"),
    ]:
        assert main(["explain", *map(str, arguments), "--shape", "1x3x16x16x16"]) == 1
        assert cause in capsys.readouterr().err
