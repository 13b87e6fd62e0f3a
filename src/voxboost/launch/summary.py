"""What a finished run has to say: its closing line, and its report."""

import json
from pathlib import Path

from voxboost.core import ledger
from voxboost.core.messages import table

_HEADINGS = ["operator", "runs on", "calls", "ms", "share"]
_MOST_NAMES = 6


def closing_line(folder: Path) -> str:
    accelerated, reasons = ledger.facts(folder, ledger.ACCELERATED), ledger.facts(folder, ledger.REASON)
    if accelerated:
        return " ".join(f"{each}." for each in [f"accelerated {_listed(accelerated, ', ')}", *reasons[:_MOST_NAMES]])
    if not (reasons := reasons + ledger.facts(folder, ledger.EXCUSE)):
        has_torch = ledger.facts(folder, ledger.TORCH)
        reasons = [
            "No model with convolutions or bilinear layers was called"
            if has_torch
            else "No Python that it reached imported torch"
        ]
    return f"accelerated nothing. {_listed(reasons, '. ')}."


def _listed(texts: list[str], separator: str) -> str:
    rest = f" and {len(texts) - _MOST_NAMES} more" if len(texts) > _MOST_NAMES else ""
    return separator.join(texts[:_MOST_NAMES]) + rest


def report(folder: Path, seconds: float, as_json: bool) -> str:
    totals = ledger.totals(folder)
    if as_json:
        content = {
            "seconds": seconds,
            "accelerated": ledger.facts(folder, ledger.ACCELERATED),
            "summary": closing_line(folder),
            "totals": [dict(zip(("operator", "runs_on", "calls", "seconds"), row, strict=True)) for row in totals],
        }
        return json.dumps(content, indent=2, ensure_ascii=False) + "\n"
    rows = [[*names, str(calls), f"{time * 1e3:,.2f}", f"{time / seconds:.0%}"] for *names, calls, time in totals]
    return "\n".join([*table(_HEADINGS, rows), "", f"In {seconds:,.1f} s, voxboost {closing_line(folder)}", ""])
