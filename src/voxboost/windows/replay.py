"""Replays a network's pass over a patch as a CUDA graph, which costs the host one launch."""

import collections
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import nn

from voxboost.core import ledger
from voxboost.core.messages import cause
from voxboost.eager import rehearsal
from voxboost.ops.gpu.contest import is_near

Result = tuple[int, torch.Tensor]
Run = Callable[[torch.Tensor], Result]

_WARM_UPS = 2  # the first holds the trials and chooses the layout, and the second runs as the graph will
LEAST_REPLAYS = 10  # that repay a capture, which waits for the device and empties its cache
_TOLERANCE = 1e-2  # cuDNN's own sums may come in any order
# A graph would repeat one path through any other code, and code that waits for the GPU spoils a capture.
_PLAIN_NETWORKS = (
    *("torch.nn.modules.", "dynamic_network_architectures."),
    *(
        f"monai.networks.nets.{name}"
        for name in ("attentionunet", "basic_unet", "dynunet", "segresnet", "unet", "vnet")
    ),
)


def is_fixed(model: nn.Module) -> bool:
    """Whether it is known to launch the same kernels for every input of one shape, and to change nothing."""
    owners = (type(each).__module__ for each in model.modules())
    is_plain = all(
        each.startswith((*_PLAIN_NETWORKS, "monai.networks.blocks.", "monai.networks.layers.")) for each in owners
    )
    return is_plain and rehearsal.has_no_effects(model)


class Camera:
    """Its graphs share their memory, so one's result lasts only until any is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def capture(self, run: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """What replays it, and the result that this fills."""
        graph = torch.cuda.CUDAGraph()
        # Other threads go on reading scans, and may pin memory.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream), capturing:
            result = run()
        return graph.replay, result


class _Graph(NamedTuple):
    input: torch.Tensor
    replay: Callable[[], None]
    result: Result

    def __call__(self, x: torch.Tensor) -> Result:
        self.input.copy_(x)
        self.replay()
        return self.result


class Replays:
    def __init__(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._runs = collections.Counter[Hashable]()
        self._camera: Camera | None = None
        self._has_stopped, self._expected = False, 0

    def expect(self, runs: int) -> None:
        """More of each pass."""
        self._expected += runs

    def run(self, key: Hashable, run: Run, x: torch.Tensor) -> Result:
        """`key` names the pass and the shape of `x`. The result may be overwritten by the next call."""
        if graph := self._graphs.get(key):
            return graph(x)
        self._runs[key] += 1
        if self._has_stopped or self._runs[key] < _WARM_UPS or self._expected - self._runs[key] < LEAST_REPLAYS:
            return run(x)
        expected = run(x.clone())  # a model may overwrite its input
        if not expected[1].isfinite().all():  # which could check no graph
            return expected
        try:
            self._graphs[key] = self._checked_graph(run, x, expected)
        except torch.OutOfMemoryError:
            self.stop()
        except RuntimeError as error:
            self.stop()
            ledger.warn(f"runs this model without a CUDA graph: {cause(error)[:200]}")
        return expected

    def _checked_graph(self, run: Run, x: torch.Tensor, expected: Result) -> _Graph:
        self._camera, own = self._camera or Camera(x.device), torch.zeros_like(x)
        graph = _Graph(own, *self._camera.capture(lambda: run(own)))
        (first, y), (expected_first, expected_y) = graph(x), expected
        if (first, y.shape) != (expected_first, expected_y.shape) or not is_near(y, expected_y, _TOLERANCE):
            raise RuntimeError("its replay gave another result")
        return graph

    def stop(self) -> bool:
        """For good. Gives whether that has freed any memory."""
        had_graphs = bool(self._graphs)
        self._graphs, self._camera, self._has_stopped = {}, None, True
        return had_graphs
