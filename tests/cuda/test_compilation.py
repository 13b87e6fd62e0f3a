import json
from pathlib import Path

import pytest
from support import python

import voxboost

ONLY_SUMS_PARTIALS = "normalization._pool"


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_every_kernel_compiles_well(architecture, tmp_path):
    pytest.importorskip("triton")
    script = str(Path(__file__).with_name("compile_kernels.py"))
    launches = json.loads(python(script, architecture, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)))
    sources = "".join(file.read_text("utf-8") for file in (Path(voxboost.__file__).parent / "cuda").glob("*.py"))
    for case in ("float32", "float16", "bfloat16", "large"):
        assert len({each["kernel"] for each in launches if each["case"] == case}) == sources.count("launching.launch(")
    assert [each for each in launches if each["stack"] or each["atomic"]] == []
    on_volumes = [each for each in launches if each["kernel"] != ONLY_SUMS_PARTIALS]
    assert [each for each in on_volumes if not each["vectorised"]] == []
    assert [each for each in on_volumes if each["wide"] != (each["case"] == "large")] == []
