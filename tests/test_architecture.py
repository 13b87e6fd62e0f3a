import ast
import re
from pathlib import Path

from support import python

import voxboost

PACKAGE = Path(voxboost.__file__).parent
LAYERS = [
    *("__main__", "cli", "bench", "segmenter", "__init__", "launch", "explain", "accelerate functional"),
    *(
        "integrations",
        "scans",
        "windows distributed",
        "graph",
        "modules",
        "eager",
        "ops",
        "pending",
        "cpu cuda mps",
        "jit",
        "core",
    ),
]
DEPTH = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *rest in ((prefix + alias.name).split(".") for alias in node.names):
                if package == "voxboost":
                    yield rest[0] if rest else "__init__"


def test_imports_point_down():
    for file in PACKAGE.rglob("*.py"):
        own = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for other in imported_parts(file):
            assert other == own or DEPTH[other] > DEPTH[own], f"{file} imports {other}"


def test_private_torch_is_kept_in_core():
    users = [file for file in PACKAGE.rglob("*.py") if re.search(r"(torch|aten)\._[a-zA-Z]", file.read_text("utf-8"))]
    assert users and all(file.match("core/torch_*.py") for file in users), users


def test_the_package_needs_none_of_its_extras():
    extras = ["nibabel", "SimpleITK", "rich", "PIL", "scipy", "monai", "nnunetv2", "triton", "psutil", "tqdm"]
    code = f"""import sys
sys.modules.update(dict.fromkeys({extras}))
import torch, voxboost.cli
print(voxboost.segment(torch.nn.Conv3d(1, 2, 1), torch.ones(4, 4, 4), 4).shape)
assert voxboost.cli.main(["info"]) == 0 and voxboost.cli.main(["segment", "a.nii", "--model", "b", "-o", "c"]) == 1"""
    assert "[4, 4, 4]" in python("-c", code)
