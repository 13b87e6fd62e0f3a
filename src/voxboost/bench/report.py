"""A run's results as plain data, for the table and for JSON."""

import math
import statistics
from dataclasses import asdict
from typing import Any

from voxboost.bench.limits import Limits
from voxboost.bench.runner import Result, Timing
from voxboost.bench.workloads import OURS


def describe(result: Result, limits: Limits) -> dict[str, Any]:
    peers = {peer: _describe_timing(result, timing, limits) for peer, timing in result.timings.items()}
    peers[OURS]["warm_first_call"] = result.warm_first_call
    return {"name": result.workload.name, "passes": result.workload.passes, "peers": peers}


def _describe_timing(result: Result, timing: Timing, limits: Limits) -> dict[str, Any]:
    described = {
        **asdict(timing),
        **dict.fromkeys(["seconds", "back_to_back", "spread", "relative_time", "share_of_peak"]),
    }
    if timing.rounds:
        described.update(seconds=timing.seconds, back_to_back=statistics.median(timing.repeats), spread=timing.spread)
        # An operator without arithmetic to speak of is held against the time to read its input once.
        read = 4 * sum(map(math.prod, result.workload.shapes)) / limits.bandwidth
        flops = result.workload.flops
        described["share_of_peak"] = (flops / limits.flops if flops else read) / timing.seconds
        if result.timings[OURS].rounds:
            described["relative_time"] = timing.seconds / result.seconds(OURS)
    return described
