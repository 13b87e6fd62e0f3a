"""The result of `explain`, as data and as a table."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from voxboost.core.messages import printable, table
from voxboost.core.recorder import Step
from voxboost.explain import page
from voxboost.explain.advice import Advice

_ENTRANCES = {"modules": "watched calls", "graph": "an optimised graph", "compiled": "torch.compile"}
_LAYER_WIDTH = 44


class Report:
    """`str` gives a table, `json` the data and `html` a page with a timeline."""

    def __init__(self, model: str, entrance: str, seconds: float, steps: Sequence[Step], advice: Sequence[Advice]):
        convolving = sum(time for step in steps for name, time in step.kernels if name.startswith("convolution."))
        plans = list(dict.fromkeys(step.plan for step in steps if step.plan))
        self._data: dict[str, Any] = {
            "model": model,
            "entrance": entrance,
            "seconds": seconds,
            "convolution_seconds": convolving,
            "uncovered_seconds": sum(step.seconds for step in steps if step.is_uncovered),
            "fallback_seconds": sum(step.seconds for step in steps if step.fallback),
            "totals": _totals(steps),
            "plans": list(map(dataclasses.asdict, plans)),
            "steps": [{**_describe(step), "plan": step.plan and plans.index(step.plan)} for step in steps],
            "advice": [each._asdict() for each in advice],
        }

    def json(self) -> str:
        return json.dumps(self._data, indent=2, ensure_ascii=False)

    def html(self) -> str:
        return page.render(self._data, self._summary(), self._total_rows(), self._rows(), self._advice())

    def __repr__(self) -> str:
        steps = table(page.HEADINGS, [[_shorten(layer), *cells] for layer, *cells in self._rows()])
        advice = [f"{number}. {printable(text)}" for number, text in enumerate(self._advice(), 1)]
        totals, summary = table(page.TOTAL_HEADINGS, self._total_rows()), printable(self._summary())
        return "\n".join([*steps, "", *totals, "", summary, "", "What would help most:", *(advice or [page.NO_ADVICE])])

    def _total_rows(self) -> list[list[str]]:
        whole = self._data["seconds"]
        return [
            [
                each["operator"],
                each["runs_on"],
                str(each["calls"]),
                f"{each['seconds'] * 1e3:,.2f}",
                f"{each['seconds'] / whole:.0%}",
            ]
            for each in self._data["totals"]
        ]

    def _summary(self) -> str:
        data = self._data
        conversions = sum(len(step["conversions"]) for step in data["steps"])
        fallbacks = sum(step["fallback"] is not None for step in data["steps"])
        return (
            f"{data['model']} through {_ENTRANCES[data['entrance']]}: {data['seconds'] * 1e3:,.1f} ms, "
            f"{data['convolution_seconds'] / data['seconds']:.0%} in convolution kernels, "
            f"{data['fallback_seconds'] / data['seconds']:.0%} left to PyTorch, "
            f"{data['uncovered_seconds'] / data['seconds']:.0%} in operators that voxboost does not cover. "
            f"Plans: {len(data['plans'])}. Layout conversions: {conversions}. Fallbacks: {fallbacks}."
        )

    def _opening(self, step: dict[str, Any], before: dict[str, Any] | None) -> str:
        """For the first step of a plan."""
        if step["plan"] is None or (before and before["plan"] == step["plan"]):
            return ""
        launches, size = self._data["plans"][step["plan"]].values()
        return f"plan {step['plan'] + 1} begins: {launches} launches in {size / 1e6:,.1f} MB"

    def _rows(self) -> list[list[str]]:
        steps = self._data["steps"]
        return [
            [
                step["layer"] or "(model)",
                step["operator"],
                step["kernel"],
                f"{step['seconds'] * 1e3:,.2f}",
                "; ".join(filter(None, [self._opening(step, before), _notes(step)])),
            ]
            for step, before in zip(steps, [None, *steps], strict=False)
        ]

    def _advice(self) -> list[str]:
        total = self._data["seconds"]
        return [f"{each['text']} Saves up to {each['seconds'] / total:.0%}." for each in self._data["advice"]]


def _totals(steps: Sequence[Step]) -> list[dict[str, Any]]:
    """For each operator and who ran it, the longest first."""
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for step in steps:
        times[step.operator, step.runs_on].append(step.seconds)
    return [
        {"operator": operator, "runs_on": runs_on, "calls": len(seconds), "seconds": sum(seconds)}
        for (operator, runs_on), seconds in sorted(times.items(), key=lambda item: -sum(item[1]))
    ]


def _describe(step: Step) -> dict[str, Any]:
    kernel = step.method or max(step.kernels, key=lambda launch: launch[1], default=("", 0))[0]
    return {
        **step.origin._asdict(),
        "operator": step.operator,
        "kernel": "PyTorch" if step.fallback else kernel or "PyTorch",
        "launches": [name for name, _ in step.kernels],
        "start": step.start,
        "seconds": step.seconds,
        "fused": step.fused,
        "conversions": [conversion._asdict() for conversion in step.conversions],
        "fallback": step.fallback,
    }


def _notes(step: dict[str, Any]) -> str:
    place = f" at {Path(step['file']).name}:{step['line']}" if step["file"] else ""
    notes = [f"converts {each['bytes'] / 1e6:,.1f} MB to {each['to']}{place}" for each in step["conversions"]]
    if step["fused"]:
        notes.insert(0, "fused: " + ", ".join(step["fused"]))
    if step["fallback"]:
        notes.append(f"fallback: {step['fallback']}")
    return "; ".join(notes)


def _shorten(layer: str) -> str:
    return layer if len(layer) <= _LAYER_WIDTH else "…" + layer[1 - _LAYER_WIDTH :]
