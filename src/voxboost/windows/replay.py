"""Replays a network's pass over a patch as a CUDA graph, which costs the host one launch."""

import collections
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import nn

from voxboost.core import devices, kinds, ledger, torch_bindings
from voxboost.core.messages import cause
from voxboost.core.trees import tensors_in
from voxboost.ops.gpu.contest import is_near
from voxboost.ops.gpu.networks import Network


class Result(NamedTuple):
    is_headless: bool  # whether the values are the input of the model's last layer
    values: torch.Tensor


# A capture can read no tensor, so it is told whether to leave the last layer out. An ordinary pass gets None.
Run = Callable[[torch.Tensor, bool | None], Result]

_WARM_UPS = 2  # the first holds the trials and chooses the layout, and the second runs as the graph will
LEAST_REPLAYS = 10  # that repay a capture, which waits for the device and empties its cache
_TOLERANCE = 1e-2  # cuDNN's own sums may come in any order
# A graph would repeat one path through any other code, and code that waits for the GPU spoils a capture.
_FIXED_LAYERS = *kinds.PLAIN_LAYERS, "monai.networks.blocks.", "monai.networks.layers."


def is_fixed(model: nn.Module) -> bool:
    """Whether it is known to launch the same kernels for every input of one shape, and to change nothing."""
    is_plain = not torch_bindings.faults and kinds.is_made_of(model, _FIXED_LAYERS)
    return is_plain and not any(each.training for each in model.modules())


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


class _FixedNetwork(Network):
    """Its graphs read the prepared weights by address, so new weights must be written over the old."""

    def __init__(self) -> None:
        super().__init__(in_window=True, is_fixed=True)
        self._stale: set[Hashable] = set()

    def note_new_weights(self) -> None:
        self._stale = set(self._kept)

    def kept(self, key: Hashable, make: Callable[[], Any]) -> Any:
        kept = super().kept(key, make)
        if key in self._stale:
            for old, new in zip(tensors_in(kept), tensors_in(make()), strict=True):
                if old.data_ptr() != new.data_ptr():
                    with torch.inference_mode():  # in which it may have been made
                        old.copy_(new)
            self._stale.remove(key)
        return kept

    def forget_stale(self) -> bool:
        """Drops what the last pass did not renew, and gives whether there was any."""
        stale, self._stale = self._stale, set()
        for key in stale:
            self._kept.pop(key, None)
        return bool(stale)


class Replays:
    """The graphs of an ensemble's models, with the prepared weights that they read."""

    def __init__(self) -> None:
        self._networks: dict[int, _FixedNetwork] = collections.defaultdict(_FixedNetwork)  # by the model's number
        self._graphs: dict[Hashable, _Graph] = {}
        self._runs = collections.Counter[Hashable]()
        self._outdated: set[Hashable] = set()  # graphs that wait for an ordinary pass to prepare new weights
        self._unchecked: set[Hashable] = set()
        self._camera: Camera | None = None
        self._has_stopped, self._expected = False, 0

    def network(self, model: int) -> Network:
        return self._networks[model]

    def expect(self, runs: int) -> None:
        """More of each pass."""
        self._expected += runs

    def note_new_weights(self, check: bool = False) -> None:
        """They may have been changed in place. With `check`, each graph must prove itself again too."""
        self._outdated = set(self._graphs)
        if check:
            self._unchecked = set(self._graphs)
        for network in self._networks.values():
            network.note_new_weights()

    def run(self, model: int, conditions: Hashable, run: Run, x: torch.Tensor) -> Result:
        """Each model has a graph for each set of `conditions`. The result may be overwritten by the next call."""
        key = model, x.shape, conditions
        self._runs[key] += 1
        if key in self._outdated:
            return self._renew(model, key, run, x)
        if graph := self._graphs.get(key):
            return graph(x)
        if self._has_stopped or self._runs[key] < _WARM_UPS or self._expected - self._runs[key] < LEAST_REPLAYS:
            return run(x, None)
        expected = run(x.clone(), None)  # a model may overwrite its input
        if not expected.values.isfinite().all():  # which could check no graph
            return expected
        try:
            self._graphs[key] = self._checked_graph(run, x, expected)
        except RuntimeError as error:
            self.stop()
            if not devices.is_out_of_memory(error):
                ledger.warn(f"runs this model without a CUDA graph: {cause(error)[:200]}")
        return expected

    def _renew(self, model: int, key: Hashable, run: Run, x: torch.Tensor) -> Result:
        """Runs an ordinary pass, which prepares the weights. Graphs that no longer fit are captured again later."""
        expected, graph = run(x.clone(), None), self._graphs[key]
        is_unfit = self._networks[model].forget_stale() or graph.result.is_headless != expected.is_headless
        if is_unfit or (key in self._unchecked and not _agree(graph(x), expected)):
            self._drop_graphs()
        self._outdated.discard(key)
        self._unchecked.discard(key)
        return expected

    def _checked_graph(self, run: Run, x: torch.Tensor, expected: Result) -> _Graph:
        self._camera, own, is_headless = self._camera or Camera(x.device), torch.zeros_like(x), expected.is_headless
        graph = _Graph(own, *self._camera.capture(lambda: run(own, is_headless)))
        if not _agree(graph(x), expected):
            raise RuntimeError("its replay gave another result")
        return graph

    def _drop_graphs(self) -> None:
        self._graphs, self._camera, self._outdated, self._unchecked = {}, None, set(), set()

    def stop(self) -> bool:
        """For good. Gives whether that has freed any memory."""
        had_graphs, self._has_stopped = bool(self._graphs), True
        self._drop_graphs()
        return had_graphs


def _agree(found: Result, expected: Result) -> bool:
    is_alike = (found.is_headless, found.values.shape) == (expected.is_headless, expected.values.shape)
    return is_alike and is_near(found.values, expected.values, _TOLERANCE)
