"""Tells whether a receipt of version 1 or 2 is for today's scan, model and options.

Each holds one digest of them all, so this works out what those releases would have written.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from voxboost.scans import formats, receipts, records
from voxboost.scans.cases import Case
from voxboost.scans.formats import text_headers
from voxboost.scans.origins import EarlierOrigin, describe, digest
from voxboost.scans.records import Record
from voxboost.segmenter.method import Method


def is_same(method: Method, case: Case, origin: EarlierOrigin, with_probabilities: bool) -> bool:
    if method.options.orientation == "auto":
        return False
    if any(_is_later(path, case) for path in formats.members_among(case.files)):  # no digest covered these
        return False
    files = [*case.files, *text_headers.data_files_among(case.files)]
    if origin.version == 1:
        options = method.options
        could_be_given = options.precision != "half" and not options.window and not options.configuration
        if method.recipe.factory and any(_is_later(path, case) for path in method.files if not method.is_library(path)):
            return False  # its digest did not cover a factory's code
        # An unfamiliar trainer that passed then may need --any-trainer now.
        listings = (_version_1(method, with_probabilities, each) for each in {False, options.any_trainer})
        return could_be_given and any(origin.state == digest((describe(files), each)) for each in listings)
    record, scan = records.read(case.outputs["record"]), describe(files)
    if any(origin.state == digest((scan, settings)) for settings in version_2(method, record)):
        return True
    return record is not None and _has_only_a_library_changed(method, case, files, record)


def _is_later(path: Path, case: Case) -> bool:
    """Than its receipt."""
    return path.stat().st_mtime_ns > receipts.path_of(case).stat().st_mtime_ns


def _version_1(method: Method, with_probabilities: bool, any_trainer: bool) -> object:
    """It listed the options as they were given. Of several models, it took the last."""
    options, model = method.options, Path(method.options.models[-1])
    paths = [model, *sorted(model.glob("*.json")), *sorted(model.glob("*/*.p[kt][lh]")), options.weights or model]
    patch = options.patch or (None if method.recipe.for_nnunet else tuple(method.recipe.patch))
    return describe(paths), [
        *(options.folds, options.checkpoint, not options.postprocessing, any_trainer),
        *(patch, options.weights, options.spacing, options.normalise, options.regions),
        *(options.models[-1], options.mirror, method.overlap, options.orientation, with_probabilities),
    ]


def version_2(method: Method, record: Record | None = None) -> Iterator[object]:
    """It listed the settings as they were resolved. Where the user had no say, that may have gone another way."""
    options, recipe = method.options, method.recipe
    patches, regions = [list(stage.patch) for stage in recipe.stages()], [recipe.regions]
    orientations = [(recipe.orientation, recipe.is_orientation_unknown)]
    if recipe.is_bundle:
        patches = [_recorded(record, "patch") or patches[0]]
        regions, orientations = [options.regions] if options.regions else [None, [1]], [(recipe.orientation, False)]
    elif recipe.for_nnunet and not options.orientation and record and record.method.get("orientation") == "stored":
        orientations.append((None, True))  # its training scans have since come into reach
    stages = [
        (
            [str(path.resolve()) for path in stage.files],
            describe(stage.files),
            (stage.title, list(stage.folds), stage.checkpoint, patch, list(stage.mirror)),
        )
        for stage, patch in zip(recipe.stages(), patches, strict=True)
    ]
    for own in regions:
        for orientation in orientations:
            yield (
                stages,
                [list(each or ()) for each in (own, options.spacing, options.window)],
                (*orientation, options.normalise or "none", method.overlap),
                (recipe.is_bundle or recipe.postprocess is None, options.device.partition(":")[0], method.precision),
            )


def _recorded(record: Record | None, name: str) -> list[int] | None:
    networks = record.method.get("networks") if record else None
    return networks[0].get(name) if networks else None


def _has_only_a_library_changed(method: Method, case: Case, scan: list[Path], record: Record) -> bool:
    """The digest covers the times of the libraries' files that a factory uses, so their upgrade spoils it."""
    written = receipts.path_of(case).stat().st_mtime_ns
    is_later = {
        path: max(os.stat(path).st_mtime_ns, os.stat(path).st_ctime_ns) > written for path in (*scan, *method.files)
    }
    later = [path for path in is_later if is_later[path]]
    if not later or not all(map(method.is_library, later)):
        return False
    now, ignored = records.as_stored(method.shown()), ("voxboost", "settings")
    return all(now.get(name) == record.method.get(name) for name in {*now, *record.method} if name not in ignored)
