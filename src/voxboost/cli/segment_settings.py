"""The settings that a receipt covers, and that a record shows."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import voxboost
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
    stages = [
        (
            [str(path.resolve()) for path in stage.files],
            receipts.describe(stage.files),
            (stage.title, list(stage.folds), stage.checkpoint, list(stage.patch), list(stage.mirror)),
        )
        for stage in recipe.stages()
    ]
    return (
        stages,
        [list(each or ()) for each in (recipe.regions, options.spacing, options.window)],
        (recipe.orientation, recipe.is_orientation_unknown, options.normalise or "none", options.overlap),
        (recipe.postprocess is None, options.device.partition(":")[0], options.precision),
    )


def method_of(options: argparse.Namespace, recipe: Recipe) -> dict[str, Any]:
    networks = [
        {
            "name": stage.title,
            "folds": list(stage.folds),
            "checkpoint": stage.checkpoint or (options.weights and str(options.weights)),
            "patch": list(stage.patch),
            "mirroring": list(stage.mirror),
        }
        for stage in recipe.stages()
    ]
    given = {name: getattr(options, name) for name in ("overlap", "spacing", "window", "normalise", "regions")}
    return {
        "voxboost": voxboost.__version__,
        "model": options.models,
        "networks": networks,
        **{name: value for name, value in given.items() if value is not None},
        "orientation": recipe.orientation or "stored",
        "postprocessing": recipe.postprocess is not None,
        "precision": options.precision,
        "device": options.device,
        "settings": receipts.digest(settings_of(options, recipe)),
    }


def version_1_settings(options: argparse.Namespace, recipe: Recipe, case: Case) -> object | None:
    """None if the release that wrote such receipts may have read this case differently, so that it is redone."""
    if options.precision != "float32" or options.window or len(recipe.stages()) > 1:
        return None
    given = {**vars(options), "model": options.models[0]}
    with contextlib.suppress(BadScan):
        if all(_was_read_alike(options, recipe, source) for source in case.sources):
            model = Path(given["model"])
            paths = [
                model,
                *sorted(model.glob("*.json")),
                *sorted(model.glob("*/*.p[kt][lh]")),
                options.weights or model,
            ]
            return receipts.describe(paths), [given[name] for name in _VERSION_1_OPTIONS]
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
