"""The JSON file beside a TIFF stack from which nnU-Net takes its spacing."""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path

from voxboost.scans.formats import names


def place_of(stack: Path) -> Path:
    """name.json, for name.tif and for each channel name_0000.tif, name_0001.tif and so on."""
    return stack.with_name(re.sub(r"(?<=.)_\d{4}$", "", names.stem(stack)) + ".json")


def spacing_in(sidecar: Path) -> tuple[float, ...] | None:
    """Along i, j and k, which is the reverse of its own order. None if there is no such file, or it is another kind."""
    if not os.path.lexists(sidecar):
        return None
    try:
        fields = json.loads(sidecar.read_bytes())
    except OSError as error:
        raise ValueError(f"cannot open its sidecar {sidecar}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its sidecar {sidecar} is not JSON: {error}") from None
    if not isinstance(fields, dict) or "spacing" not in fields:
        return None
    spacing = fields["spacing"]
    is_triple = isinstance(spacing, list) and len(spacing) == 3
    if not is_triple or not all(type(each) in (int, float) and 0 < each < math.inf for each in spacing):
        raise ValueError(f"the spacing in {sidecar} must be three positive numbers, not {str(spacing)[:60]}")
    return tuple(map(float, spacing[::-1]))


def among(paths: Iterable[Path]) -> list[Path]:
    """Those of any TIFF files among these. A bad one counts, since mending it changes the scan."""
    found = []
    for sidecar in dict.fromkeys(place_of(path) for path in paths if names.ending(path) in names.TIFF):
        with contextlib.suppress(ValueError):
            if spacing_in(sidecar) is None:
                continue
        found.append(sidecar)
    return found
