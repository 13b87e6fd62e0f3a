"""The settings that a receipt covers."""

import argparse
import contextlib
from pathlib import Path

from voxboost.scans import formats, receipts
from voxboost.scans.cases import Case
from voxboost.scans.formats import nifti
from voxboost.scans.recipes import Recipe
from voxboost.scans.scan import BadScan, Series, Source

_VERSION_1_OPTIONS = (
    *("folds", "checkpoint", "no_postprocessing", "any_trainer", "patch", "weights", "spacing", "normalise", "regions"),
    *("model", "mirror", "overlap", "orientation", "probabilities"),
)


def settings_of(options: argparse.Namespace, recipe: Recipe) -> object:
    """As they were resolved, so that it does not matter how they were given."""
    model = Path(options.model)
    return (
        str(model.resolve()) if model.exists() else options.model,
        [str(path.resolve()) for path in recipe.files],
        receipts.describe(recipe.files),
        [list(each) for each in (recipe.patch, recipe.mirror, recipe.regions or (), options.spacing or ())],
        (recipe.orientation, recipe.is_orientation_unknown, options.normalise or "none", options.overlap),
        options.device.partition(":")[0],
        *([] if options.precision == "float32" else [options.precision]),
    )


def version_1_settings(options: argparse.Namespace, recipe: Recipe, case: Case) -> object | None:
    """None if the release that wrote such receipts may have read this case differently, so that it is redone."""
    with contextlib.suppress(BadScan):
        if options.precision == "float32" and all(_was_read_alike(options, recipe, source) for source in case.sources):
            model = Path(options.model)
            paths = [
                model,
                *sorted(model.glob("*.json")),
                *sorted(model.glob("*/*.p[kt][lh]")),
                options.weights or model,
            ]
            return receipts.describe(paths), [getattr(options, name) for name in _VERSION_1_OPTIONS]
    return None


def _was_read_alike(options: argparse.Namespace, recipe: Recipe, source: Source) -> bool:
    stated = formats.read_grid(source)
    grid, notes = recipe.reading(stated)
    if isinstance(source, Series):
        from voxboost.scans.formats import dicom

        is_same = not grid.tilt and dicom.is_classic_monochrome2(source)
    elif stated.header is None:
        is_same = stated.unit == 1  # or else its labels lost the unit
    else:
        is_same = not notes and nifti.agrees_with_pixdim(stated) and grid.orientation == stated.orientation
    # Where the orientation was not given, that release may have assumed RAS.
    was_turned_alike = options.orientation or not grid.is_oriented or recipe.orientation_for(grid) == "RAS"
    return is_same and grid.is_oriented == stated.is_oriented and bool(was_turned_alike)
