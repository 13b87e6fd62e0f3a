"""A cohort as one HTML file, with no scripts and nothing to fetch."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from html import escape
from pathlib import Path
from typing import Any

import numpy
from PIL import Image

from voxboost.core.messages import counted, printable
from voxboost.plan import threads
from voxboost.scans import doubts
from voxboost.scans.cohort import Cohort, Entry

_EXPLANATION = (
    "Confidence runs from 0 to 1, and says how sure the model is of the voxels that it labelled. A scan is doubtful if "
    f"that, or a structure's volume, is over {doubts.UNUSUAL} robust deviations from the cohort's median, if nothing "
    "was labelled, or if left and right seem swapped."
)
_JPEG_QUALITY = 70
_AT_ONCE = 32  # articles in memory
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { max-width: 84rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
table { border-collapse: collapse; }
th, td { text-align: left; vertical-align: top; padding: .2rem .7rem; border-bottom: 1px solid #8884; }
th { white-space: nowrap; }
#structures :is(td, th):nth-child(n+2) { text-align: right; font-variant-numeric: tabular-nums; }
i { display: inline-block; width: .8em; height: .8em; margin-right: .5em; }
summary { cursor: pointer; font-weight: 600; margin: .5rem 0; }
article { content-visibility: auto; contain-intrinsic-size: auto 24rem; margin: 1.2rem 0; }
h3, article p { margin: .2rem 0; }
.reason { font-weight: 600; }
.doubtful h3, #failures li { border-left: 4px solid #d55e00; padding-left: .6rem; }
#failures { list-style: none; padding: 0; }
#failures li { margin: .3rem 0; }
img { max-width: 100%; height: auto; }
"""


def write(path: Path, cohort: Cohort, method: Mapping[str, Any], failures: Sequence[str]) -> None:
    with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(_parts(cohort, method, failures))


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _parts(cohort: Cohort, method: Mapping[str, Any], failures: Sequence[str]) -> Iterator[str]:
    ranked = doubts.ranked(cohort)
    doubtful, scans = sum(bool(each.reasons) for each in ranked), counted(len(ranked), "scan")
    yield f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><title>voxboost segment: {scans}</title><style>{_STYLE}</style></head>
<body><h1>{scans}, {doubtful:,} doubtful, {counted(len(failures), "failure")}</h1>
"""
    if failures:
        yield "<h2>Failures in the latest run</h2>"
        yield f'<ul id="failures">{"".join(f"<li>{_text(each)}</li>" for each in failures)}</ul>\n'
    for name, rows in (("Method", _method_rows(method)), ("Structures", _structure_rows(cohort))):
        yield f'<details><summary>{name}</summary><table id="{name.lower()}">{"".join(rows)}</table></details>\n'
    yield f"<h2>Scans, the least sure first</h2>\n<p>{_EXPLANATION}</p>\n"
    with ThreadPoolExecutor(threads.count()) as pool:  # the time goes on recoding the previews
        for start in range(0, len(ranked), _AT_ONCE):
            yield from pool.map(_article, ranked[start : start + _AT_ONCE])
    yield "</body></html>\n"


def _method_rows(method: Mapping[str, Any]) -> Iterator[str]:
    rows = [(name, _plain(value)) for name, value in method.items() if name not in ("networks", "settings")]
    rows += [
        ("network", "; ".join(f"{key}: {_plain(part)}" for key, part in each.items())) for each in method["networks"]
    ]
    return (f"<tr><th>{_text(name)}</th><td>{_text(value)}</td></tr>" for name, value in rows)


def _plain(value: Any) -> str:
    if value is None or value == []:
        return "none"
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _structure_rows(cohort: Cohort) -> Iterator[str]:
    headings = "name", "label", "scans with it", f"least {cohort.unit}", "median", "most"
    yield f"<tr>{''.join(f'<th>{each}</th>' for each in headings)}</tr>"
    for structure, sizes in zip(cohort.structures, cohort.sizes[cohort.is_comparable].T, strict=True):
        spread = map(doubts.as_figure, numpy.percentile(sizes, [0, 50, 100]))
        figures = structure.label, numpy.count_nonzero(sizes), *spread
        name = f'<i style="background:rgb{structure.colour}"></i>{_text(structure.title)}'
        yield f"<tr><td>{name}</td>{''.join(f'<td>{each}</td>' for each in figures)}</tr>"


def _article(standing: doubts.Standing) -> str:
    entry, record = standing.entry, standing.entry.record()
    paragraphs = [f'<p class="reason">Doubtful: {_text(reason)}.</p>' for reason in standing.reasons]
    confidence = [f"Confidence {standing.confidence:.3f}"] if standing.confidence else []
    paragraphs += [
        f"<p>{_text(each)}</p>" for each in (*confidence, *standing.remarks, *(record.notes if record else ()))
    ]
    kind = ' class="doubtful"' if standing.reasons else ""
    return f"<article{kind}><h3>{_text(entry.case.name)}</h3>{''.join(paragraphs)}{_image(entry)}</article>\n"


def _image(entry: Entry) -> str:
    if entry.remeasured:
        return "<p>Its preview is out of date. Run the command on its scan to renew it.</p>"
    try:
        with Image.open(entry.case.outputs["preview"]) as image:
            image.convert("RGB").save(packed := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    except OSError:
        return "<p>Its preview is missing or damaged.</p>"
    source = f"data:image/jpeg;base64,{base64.b64encode(packed.getvalue()).decode()}"
    return f'<img loading="lazy" alt="Its labels" width="{image.width}" height="{image.height}" src="{source}">'
