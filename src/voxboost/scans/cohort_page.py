"""A cohort as one HTML file, with no scripts and nothing to fetch."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy
from PIL import Image

from voxboost.core.messages import counted, printable
from voxboost.scans.cohort import Cohort, Entry, Surprise

_OUTLIER = 3.5  # deviations
_JPEG_QUALITY = 70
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
.outlier h3, #failures li { border-left: 4px solid #d55e00; padding-left: .6rem; }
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
    ranked = sorted(zip(cohort.entries, cohort.surprises(), strict=True), key=lambda pair: -_deviations(pair[1]))
    outliers, scans = sum(_deviations(surprise) > _OUTLIER for _, surprise in ranked), counted(len(ranked), "scan")
    yield f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><title>voxboost segment: {scans}</title><style>{_STYLE}</style></head>
<body><h1>{scans}, {counted(outliers, "outlier")}, {counted(len(failures), "failure")}</h1>
"""
    if failures:
        yield "<h2>Failures in the latest run</h2>"
        yield f'<ul id="failures">{"".join(f"<li>{_text(each)}</li>" for each in failures)}</ul>\n'
    for name, rows in (("Method", _method_rows(method)), ("Structures", _structure_rows(cohort))):
        yield f'<details><summary>{name}</summary><table id="{name.lower()}">{"".join(rows)}</table></details>\n'
    yield "<h2>Scans, the least usual first</h2>\n"
    yield f"<p>An outlier has a structure whose volume is over {_OUTLIER} robust deviations from the median.</p>\n"
    yield from (_article(*pair) for pair in ranked)
    yield "</body></html>\n"


def _deviations(surprise: Surprise | None) -> float:
    return surprise.deviations if surprise else 0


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
    yield "<tr><th>name</th><th>label</th><th>scans with it</th><th>least mL</th><th>median</th><th>most</th></tr>"
    for structure, volumes in zip(cohort.structures, cohort.volumes.T, strict=True):
        figures = structure.label, numpy.count_nonzero(volumes), *map(_number, numpy.percentile(volumes, [0, 50, 100]))
        name = f'<i style="background:rgb{structure.colour}"></i>{_text(structure.title)}'
        yield f"<tr><td>{name}</td>{''.join(f'<td>{each}</td>' for each in figures)}</tr>"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _article(entry: Entry, surprise: Surprise | None) -> str:
    record = entry.record()
    remarks = list(record.notes) if record else []
    if surprise and surprise.deviations:
        _, structure, own, median = surprise
        remarks.insert(0, f"{structure.title}: {_number(own)} mL, where the median is {_number(median)} mL")
    kind = ' class="outlier"' if _deviations(surprise) > _OUTLIER else ""
    paragraphs = "".join(f"<p>{_text(each)}</p>" for each in remarks)
    return f"<article{kind}><h3>{_text(entry.name)}</h3>{paragraphs}{_image(entry)}</article>\n"


def _image(entry: Entry) -> str:
    try:
        with Image.open(entry.file(".png")) as image:
            image.convert("RGB").save(packed := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    except OSError:
        return "<p>Its preview is missing or damaged.</p>"
    source = f"data:image/jpeg;base64,{base64.b64encode(packed.getvalue()).decode()}"
    return f'<img loading="lazy" alt="Its labels" width="{image.width}" height="{image.height}" src="{source}">'
