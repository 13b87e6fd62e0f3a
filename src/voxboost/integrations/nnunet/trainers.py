"""Builds a network through its trainer's class, for trainers that may not have used the planned one.

At prediction nnU-Net asks a trainer only for `build_network_architecture`. Its mirroring axes are in the checkpoint.
"""

import contextlib
import copy
import importlib
import importlib.util
import inspect
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from voxboost.core.messages import cause
from voxboost.integrations.nnunet.plans import Unsupported

# What follows "nnUNetTrainer" in the names of nnU-Net's, TotalSegmentator's and MOOSE's trainers that keep the planned
# network. Only whole names count: a class that is named with the same words may build anything.
_SUFFIXES = """
    _1epoch _5epochs _10epochs _20epochs _50epochs _100epochs _250epochs _500epochs _750epochs _2000epochs _4000epochs
    _8000epochs Benchmark_5epochs Benchmark_5epochs_noDataLoading
    NoMirroring _250epochs_NoMirroring _2000epochs_NoMirroring _4000epochs_NoMirroring _8000epochs_NoMirroring
    _onlyMirror01 _onlyMirror01_1500ep _onlyMirror01_DA5 _onlyMirror01_DASegOrd0
    NoDA _noDummy2DDA DA5 DA5ord0 DA5Segord0 DA5_10epochs DAOrd0 _DASegOrd0 _DASegOrd0_NoMirroring
    _warmup CosAnneal Adam Adam1en3 Adam3en4 VanillaAdam VanillaAdam1en3 VanillaAdam3en4
    Adan Adan1en1 Adan1en3 Adan3en4 AdanCosAnneal
    CELoss CELoss_5epochs DiceLoss DiceCELoss_noSmooth Topk10Loss Topk10LossLS01 DiceTopK10Loss NoDeepSupervision
    _probabilisticOversampling _probabilisticOversampling_010 _probabilisticOversampling_033
    _MOSAIC_1k_QuarterLR_NoMirroring DiceTopK10Loss_2000epochs SkeletonRecall _2000_epochs_DA5NoMirroring
"""
# Those that `networks.build` can stand in for. It knows how nnUNetTrainerBN swaps the norms.
FAMILIAR = {"nnUNetTrainer", "nnUNetTrainerBN", "nnUNet_Trainer_BS8"} | {
    f"nnUNetTrainer{suffix}" for suffix in _SUFFIXES.split()
}
_PACKAGE = "nnunetv2.training.nnUNetTrainer"
_importing = threading.Lock()


def build(
    name: str, plans: Mapping[str, Any], dataset: Mapping[str, Any], channels: int, classes: int, count: int
) -> list[nn.Module]:
    """That many networks, without their weights. The plans have one configuration, and name nothing unsafe."""
    with _importing, contextlib.ExitStack() as imported, torch.random.fork_rng([]):
        kind = _find(name, imported)
        try:
            return [_network(kind, copy.deepcopy(plans), dataset, channels, classes) for _ in range(count)]
        except Exception as error:  # the trainer's own code may raise anything
            raise Unsupported(f"the trainer {name} cannot build its network here: {_described(error)}") from None


def external_source(name: str) -> list[Path]:
    """The user's own files that define it. nnU-Net's change with an upgrade, which is no change of a model."""
    files = (file for folder in _external_folders() for file in _modules_in(folder))
    return [file for file in files if re.search(rf"\bclass +{re.escape(name)}\b", file.read_text("utf-8", "replace"))]


def _external_folders() -> list[Path]:
    return [Path(each) for each in os.environ.get("nnUNet_extTrainer", "").split(os.pathsep) if each.strip()]  # noqa: SIM112


def _network(kind: Any, plans: Any, dataset: Mapping[str, Any], channels: int, classes: int) -> nn.Module:
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    manager, (name,) = PlansManager(plans), plans["configurations"]
    configuration = manager.get_configuration(name)
    planned = copy.deepcopy(configuration.configuration)
    parameters = inspect.signature(kind.build_network_architecture).parameters
    if "dataset_json" in parameters:  # before nnU-Net 2.3, on which many forks stay
        arguments = [manager, dataset, configuration, channels]
    elif "plans_manager" in parameters:
        arguments = [manager, configuration, channels, classes]
    else:
        described = [planned["architecture"][key] for key in ("network_class_name", "arch_kwargs")]
        arguments = [*described, planned["architecture"]["_kw_requires_import"], channels, classes]
    network = kind.build_network_architecture(*arguments, enable_deep_supervision=False)
    for key in planned.keys() - {"architecture"}:
        if repr(configuration.configuration.get(key)) != repr(planned[key]):  # nnU-Net would predict with the change
            raise Unsupported(f"it changes the plans' {key}")
    if not isinstance(network, nn.Module):
        raise TypeError(f"it gave a {type(network).__name__}")
    return network


def _find(name: str, imported: contextlib.ExitStack) -> Any:
    """Looks where nnU-Net does, and never in the model's folder.

    nnU-Net's own search imports every trainer, and fails without timm and torchvision. This one imports only the
    files that may hold the name.
    """

    def refusal(why: str, remedy: str) -> Unsupported:
        return Unsupported(
            f"the trainer {name} may have changed the network in a way that its weights do not show, and {why}. "
            f"{remedy}; or pass --any-trainer if you know that it left the network as planned"
        )

    placing = "set nnUNet_extTrainer to the folder with the trainer's Python file"
    spec = importlib.util.find_spec("nnunetv2")
    if not (spec and spec.submodule_search_locations):
        raise refusal("nnU-Net is not installed to run it", f"Install nnunetv2, and {placing}")
    own = Path(next(iter(spec.submodule_search_locations)), "training", "nnUNetTrainer")
    for folder in (own, *_external_folders()) if name.isidentifier() else ():
        for file in _modules_in(folder):
            source = file.read_text("utf-8", errors="replace")
            defines = re.search(rf"\bclass +{name}\b", source)
            may_import = folder != own and (name in source or "import *" in source)
            if not (defines or may_import):
                continue
            steps = file.relative_to(folder).with_suffix("").parts
            with contextlib.ExitStack() as scope:
                try:
                    base = importlib.import_module(f"{_PACKAGE}.nnUNetTrainer").nnUNetTrainer
                    if folder != own:
                        scope.enter_context(_importable(folder))
                    module = importlib.import_module(".".join((_PACKAGE, *steps) if folder == own else steps))
                except (Exception, SystemExit) as error:
                    if name in source:
                        raise refusal(
                            f"{file} cannot be imported ({_described(error)})", "Install what it needs"
                        ) from None
                    continue
                kind = getattr(module, name, None)
                if isinstance(kind, type) and issubclass(kind, base):
                    imported.push(scope.pop_all())
                    return kind
    raise refusal("nnU-Net has no such trainer", f"To run it, {placing}")


def _modules_in(folder: Path) -> Iterator[Path]:
    """In nnU-Net's order: a folder's own modules, and then those of its packages."""
    yield from (file for file in sorted(folder.glob("*.py")) if file.stem != "__init__" and file.is_file())
    for marker in sorted(folder.glob("*/__init__.py")):
        yield from _modules_in(marker.parent)


@contextlib.contextmanager
def _importable(folder: Path) -> Iterator[None]:
    """Its modules are forgotten afterwards, since another folder's may have the same names."""
    root, before = os.path.abspath(folder), set(sys.modules)
    sys.path.insert(0, root)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(root)
        for name in set(sys.modules) - before:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            top = Path(root, name.partition(".")[0])  # and not an environment that happens to lie in the folder
            if isinstance(file, str) and (Path(file).is_relative_to(top) or file == f"{top}.py"):
                del sys.modules[name]


def _described(error: BaseException) -> str:
    return cause(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {cause(error)}"
