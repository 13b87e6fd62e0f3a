"""Puts models in evaluation mode for as long as any thread is using them, and then back as they were."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import fx, nn

from voxboost.core import torch_graphs

_lock = threading.RLock()
_users: Counter[nn.Module] = Counter()
_was_training: dict[nn.Module, bool] = {}  # parents come before their children


@contextlib.contextmanager
def evaluating(models: Sequence[nn.Module]) -> Iterator[None]:
    modules = [module for model in models for module in model.modules()]
    try:
        with _lock:
            idle = [model for model in models if not _users[model]]
            _users.update(modules)
            for module in modules:
                _was_training.setdefault(module, _is_training(module))
            for model in idle:
                _set_mode(model, False)
        yield
    finally:
        with _lock:
            _users.subtract(modules)
            _restore_unused()


def _restore_unused() -> None:
    """`train` reaches a module's children too, so it waits for those that another model shares."""
    for module in [each for each in _was_training if not any(_users[part] for part in each.modules())]:
        was_training = _was_training.pop(module)
        del _users[module]
        if _is_training(module) != was_training:
            _set_mode(module, was_training)


def _is_training(module: nn.Module) -> bool:
    return getattr(module, "training", False)  # frozen TorchScript has no mode


def _has_fixed_mode(module: nn.Module) -> bool:
    """An export that we cannot run still has an `eval` of its own, which raises."""
    return torch_graphs.is_exported(module) or (isinstance(module, fx.GraphModule) and "eval" in vars(module))


def _set_mode(module: nn.Module, training: bool) -> None:
    """Through the model's own methods, which may do more than set a flag."""
    exports = list(filter(_has_fixed_mode, module.modules()))
    refusals = [{name: vars(each).get(name) for name in ("train", "eval")} for each in exports]
    try:
        for each in exports:  # its mode is fixed, and it raises if asked
            vars(each).update(train=lambda mode=True, own=each: own, eval=lambda own=each: own)
        module.train() if training else module.eval()
    finally:
        for each, methods in zip(exports, refusals, strict=True):
            del vars(each)["train"], vars(each)["eval"]
            vars(each).update({name: method for name, method in methods.items() if method})
