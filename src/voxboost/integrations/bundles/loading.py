"""Reads a bundle into a recipe. That evaluates its expressions and imports its scripts, as MONAI does."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
from monai import inferers
from torch import nn

from voxboost.integrations.bundles import evaluators, metadata, numbering, postprocessing, purposes, weights, windows
from voxboost.integrations.bundles.configuration import Configuration
from voxboost.integrations.bundles.errors import blaming
from voxboost.integrations.bundles.own_modules import OwnModules
from voxboost.integrations.bundles.pipeline import Pipeline
from voxboost.integrations.bundles.preprocessing import Preprocessing
from voxboost.scans.recipes import Recipe


class Choices(NamedTuple):
    weights: Path | None = None
    overlap: float | None = None
    regions: Sequence[int] | None = None
    postprocess: bool = True  # with False, the steps after labels are picked are left out
    orientation: str | None = None


def load(configuration: Path, choices: Choices) -> Recipe:
    with (
        blaming(configuration),
        OwnModules(configuration.absolute().parents[1]).visible(),
        warnings.catch_warnings(),
        torch.inference_mode(False),
        torch.random.fork_rng(devices=[]),  # a network draws its first weights
    ):
        warnings.simplefilter("ignore")
        return _load(configuration, choices)


def _load(path: Path, choices: Choices) -> Recipe:
    described = metadata.read(metadata_path := path.with_name("metadata.json"))
    configuration = Configuration(path, described)
    purposes.check(configuration, described)
    notes = list(_unused_handlers(configuration))
    loading, build_evaluator = weights.Weights(configuration, choices.weights), evaluators.replace(configuration)

    def rebuild() -> list[nn.Module]:
        again = Configuration(path, described)
        weights.Weights(again, None)
        return weights.networks_of(again)

    preprocessing = Preprocessing(configuration.part("pre-processing"), path, configuration.reads_with_itk)
    if choices.orientation and preprocessing.has("Orientationd"):
        raise ValueError("--orientation has no effect, since its Orientationd turns each scan")
    networks = loading.load(rebuild)
    inferer = configuration.part("inferer", is_needed="evaluator" not in configuration.parser)
    inferer = inferer or inferers.SimpleInferer()
    if choices.overlap is not None:
        windows.set_overlap(inferer, choices.overlap)
    transform = configuration.part("post-processing", is_needed=False)
    ending, whole = (postprocessing.follow(transform, is_whole) for is_whole in (choices.postprocess, True))
    numbers = numbering.choose(ending, whole, described, networks[0], choices.regions)
    pipeline = Pipeline(path, preprocessing, networks, inferer, build_evaluator(), ending, numbers)
    root = configuration.root
    return Recipe(
        networks,
        pipeline.windows.patch,
        pipeline.prepare,
        channels=len(preprocessing.keys) if len(preprocessing.keys) > 1 else None,
        regions=numbers.regions,
        names=numbers.names,
        orientation=None if choices.orientation == "stored" else choices.orientation,
        files=[path, *loading.files, *filter(Path.is_file, [metadata_path]), *sorted(root.glob("scripts/**/*.py"))],
        notes=[f"left out the bundle's {name}." for name in (*ending.left_out, *notes)]
        + [*loading.notes, *numbers.notes],
        title=root.name,
        checkpoint=", ".join(each.name for each in loading.files) or None,
        is_bundle=True,
        needs_voxel_size=preprocessing.has("Spacingd"),
        may_give_probabilities=ending.activation is None and ending.pick == "argmax",
        expectation=preprocessing.expectation,
        overlap=float(numpy.max(pipeline.windows.overlap)),
        why_no_window="" if pipeline.head else "the bundle gets its labels by steps of its own",
    )


def _unused_handlers(configuration: Configuration) -> Iterator[str]:
    """The bundle's own. MONAI's only log, score or save."""
    handlers = configuration.needs("evaluator::val_handlers")
    for place, settings in configuration.components():
        name = str(settings["_target_"])
        is_listed = place.rpartition("::")[0].endswith("handlers") or place.endswith("handler")
        if place in handlers and is_listed and "." in name and not name.startswith(("monai.", "ignite.")):
            yield f"handler {name}"
