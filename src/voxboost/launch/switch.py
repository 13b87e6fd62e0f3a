"""`enable` and `disable`. Each seam is hooked, and its code imported, only when the program imports it."""

from __future__ import annotations

from voxboost.launch.imports import Watcher

TYPE_CHECKING = False  # `typing` would slow the start of every process in a run
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

    from voxboost.core.settings import Settings

SEAMS = {  # the file of `seams/` for each module that we hook
    "torch": "modules",
    "nnunetv2.inference.predict_from_raw_data": "nnunet",
    "nnunetv2.postprocessing.remove_connected_components": "nnunet_components",
    "monai.inferers.utils": "monai",
}

_undo: list[Callable[[], None]] = []


def enable(*, winograd: bool = True, channels_last: bool = True, precision: str = "float32", gpu: bool = False) -> None:
    """Accelerates every volume network, `nnUNetPredictor` and MONAI sliding window in this process, until `disable`.

    Models themselves do not change, so what is saved loads without voxboost. Calls on a GPU are left to PyTorch unless
    `gpu` is true. The other options are those of `accelerate`.
    """
    from voxboost.core.settings import Settings

    settings = Settings().updated({"winograd": winograd, "channels_last": channels_last, "precision": precision})
    if not isinstance(gpu, bool):
        raise TypeError(f"gpu must be True or False, not {gpu!r}")
    hook_seams(lambda: settings._replace(gpu=gpu))


def disable() -> None:
    """Undoes `enable`, or `voxboost run` for this process. What was given to `accelerate` stays accelerated."""
    while _undo:
        _undo.pop()()


def hook_seams(settings: Callable[[], Settings]) -> None:
    def hook(name: str, module: ModuleType) -> None:
        from voxboost.core import ledger
        from voxboost.core.messages import cause

        try:
            _undo.append(_install(name, module, settings()))
        except Exception as error:  # the program's own import must succeed
            ledger.warn(f"leaves {name} as it is, since its hook does not fit this version: {cause(error)}")

    disable()
    watcher = Watcher(tuple(SEAMS), hook)
    _undo.append(watcher.stop)
    watcher.start()


def try_seam(name: str) -> None:
    """Imports that module, and raises if its hook does not fit. It leaves nothing hooked."""
    import importlib

    from voxboost.core.settings import Settings

    _install(name, importlib.import_module(name), Settings())()


def _install(name: str, module: ModuleType, settings: Settings) -> Callable[[], None]:
    import importlib

    undo: Callable[[], None] = importlib.import_module(f"voxboost.launch.seams.{SEAMS[name]}").install(module, settings)
    return undo
