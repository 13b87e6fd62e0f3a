"""The speeds that voxboost aims for, and whether a run reached them."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from voxboost.bench.runner import Result
from voxboost.bench.workloads import COMPILED, EINSUMS, HALF, INT8, LAYOUTS, ONE_THREAD, OURS, RIVALS, SCRIPT_RIVALS
from voxboost.bench.zoo import IMAGE_NNUNET

_DISPATCH = 20e-6  # seconds a call that "no slower" allows

_Figure = Callable[[Result], float]


class Target(NamedTuple):
    description: str
    figure: _Figure
    goal: float
    combine: Callable[[list[float]], float] = min
    at_most: bool = False
    tag: str | None = None


class Verdict(NamedTuple):
    description: str
    reached: float
    goal: float
    met: bool

    def __str__(self) -> str:
        return f"{'met' if self.met else 'MISSED':7}{self.description}: {self.reached:.6g} (goal {self.goal:g})"


def _known(value: float | None) -> float:
    if value is None:
        raise KeyError("not measured")
    return value


def _mean(what: str, peers: Sequence[str], goal: float, tag: str | None = None) -> Target:
    return Target(f"geometric mean over {what}", lambda r: r.speedup(*peers), goal, statistics.geometric_mean, tag=tag)


def _least(what: str, peers: Sequence[str], goal: float, tag: str | None = None) -> Target:
    return Target(f"least speed-up over {what}", lambda r: r.speedup(*peers), goal, tag=tag)


def _compiled(what: str, peers: Sequence[str], goal: float) -> Target:
    return Target(f"least speed-up over {what}, compiled", lambda r: r.speedup(*peers, of=COMPILED), goal)


def _never_slower(peers: Sequence[str] = LAYOUTS) -> Target:
    return Target(
        "least speed-up over the best peer, allowing 20 µs",
        lambda r: (r.seconds(*peers) + _DISPATCH) / r.seconds(OURS),
        1,
    )


def _at_most(description: str, figure: _Figure, goal: float, tag: str | None = None) -> Target:
    return Target(description, figure, goal, max, True, tag)


def _memory(goal: float, ours: str = OURS) -> Target:
    def share(r: Result) -> float:
        return _known(r.timings[ours].peak_bytes) / _known(r.timings["stock"].peak_bytes)

    return _at_most(f"peak memory of {ours}, as a share of stock's", share, goal)


def _error_beside(peer: str) -> Target:
    def share(r: Result) -> float:
        return _known(r.timings[OURS].difference) / _known(r.timings[peer].difference)

    return _at_most(f"error, as a share of {peer}'s", share, 1)


def _memory_beside_back_end(r: Result) -> float:
    return _known(r.timings[OURS].peak_bytes) / _known(r.timings[COMPILED].peak_bytes)


_KEEPS_UP = (
    _least("the back end", [COMPILED], 0.9),
    _at_most("peak memory, as a share of the back end's", _memory_beside_back_end, 1.25),
)
_HALF_GAINS = Target("least speed-up of half over float32", lambda r: r.speedup(OURS, of=HALF), 1.4)
_ZOO_GOALS = {
    IMAGE_NNUNET: 4,
    "SwinUNETR": 3,
    "MedNeXt-S": 4.5,
    "Wan decoder": 3.5,
    "VoxelMorph": 5,
    "DenseNet121": 3.5,
}
_BEST = "the best stock layout"
TARGETS: dict[str, list[Target]] = {
    "convolution": [
        _mean(f"{_BEST}, large 3×3×3 layers", LAYOUTS, 5, "large"),
        _mean("stock channels-first", ["stock"], 2.7),
        _never_slower(),
    ],
    "convolution-backward": [_mean(_BEST, LAYOUTS, 2.5), _never_slower()],
    "depthwise": [_least(_BEST, LAYOUTS, 4)],
    "pooling": [_mean(_BEST, LAYOUTS, 2), _never_slower()],
    "pooling-backward": [_mean(_BEST, LAYOUTS, 2)],
    "norm": [_at_most("time, over two reads and a write", lambda r: 1 / r.speedup("memory-floor"), 1.5, "batch of 4")],
    "norm-backward": [_least(_BEST, LAYOUTS, 2.4, "batch of 4")],
    "bilinear": [_never_slower(["stock", *EINSUMS])],
    "bilinear-backward": [
        _mean("nn.Bilinear", ["stock"], 5),
        _mean("the best einsum", EINSUMS, 2),
        _never_slower(["stock", *EINSUMS]),
    ],
    "bilinear-double-backward": [_never_slower(["stock", *EINSUMS])],
    "nnunet": [
        _least("stock", ["stock"], 5),
        _least("OpenVINO", ["openvino"], 4.5),
        Target("half, over OpenVINO int8", lambda r: r.speedup(INT8, of=HALF), 2),
        _at_most(
            "extra seconds on a first call, empty cache",
            lambda r: _known(r.timings[OURS].first_call) - r.seconds(OURS),
            5,
        ),
        _at_most(
            "extra seconds on a first call, warm cache", lambda r: _known(r.warm_first_call) - r.seconds(OURS), 0.5
        ),
        _memory(1),
        _compiled("stock", ["stock"], 10),
        _compiled("the fastest peer", RIVALS, 3),
        _compiled("one thread (the goal is for two)", [ONE_THREAD], 1.85),
        _memory(0.5, COMPILED),
        *_KEEPS_UP,
    ],
    "monai": [_compiled("the fastest peer", RIVALS, 2), _HALF_GAINS, *_KEEPS_UP],
    "zoo": [
        _mean("stock", ["stock"], 4),
        _least("OpenVINO", ["openvino"], 1),
        *(_least(f"stock, {name}", ["stock"], goal, name) for name, goal in _ZOO_GOALS.items()),
    ],
    "zoo-training": [_least("stock", ["stock"], 3)],
    "functional": [*_KEEPS_UP],
    "deepbet": [_least("stock", ["stock"], 3), _least("the fastest peer", SCRIPT_RIVALS, 1)],
    "nnunet-training": [_least("stock", ["stock"], 7), _memory(0.55)],
    "nnunet-bfloat16": [
        _least("stock", ["stock"], 1),
        _least("OpenVINO", ["openvino"], 1),
        _least("our own float32", ["voxboost-float32"], 1),
        _error_beside("stock"),
        _error_beside("openvino"),
    ],
    "meshnet": [
        _least("stock", ["stock"], 4),
        Target("share of labels equal", lambda r: _known(r.timings[OURS].labels_equal), 0.9999),
        Target("share of labels equal in half", lambda r: _known(r.timings[HALF].labels_equal), 0.9995),
        _HALF_GAINS,
        _compiled("the fastest peer", RIVALS, 2),
        _memory(1),
    ],
}


def verdicts(suite: str, results: Sequence[Result]) -> Iterator[Verdict]:
    """A target whose peers did not all run gets none."""
    for target in TARGETS.get(suite, []):
        chosen = [result for result in results if target.tag is None or target.tag in result.workload.tags]
        try:
            figures = [target.figure(result) for result in chosen]
        except KeyError:
            continue
        if figures:
            reached = target.combine(figures)
            met = reached <= target.goal if target.at_most else reached >= target.goal
            yield Verdict(target.description, reached, target.goal, met)
