"""Makes PyTorch's 3D networks several times faster on a CPU: `model = voxboost.accelerate(model)`."""

# Every Python under `voxboost run` imports this file as it starts, so it imports next to nothing, not even `typing`.
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from voxboost import functional
    from voxboost.accelerate import accelerate, restore
    from voxboost.explain import explain
    from voxboost.exporting.api import export
    from voxboost.launch.switch import disable, enable
    from voxboost.segment import segment

__all__ = ["accelerate", "disable", "enable", "explain", "export", "functional", "restore", "segment"]
__version__ = "0.2.0"

_MODULES = ("distributed", "functional")
_HOMES = {
    "accelerate": "accelerate",
    "restore": "accelerate",
    "explain": "explain",
    "export": "exporting.api",
    "enable": "launch.switch",
    "disable": "launch.switch",
    "segment": "segment",
    "Segmenter": "segmenter.api",
    "SlidingWindowInferer": "integrations.monai_inferer",
}


def __getattr__(name: str) -> "Any":
    import importlib

    if name in _MODULES:
        return importlib.import_module(f"voxboost.{name}")
    if name in _HOMES:
        try:
            globals()[name] = getattr(importlib.import_module(f"voxboost.{_HOMES[name]}"), name)
        except Exception as error:  # a release of torch may also drop a public name
            if _HOMES[name] != "accelerate":
                raise
            from voxboost.core import last_resort

            globals()["accelerate"] = globals()["restore"] = last_resort.stand_in(error)
        return globals()[name]
    raise AttributeError(f"module 'voxboost' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


class _Package(type(sys)):  # type: ignore[misc]
    def __setattr__(self, name: str, value: object) -> None:
        """Importing the module `accelerate` or `explain` must not hide the function of that name."""
        if not (name in _HOMES and isinstance(value, type(sys))):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
