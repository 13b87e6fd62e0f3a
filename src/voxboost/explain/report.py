"""The result of `explain`, as data and as a table."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from voxboost.core.messages import printable
from voxboost.core.timeline import Step
from voxboost.explain import page
from voxboost.explain.advice import Advice

_ENTRANCES = {"modules": "swapped modules", "graph": "an optimised graph", "compiled": "torch.compile"}
_LAYER_WIDTH = 44


class Report:
    """`str` gives a table, `json` the data and `html` a page with a timeline."""

    def __init__(self, model: str, entrance: str, seconds: float, steps: Sequence[Step], advice: Sequence[Advice]):
        convolving = sum(time for step in steps for name, time in step.kernels if name.startswith("convolution."))
        self._data: dict[str, Any] = {
            "model": model,
            "entrance": entrance,
            "seconds": seconds,
            "convolution_seconds": convolving,
            "steps": list(map(_describe, steps)),
            "advice": [each._asdict() for each in advice],
        }

    def json(self) -> str:
        return json.dumps(self._data, indent=2, ensure_ascii=False)

    def html(self) -> str:
        return page.render(self._data, self._summary(), self._rows(), self._advice())

    def __repr__(self) -> str:
        rows = [[_shorten(layer), *cells] for layer, *cells in [page.HEADINGS, *self._rows()]]
        rows = [[printable(cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                cell.rjust(width) if heading == "ms" else cell.ljust(width)
                for cell, width, heading in zip(row, widths, page.HEADINGS, strict=True)
            ).rstrip()
            for row in rows
        ]
        advice = [f"{number}. {printable(text)}" for number, text in enumerate(self._advice(), 1)]
        return "\n".join(
            [*lines, "", printable(self._summary()), "", "What would help most:", *(advice or [page.NO_ADVICE])]
        )

    def _summary(self) -> str:
        data = self._data
        conversions = sum(len(step["conversions"]) for step in data["steps"])
        fallbacks = sum(step["fallback"] is not None for step in data["steps"])
        return (
            f"{data['model']} through {_ENTRANCES[data['entrance']]}: {data['seconds'] * 1e3:,.1f} ms, "
            f"{data['convolution_seconds'] / data['seconds']:.0%} in convolution kernels. "
            f"Layout conversions: {conversions}. Fallbacks: {fallbacks}."
        )

    def _rows(self) -> list[list[str]]:
        return [
            [
                step["layer"] or "(model)",
                step["operator"],
                step["kernel"],
                f"{step['seconds'] * 1e3:,.2f}",
                _notes(step),
            ]
            for step in self._data["steps"]
        ]

    def _advice(self) -> list[str]:
        total = self._data["seconds"]
        return [f"{each['text']} Saves up to {each['seconds'] / total:.0%}." for each in self._data["advice"]]


def _describe(step: Step) -> dict[str, Any]:
    main = max(step.kernels, key=lambda launch: launch[1], default=("", 0))[0]
    kernel = step.method or main.replace("._", ".")
    return {
        **step.origin._asdict(),
        "operator": step.operator,
        "kernel": kernel or ("PyTorch" if step.is_stock or step.fallback or step.conversions else "in its reader"),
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
