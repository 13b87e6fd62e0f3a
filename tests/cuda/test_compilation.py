import json
from pathlib import Path

import pytest
from support import python

ONLY_SUM_PARTIALS = {"normalization._statistics", "normalization._gradient_totals"}
KERNELS = 12


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_every_kernel_compiles_well(architecture, tmp_path):
    pytest.importorskip("triton")
    script = str(Path(__file__).with_name("compile_kernels.py"))
    launches = json.loads(python(script, architecture, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)))
    assert len({each["kernel"] for each in launches}) == KERNELS
    assert {each["kernel"] for each in launches if each["case"] == "large"} == {each["kernel"] for each in launches}
    assert [each for each in launches if each["stack"] or each["atomic"]] == []
    on_volumes = [each for each in launches if each["kernel"] not in ONLY_SUM_PARTIALS]
    assert [each for each in on_volumes if not each["vectorised"]] == []
    assert [each for each in on_volumes if each["wide"] != (each["case"] == "large")] == []


def test_host_costs_are_measured_without_a_gpu(tmp_path):
    pytest.importorskip("triton")
    python("-m", "voxboost", "bench", "gpu-host", "--json", str(tmp_path / "host.json"), TRITON_CACHE_DIR=str(tmp_path))
    suite = json.loads((tmp_path / "host.json").read_text("utf-8"))["suites"]["gpu-host"]
    launches = {name: row["Triton launches"] for name, row in suite["rows"].items()}
    assert [launches[name] for name in ("max pooling", "instance norm", "instance norm, both passes")] == [1, 3, 6]
    assert len(suite["targets"]) == 5 and "launches nothing" in suite["method"]
