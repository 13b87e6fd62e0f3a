"""From the options of `voxboost segment` to a model and its recipe."""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path

import torch

from voxboost.integrations import model_files
from voxboost.integrations.nnunet import folder
from voxboost.scans import recipes
from voxboost.scans.recipes import Recipe
from voxboost.windows import labelling

_FOR_NNUNET = ("folds", "checkpoint", "no_postprocessing", "any_trainer")
_FOR_OTHERS = ("patch", "weights", "spacing", "normalise", "regions")


def likely_channels(recipe: Recipe) -> int | None:
    """It decides only how files are grouped. If it is wrong, the model will say so."""
    return next((each.shape[1] for each in _weights(recipe.models[0]) if each.dim() == 5), None)


def _weights(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Frozen TorchScript has no parameters: its convolutions take constants of its graph."""
    yield from model.parameters()
    if isinstance(model, torch.jit.ScriptModule):
        for node in model.inlined_graph.nodes():
            constants = (each.toIValue() for each in node.inputs() if "conv" in node.kind())
            yield from (each for each in constants if isinstance(each, torch.Tensor))


def recipe_of(options: argparse.Namespace) -> Recipe:
    is_nnunet = Path(options.model).is_dir()
    for name in _FOR_OTHERS if is_nnunet else _FOR_NNUNET:
        if getattr(options, name):
            raise ValueError(
                f"--{name.replace('_', '-')} is {'not' if is_nnunet else 'only'} for an nnU-Net results folder"
            )
    return _nnunet_recipe(options) if is_nnunet else _plain_recipe(options)


def _nnunet_recipe(options: argparse.Namespace) -> Recipe:
    choices = folder.Choices(
        folds=options.folds or (),
        checkpoint=options.checkpoint or folder.Choices().checkpoint,
        orientation=options.orientation,
        postprocess=not options.no_postprocessing,
        any_trainer=options.any_trainer,
    )
    recipe = folder.load(Path(options.model), choices)
    if options.mirror and not recipe.mirror:
        recipe.notes.append("--mirror is not used: this model's trainer forbids it, as left and right may differ.")
    recipe.mirror = () if options.mirror is False else recipe.mirror
    return recipe


def _plain_recipe(options: argparse.Namespace) -> Recipe:
    model = model_files.load(options.model, options.weights)
    _, channels, *size = model_files.input_shape(model, options.model)
    options.patch = options.patch or (tuple(size) if all(size) else None)
    if len(options.patch or ()) not in (1, 3):
        raise ValueError("this model needs --patch, with one size or three")
    prepare = functools.partial(
        recipes.prepare_plainly, spacing=options.spacing, normalisation=options.normalise or "none"
    )
    patch, mirror = options.patch * (3 // len(options.patch)), (0, 1, 2) if options.mirror else ()
    if any(fixed not in (None, side) for fixed, side in zip(size, patch, strict=True)):
        raise ValueError(f"{options.model} was exported for patches of {size}, not {list(patch)}")
    regions = labelling.region_labels(options.regions) if options.regions else None
    return Recipe(
        *([model], patch, prepare, channels, mirror, regions),
        orientation=None if options.orientation == "stored" else options.orientation or "RAS",
        is_orientation_unknown=not options.orientation,
        files=[*model_files.files_of(options.model, model), *filter(None, [options.weights])],
    )
