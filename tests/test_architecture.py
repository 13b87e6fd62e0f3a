import ast
import re
from pathlib import Path

import private_names
import pytest
import torch
from support import python

import voxboost

PACKAGE = Path(voxboost.__file__).parent
LAYERS = [
    *(
        "__main__",
        "cli",
        "bench",
        "segmenter",
        "__init__",
        "launch",
        "explain exporting",
        "accelerate functional segment",
    ),
    *(
        "integrations",
        "scans",
        "blocks",
        "windows distributed",
        "graph",
        "modules",
        "eager",
        "ops",
        "pending",
        "ir",
        "cpu cuda mps",
        "plan",
        "runtime",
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


MOST_PRIVATE_NAMES = 83  # lower it whenever one goes
# Words with a leading underscore that are not torch's. Any other is taken to be.
NOT_TORCHS = {
    "voxboost": r"_voxboost_\w+ _first_verdict _crew _watcher _network _runnable _read_checkpoint"
    " _evaluator_requires _masks _probabilities",
    "Python": "_replace _asdict _fields _field_defaults _make _getframe _xoptions _exit _reconstructor"
    " _thread _queue _asyncio _lsprof _greenlet _posixsubprocess",
    "MONAI": "_target_ _meta_ _mode_ _requires_ _loader",
    "nnU-Net": r"_internal_\w+ _kw_requires_import _best_ema _get_deep_supervision_scales _finish _warmup"
    r" _DASeg\w+ _MOSAIC\w+ _noDummy2DDA _onlyMirror\w+ _probabilistic\w+",
    "other libraries": r"_reconstruct _core _configthreadlocale _load_virtual_frames _ALLOC\w+"
    " _ARRAY_DIMENSIONS _store",
    "the ends of longer words": "_norm _LabelValue",
}


def test_private_names_of_torch_are_few():
    """Each lookup in `core/torch_private.py` counts as one name, whether it is needed, optional or only compared.

    So do those for one version of torch alone, those without an underscore in a private module, and the beginnings of
    names. The modules on a name's path, an operator's overloads and a private object's public members are not counted.
    """
    tree = ast.parse(private_names.HOME.read_text("utf-8"))
    names = [text for _, text in private_names.declarations(tree)]
    assert all(isinstance(text, ast.Constant) for text in names)
    assert len({text.value for text in names}) == len(names) == MOST_PRIVATE_NAMES
    for text in names:
        text.value = ""
    assert not list(private_names.private_words(tree))


def test_private_names_of_torch_are_spelled_in_one_module():
    allowed = re.compile("|".join(" ".join(NOT_TORCHS.values()).split()))
    bases = torch.nn.Module(), torch.Tensor, torch.autograd.Function
    inherited = {name for base in bases for name in dir(base) if re.match("_[a-zA-Z]", name)}
    bare = {name.rpartition(".")[2] for name in private_names.declared() if not name.endswith("__")}
    distinctive = {name for name in bare if re.search("[a-z]_[a-z]|[a-z][A-Z]", name)}  # unlike `load`
    trees = {file: ast.parse(file.read_text("utf-8")) for file in PACKAGE.rglob("*.py") if file != private_names.HOME}
    members = set().union(*map(private_names.defined_in, trees.values()))
    for file, tree in trees.items():
        own = private_names.defined_in(tree) - inherited - bare
        words = set(private_names.private_words(tree, members)) - own
        strings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        assert not [word for word in words if not allowed.fullmatch(word)], file
        assert not inherited.intersection(private_names.members_of_subclasses(tree)), file
        assert not strings & distinctive, file
        assert file.name == "torch_bindings.py" or not list(private_names.declarations(tree)), file


@pytest.mark.parametrize(
    "code",
    [
        *("torch._a.b", "x._a", "self._a", "import torch._a", "from torch._a import b", "from torch import _a"),
        *("getattr(x, '_a')", "name == 'aten::_a'", "f'{x}._a'", "f(_a=1)"),
    ],
)
def test_the_search_finds_every_way_of_naming_a_private_part(code):
    assert list(private_names.private_words(ast.parse(code))) == ["_a"]


def test_the_package_needs_none_of_its_extras():
    extras = ["nibabel", "SimpleITK", "rich", "PIL", "scipy", "monai", "nnunetv2", "triton", "psutil", "tqdm"]
    code = f"""import sys
sys.modules.update(dict.fromkeys({extras}))
import torch, voxboost.cli
print(voxboost.segment(torch.nn.Conv3d(1, 2, 1), torch.ones(4, 4, 4), 4).shape)
assert voxboost.cli.main(["info"]) == 0 and voxboost.cli.main(["segment", "a.nii", "--model", "b", "-o", "c"]) == 1"""
    assert "[4, 4, 4]" in python("-c", code)
