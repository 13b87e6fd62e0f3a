"""Stand-ins under which CPU tensors take the CUDA path, and everything happens on the host but the launches.

They change this process for good. Triton must not be set to interpret.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from voxboost.core import devices
from voxboost.ops import handover
from voxboost.ops.gpu import trial
from voxboost.ops.gpu.contest import Contest, Verdict
from voxboost.windows import replay

_SHARED_BYTES, _THREADS = 227 * 1024, 1024  # an H100's limits


class Driver:
    """Triton binds arguments and compiles as it does for a GPU. `on_launch` gets what would go to CUDA."""

    def __init__(self, architecture: int, on_launch: Callable[..., None]) -> None:
        self._target, self._on_launch = GPUTarget("cuda", architecture, 32), on_launch
        self.utils = SimpleNamespace(
            load_binary=lambda name, binary, *_: (name, binary, 0, 0, _THREADS),
            unload_module=lambda _: None,
            get_device_properties=lambda _: {"max_shared_mem": _SHARED_BYTES},
        )

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return self._on_launch


class _Camera:
    """Its graphs run once, for their check, and do nothing afterwards."""

    def __init__(self, device: torch.device) -> None:
        pass

    def capture(self, run: Callable[[], replay.Result]) -> tuple[Callable[[], None], replay.Result]:
        result, waiting = run(), [run]

        def play() -> None:
            if waiting:
                result[1].copy_(waiting.pop()()[1])

        return play, result


def first_candidate(name: str, key: Any, device: Any, setting: Any, prepare: Callable[[], Contest]) -> Verdict:
    return Verdict(next(iter(prepare().candidates)), "no trial was held")


def install(architecture: int = 90, on_launch: Callable[..., None] = lambda *_: None) -> None:
    """Every kernel wins its trial, whatever the call's size. Its results are rubbish."""
    triton.runtime.driver.set_active(Driver(architecture, on_launch))
    devices.BACK_ENDS["cpu"], handover.ENABLED = "cuda", False
    trial._first_verdict = first_candidate
    replay.Camera = _Camera  # type: ignore[assignment, misc]
