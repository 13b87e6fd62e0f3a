"""On a torch whose private parts differ, a program gets stock's results and one warning, and never an error."""

import json
import os
import pickle
import subprocess
import sys

import altered_torch
import nibabel
import numpy
import private_names
import pytest
import torch
import torchscript
from support import python

import voxboost
from voxboost.core import torch_storage

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="each case runs in a forked child")


def names_for(*lookups):
    """Each private name that goes through a lookup that begins so, with that lookup."""
    return {name: lookup for name, lookup in sorted(private_names.declared().items()) if lookup.startswith(lookups)}


BARE_NAMES = names_for("needed_attribute", "unchecked_name")
PATHS = {name: lookup for name, lookup in names_for("").items() if name not in BARE_NAMES}


def observed(folder, cases):
    """Each case that applies to this torch, with what its program saw."""
    (folder / "cases.json").write_text(json.dumps(cases))
    (folder / "model.pickle").write_bytes(pickle.dumps(voxboost.accelerate(altered_torch.network())))
    lines = python(altered_torch.__file__, folder / "cases.json", folder / "model.pickle").splitlines()
    results = [(case, json.loads(line)) for case, line in zip(cases, lines, strict=True)]
    failures = [
        f"{case[:2]}, {name}: {error}" for case, seen in results if seen for name, error in seen["errors"].items()
    ]
    assert not failures, "\n".join(failures)
    return [(case, seen) for case, seen in results if seen]


def with_every_entrance(paths, change):
    """Each entrance takes its turn at being the first."""
    names = altered_torch.NAMES
    return [[path, change, names[i % len(names) :] + names[: i % len(names)]] for i, path in enumerate(paths)]


def is_on_kernels(seen):
    return seen["launches"] > 0 and not seen["warnings"] and seen["info"] == [0, "passed"]


def is_on_stock(seen):
    """With one warning, whose cause `info` gives too."""
    status, verdict = seen["info"]
    is_said = len(seen["warnings"]) == 1 and seen["warnings"][0].endswith(verdict.removeprefix("failed: "))
    return is_said and status == 1 and not seen["launches"]


@needs_fork
def test_each_private_name_removed_in_turn(tmp_path):
    results = observed(tmp_path, with_every_entrance(PATHS, "removed"))
    assert len(results) > 0.8 * len(PATHS) > 30
    for (path, *_), seen in results:
        if not seen["ran"]:  # torch itself can run nothing without it
            assert seen["info"][0] == 1, path
        elif PATHS[path].startswith("optional"):
            assert is_on_kernels(seen), (path, seen)
        else:
            assert is_on_stock(seen) and f"torch.{path} is missing" in seen["warnings"][0], (path, seen)


@needs_fork
def test_each_bare_name_renamed_in_turn(tmp_path):
    results = observed(tmp_path, with_every_entrance(BARE_NAMES, "renamed"))
    assert len(results) == len(BARE_NAMES)
    for (name, *_), seen in results:
        assert is_on_stock(seen) or (BARE_NAMES[name] == "unchecked_name" and is_on_kernels(seen)), (name, seen)


@needs_fork
@pytest.mark.parametrize("change", ["raises", "does nothing"])
def test_each_private_function_changed_in_turn(tmp_path, change):
    results = observed(tmp_path, with_every_entrance(PATHS, change))
    assert len(results) > 20
    for (path, *_), seen in results:
        assert not seen["ran"] or is_on_stock(seen) or is_on_kernels(seen), (path, seen)


@needs_fork
def test_each_entrance_checks_for_itself(tmp_path):
    """Only the check can find this change, under which a session would never see a call."""
    cases = [["_C._push_on_torch_function_stack", "does nothing", [name]] for name in altered_torch.NAMES]
    results = observed(tmp_path, cases)
    assert [seen["ran"] for _, seen in results] == [[name] for name in altered_torch.NAMES]
    for case, seen in results:
        assert is_on_stock(seen) and "function modes" in seen["warnings"][0], (case, seen)


PROGRAM = """
import torch
torch.Tensor._base = None  # names are looked up as torch is imported, so it is too late to remove one
model, x = torch.nn.Sequential(torch.nn.Conv3d(16, 16, 3), torch.nn.ReLU()), torch.randn(1, 16, 32, 32, 32)
assert all(torch.equal(model(x), model[0].forward(x).relu()) for _ in range(2))
"""


def test_run_says_so_once_and_the_program_goes_on():
    command = sys.executable, "-m", "voxboost", "run", sys.executable, "-W", "error:voxboost", "-c", PROGRAM
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300)
    assert done.returncode == 0, done.stderr
    warning, summary = done.stderr.splitlines()
    assert "views has changed" in warning and "accelerated nothing" in summary


def test_segment_writes_stocks_labels_from_a_torchscript_file(tmp_path):
    model, voxels = torch.nn.Conv3d(1, 3, 3, padding=1), torch.randn(12, 10, 9)
    torchscript.save(torchscript.script(model), tmp_path / "model.pt")
    nibabel.Nifti1Image(voxels.numpy(), numpy.eye(4)).to_filename(tmp_path / "scan.nii")
    code = """import sys, torch
del torch._C._has_storage
from voxboost.cli import main
sys.stderr = sys.stdout
sys.exit(main(sys.argv[1:]))"""
    options = "--model", tmp_path / "model.pt", "--patch", "12,10,9", "-o", tmp_path / "labels.nii"
    printed = python("-c", code, "segment", tmp_path / "scan.nii", *options)
    assert printed.count("torch._C._has_storage is missing") == 1
    assert numpy.array_equal(nibabel.load(tmp_path / "labels.nii").dataobj, model(voxels[None]).argmax(0))


def test_accelerate_leaves_the_model_alone_if_a_public_name_breaks_our_import():
    code = """import sys, warnings, torch, voxboost, voxboost.cli
sys.modules.update(dict.fromkeys(["nnunetv2", "monai"]))
del torch.library.register_fake
model = torch.nn.Conv3d(2, 2, 3)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert voxboost.restore(voxboost.accelerate(model, precision="half")) is model and type(model) is torch.nn.Conv3d
assert ["register_fake" in str(each.message) for each in caught if "voxboost" in str(each.message)] == [True], caught
assert voxboost.cli.main(["info"]) == 1"""
    assert "register_fake" in python("-c", code)


@pytest.mark.filterwarnings("ignore:voxboost")
def test_explain_gives_the_cause_as_its_advice(monkeypatch):
    monkeypatch.setattr("voxboost.core.torch_bindings.faults", ["a part is missing"])
    report = voxboost.explain(altered_torch.network(), torch.randn(1, 8, 6, 6, 6))
    assert "a part is missing" in " ".join(str(report).split())


def test_a_hollow_tensor_refuses_to_be_read_until_it_is_filled():
    x = torch_storage.hollow((2, 3), (3, 1), torch.float32, torch.device("cpu"))
    for read in (torch.Tensor.neg, torch.Tensor.data_ptr, torch.Tensor.zero_):
        with pytest.raises(RuntimeError, match=torch_storage.UNREADABLE):
            read(x[1])
    torch_storage.fill(x.untyped_storage(), torch.ones(2, 3))
    assert x.add_(1).sum() == 12


FIRST_USE = """
import warnings, torch, voxboost
from torch.utils.checkpoint import checkpoint
from support import on_kernels
from voxboost.eager import torch_check
from voxboost.ops import handover
warnings.filterwarnings("error", "voxboost")
handover.ENABLED = False
x, weight = torch.randn(1, 8, 9, 9, 9), torch.randn(8, 8, 3, 3, 3, requires_grad=True)
conv3d = voxboost.functional.conv3d
"""


@pytest.mark.parametrize(
    "first_call",
    [
        'with torch.autocast("cpu"): checkpoint(conv3d, x, weight, use_reentrant=False).sum().backward()',
        'with torch.device("meta"), torch.inference_mode(): conv3d(x, weight)',
    ],
    ids=["checkpoint", "mode"],
)
def test_the_check_neither_sees_nor_changes_the_callers_state(first_call):
    code = f"""{FIRST_USE}
called, state = [], torch.get_rng_state()
torch.nn.modules.module.register_module_forward_hook(lambda *_: called.append(1))
torch.set_default_dtype(torch.float64)
{first_call}
assert torch_check._has_run and not called and torch.equal(state, torch.get_rng_state())
with on_kernels():
    conv3d(x, weight)
"""
    python("-c", code)


def test_the_check_waits_until_forward_mode_differentiation_has_ended():
    code = f"""{FIRST_USE}
_, tangent = torch.func.jvp(lambda x: conv3d(x, weight), (x,), (x,))
assert torch.allclose(tangent, torch.conv3d(x, weight), atol=1e-4) and not torch_check._has_run
with on_kernels():
    conv3d(x, weight)
assert torch_check._has_run
"""
    python("-c", code)
