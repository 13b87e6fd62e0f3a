"""A report as one HTML file, with no scripts and nothing to fetch."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

Rows = Sequence[Sequence[str]]

HEADINGS = ["layer", "operator", "kernel", "ms", "notes"]
TOTAL_HEADINGS = ["operator", "runs on", "calls", "ms", "share"]
NO_ADVICE = "Nothing: no avoidable step takes 1% of the time."
_KINDS = {"kernel": "voxboost kernel", "stock": "PyTorch", "conversion": "layout conversion", "fallback": "fallback"}
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { max-width: 80rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
.kernel { --colour: #0072b2; } .stock { --colour: #8a8a8a; }
.conversion { --colour: #e69f00; } .fallback { --colour: #d55e00; }
#timeline { position: relative; height: 3rem; background: #8882; }
#timeline a { position: absolute; height: 100%; min-width: 1px;
  background: var(--colour); box-shadow: 1px 0 Canvas inset; }
#timeline a:hover, #timeline a:focus { filter: brightness(1.4); }
#axis { display: flex; justify-content: space-between; }
#legend span { border-left: 1em solid var(--colour); padding: 0 1em 0 .4em; white-space: nowrap; }
#steps { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; min-width: 45rem; }
th, td { text-align: left; vertical-align: top; padding: .25rem .6rem; border-bottom: 1px solid #8884; }
td:first-child { width: 32%; border-left: 4px solid var(--colour); }
tr > :is(:nth-child(2), :nth-child(3), :nth-child(4)) { white-space: nowrap; }
tr > :nth-child(4) { text-align: right; font-variant-numeric: tabular-nums; }
tr:target { background: #e69f0044; }
"""


def render(data: dict[str, Any], summary: str, totals: Rows, rows: Rows, advice: Sequence[str]) -> str:
    total, bars, lines = data["seconds"], [], []
    for number, (step, row) in enumerate(zip(data["steps"], rows, strict=True)):
        kind, label = _kind(step), escape(f"{row[0]}: {row[1]}, {row[3]} ms")
        place = f"left:{step['start'] / total:.3%};width:{step['seconds'] / total:.3%}"
        bars.append(f'<a class="{kind}" href="#step-{number}" style="{place}" title="{label}"></a>')
        lines.append(f'<tr id="step-{number}" class="{kind}">{_cells("td", row)}</tr>')
    legend = "".join(f'<span class="{kind}">{name}</span> ' for kind, name in _KINDS.items())
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><title>{escape(data["model"])}: voxboost explain</title><style>{_STYLE}</style></head>
<body><h1>{escape(data["model"])}</h1><p>{escape(summary)}</p>
<h2>Timeline</h2><div id="timeline">{"".join(bars)}</div>
<div id="axis"><span>0</span><span>{total * 1e3:,.1f} ms</span></div><p id="legend">{legend}</p>
<h2>Totals</h2><ul id="totals">{_cells("li", map(_sentence, totals))}</ul>
<h2>Steps</h2><div id="steps"><table><thead><tr>{_cells("th", HEADINGS)}</tr></thead>
<tbody>{"".join(lines)}</tbody></table></div>
<h2>What would help most</h2>{f"<ol>{_cells('li', advice)}</ol>" if advice else f"<p>{NO_ADVICE}</p>"}
</body></html>
"""


def _sentence(total: Sequence[str]) -> str:
    operator, runs_on, calls, milliseconds, share = total
    return f"{operator} ({runs_on}): {share} of the time, {milliseconds} ms; calls: {calls}"


def _cells(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _kind(step: dict[str, Any]) -> str:
    if step["fallback"]:
        return "fallback"
    if step["conversions"] and step["operator"] != "convolution":
        return "conversion"
    return "stock" if step["kernel"] == "PyTorch" else "kernel"
