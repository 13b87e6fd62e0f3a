"""Runs voxboost's entrances on a torch with one private name removed or changed, in a forked child for each case.

Usage: altered_torch.py CASES PICKLE. It prints a line of JSON for each case. voxboost is imported only in the children,
after the change, as it would be on a new release of torch.
"""

import contextlib
import copy
import faulthandler
import functools
import importlib
import io
import json
import os
import pickle
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import llvmlite.binding  # noqa: F401  # so that no child has to import it
import torch
import torch.nn.functional as F
from torch import nn

CHANNELS, SIDE = 8, 12


def network():
    torch.manual_seed(0)
    layers = nn.Conv3d(CHANNELS, CHANNELS, 3, padding=1), nn.InstanceNorm3d(CHANNELS), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv3d(CHANNELS, 3, 1)).eval()


def _refuse(*_, **__):
    raise TypeError("its signature has changed")


class _Gone:
    """Hides an attribute that a class inherits from C, which cannot be deleted."""

    def __get__(self, *_):
        raise AttributeError("it is gone")


def _owner(path):
    *parents, name = path.split(".")
    owner = torch
    for parent in parents:
        owner = (
            getattr(owner, parent) if hasattr(owner, parent) else importlib.import_module(f"{owner.__name__}.{parent}")
        )
    return owner, name


def _remove_operator(name):
    namespace = type(torch.ops.aten)
    find = namespace.__getattr__
    namespace.__getattr__ = lambda self, wanted: _Gone().__get__() if wanted == name else find(self, wanted)
    vars(torch.ops.aten).pop(name, None)


def _rename(name):
    """Torch spells a bare name throughout its own code. So voxboost gets another spelling, which comes to the same."""
    from voxboost.core import torch_bindings

    def spelled(given):
        return f"_former{given}" if given == name else given

    needed_attribute = torch_bindings.needed_attribute
    torch_bindings.needed_attribute = lambda example, given: needed_attribute(example, spelled(given))
    torch_bindings.unchecked_name = spelled
    assert "voxboost.core.torch_private" not in sys.modules


def alter(path, change):
    """False if this torch has no such name, or the change does not apply to it."""
    if change == "renamed":
        _rename(path)
        return True
    try:
        owner, name = _owner(path)
        original = getattr(owner, name)
    except (AttributeError, ImportError):
        return False
    if change == "removed":
        if path.startswith("ops.aten."):
            _remove_operator(path.split(".")[2])
        elif isinstance(owner, type):
            setattr(owner, name, _Gone())
        else:
            delattr(owner, name)
    elif not callable(original) or isinstance(original, type):
        return False
    else:
        setattr(owner, name, _refuse if change == "raises" else lambda *_, **__: None)
    return True


class Entrances:
    """Each method gives a tensor: through voxboost if it is passed that, and otherwise from torch alone."""

    def __init__(self, pickled):
        self.model, self.pickled = network(), pickled
        self.x = torch.randn(1, CHANNELS, SIDE, SIDE, SIDE)
        self.exported = torch.export.export(network(), (self.x,)).module()
        self.script = importlib.import_module("torch.jit._script").script(network())
        self.layer = nn.Bilinear(CHANNELS, CHANNELS, 4)

    def accelerate(self, voxboost):
        model = copy.deepcopy(self.model)
        return (voxboost.accelerate(model) if voxboost else model)(self.x)

    def training(self, voxboost):
        with torch.enable_grad():
            model = copy.deepcopy(self.model)
            y = (voxboost.accelerate(model) if voxboost else model)(self.x)
            return torch.autograd.grad(y.sin().sum(), model[0].weight)[0]

    def enable(self, voxboost):
        with contextlib.ExitStack() as stack:
            if voxboost:
                voxboost.enable()
                stack.callback(voxboost.disable)
            return self.model(self.x) + self.script(self.x)

    def unpickle(self, voxboost):
        return pickle.loads(self.pickled if voxboost else pickle.dumps(self.model))(self.x)

    def torchscript(self, voxboost):
        return (voxboost.accelerate(self.script) if voxboost else self.script)(self.x)

    def export(self, voxboost):
        return (voxboost.accelerate(self.exported) if voxboost else self.exported)(self.x)

    def compile(self, voxboost):
        def code(x):
            return F.conv3d(x, self.model[0].weight, padding=1).relu()

        return torch.compile(code, backend="voxboost" if voxboost else "eager", fullgraph=True)(self.x)

    def segment(self, voxboost):
        if voxboost:
            return torch.stack(
                [voxboost.segment(each, self.x[0], SIDE) for each in (self.model, self.exported)]
            ).float()
        return torch.cat([each(self.x).argmax(1) for each in (self.model, self.exported)]).float()

    def volume_function(self, voxboost):
        return (voxboost.functional if voxboost else F).conv3d(self.x, self.model[0].weight, padding=1)

    def image_function(self, voxboost):
        return (voxboost.functional if voxboost else F).conv2d(self.x[:, :, 0], self.model[0].weight[:, :, 0])

    def bilinear(self, voxboost):
        rows = self.x.view(-1, CHANNELS)
        return (voxboost.functional if voxboost else F).bilinear(rows, rows, self.layer.weight)

    def explain(self, voxboost):
        if voxboost:
            assert "Sequential" in str(voxboost.explain(self.model, self.x))
        return self.model(self.x)


NAMES = [name for name in vars(Entrances) if not name.startswith("_")]


def observe(entrances, path, change, names):
    if not alter(path, change):
        return None
    expected = {}
    for name in names:
        with contextlib.suppress(Exception):  # torch itself needs the name for this, so no program does it
            expected[name] = getattr(entrances, name)(None)
    import voxboost
    from voxboost.cli import main
    from voxboost.core import recorder

    errors, launches = {}, 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        importlib.import_module("voxboost.ops.handover").ENABLED = False
        for name in expected:
            try:
                with recorder.recording() as steps:
                    torch.testing.assert_close(getattr(entrances, name)(voxboost), expected[name], atol=1e-3, rtol=1e-4)
                launches += sum(len(step.kernels) for step in steps)
            except Exception:
                errors[name] = traceback.format_exc(-4)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(["info", "--json"])
    said = [str(each.message) for each in caught if str(each.message).startswith("voxboost")]
    info = status, json.loads(printed.getvalue())["self_test"]
    return {"ran": list(expected), "errors": errors, "launches": launches, "warnings": said, "info": info}


def _in_a_child(function):
    with tempfile.TemporaryFile("w+") as answer, tempfile.TemporaryFile("w+") as complaints:
        if not (child := os.fork()):
            os.dup2(complaints.fileno(), sys.stderr.fileno())
            faulthandler.enable()
            torch.set_num_threads(1)  # rebuilds its pool now; autograd's threads would race to do that, and abort
            try:
                result = function()
            except BaseException:
                result = {"errors": {"import or info": traceback.format_exc(-4)}}
            print(json.dumps(result), file=answer, flush=True)
            os._exit(0)
        _, status = os.waitpid(child, 0)
        answer.seek(0)
        complaints.seek(0)
        return {"errors": {f"status {status}": complaints.read()}} if status else json.load(answer)


if __name__ == "__main__":
    torch.set_num_threads(1)  # a forked child cannot use OpenMP's threads
    torch.set_grad_enabled(False)
    sys.modules.update(dict.fromkeys(["nnunetv2", "monai"]))  # which `info` would spend seconds importing
    entrances = Entrances(Path(sys.argv[2]).read_bytes())
    for name in set(NAMES) - {"training"}:  # which loads what torch needs; a backward pass would forbid one in a child
        getattr(entrances, name)(None)
    torch.compiler.reset()
    assert "voxboost.core" not in sys.modules
    for case in json.loads(Path(sys.argv[1]).read_text("utf-8")):
        print(json.dumps(_in_a_child(functools.partial(observe, entrances, *case))), flush=True)
