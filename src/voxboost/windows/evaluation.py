"""Puts models in evaluation mode for as long as any thread is using them, and then back as they were."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from voxboost.core import torch_tracing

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


def _set_mode(module: nn.Module, training: bool) -> None:
    """Through the model's own methods, which may do more than set a flag."""
    if not any(map(torch_tracing.is_exported, module.modules())):
        module.train() if training else module.eval()
    elif not torch_tracing.is_exported(module):  # an export's mode is fixed, and it raises if asked
        module.training = training
        for child in module.children():
            _set_mode(child, training)
