"""From the options of `voxboost segment` to a model and its recipe."""

import argparse
import contextlib
import functools
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from voxboost.cli.printing import note
from voxboost.core import torch_scripts
from voxboost.integrations import archives, bundles, model_files
from voxboost.integrations.archives import Archive
from voxboost.integrations.nnunet import folder, locations
from voxboost.scans import recipes
from voxboost.scans.recipes import Recipe
from voxboost.windows import labelling

_NNUNET, _BUNDLE, _PLAIN = "an nnU-Net results folder", "a MONAI bundle", "a plain network"
_KINDS_THAT_TAKE = {
    **dict.fromkeys(("folds", "checkpoint", "any_trainer", "configuration", "npz"), (_NNUNET,)),
    **dict.fromkeys(("patch", "spacing", "normalise", "window"), (_PLAIN,)),
    **dict.fromkeys(("weights", "regions"), (_PLAIN, _BUNDLE)),
    "no_postprocessing": (_NNUNET, _BUNDLE),
}
_USUAL_OVERLAP = 0.5


class _Model(NamedTuple):
    kind: str
    path: Path
    archive: Archive | None = None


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


def recipe_of(options: argparse.Namespace, unpacked: contextlib.ExitStack) -> Recipe:
    """Archives stay `unpacked` until that closes. It also fills in the options whose defaults depend on the model."""
    options.models = list(dict.fromkeys(options.models))
    models = [_found(name, unpacked) for name in options.models]
    kind, archived = models[0].kind, [model.archive for model in models if model.archive]
    if len(models) > 1 and any(model.kind != _NNUNET for model in models):
        raise ValueError("--model is given more than once, but only nnU-Net's models can form an ensemble")
    for name, kinds in _KINDS_THAT_TAKE.items():
        if getattr(options, name) and kind not in kinds:
            why = f"only for {' or '.join(kinds)}" if kind == _PLAIN else f"not for {kind}"
            raise ValueError(f"--{name.replace('_', '-')} is {why}")
    if options.overlap is None and kind != _BUNDLE:
        options.overlap = _USUAL_OVERLAP
    try:
        recipe = {_NNUNET: _nnunet_recipe, _BUNDLE: _bundle_recipe, _PLAIN: _plain_recipe}[kind](options, models)
    except ValueError as error:
        raise ValueError(functools.reduce(lambda text, each: each.renamed(text), archived, str(error))) from None
    for stage in recipe.stages():
        stage.files = list(dict.fromkeys(_lasting(path, archived) for path in stage.files))
    return recipe


def _lasting(path: Path, archived: Sequence[Archive]) -> Path:
    return next((each.path for each in archived if path.is_relative_to(each.folder)), path)


def _found(name: str, unpacked: contextlib.ExitStack) -> _Model:
    path = Path(name)
    if archives.is_archive(path):
        root = unpacked.enter_context(tempfile.TemporaryDirectory(prefix="voxboost-", ignore_cleanup_errors=True))
        archive = Archive(path, Path(root, path.stem))
        inside = (bundles.configuration_of(each) for each in (archive.folder, *sorted(archive.folder.glob("*/"))))
        configuration = next(filter(None, inside), None)
        return _Model(_BUNDLE, configuration, archive) if configuration else _Model(_NNUNET, archive.folder, archive)
    if configuration := bundles.configuration_of(path):
        return _Model(_BUNDLE, configuration)
    if path.is_dir() or locations.is_checkpoint(path):
        return _Model(_NNUNET, path)
    dataset = None if path.exists() else locations.dataset_named(name)
    return _Model(_NNUNET, dataset) if dataset else _Model(_PLAIN, path)


def _nnunet_recipe(options: argparse.Namespace, models: Sequence[_Model]) -> Recipe:
    members = []
    for _, path, archive in models:
        for results, fold, checkpoint in locations.locate(path, list(dict.fromkeys(options.configuration or ()))):
            if fold and options.folds not in (None, [fold]):
                raise ValueError(f"{path} is fold {fold}: for --folds, pass {results}")
            if checkpoint and options.checkpoint not in (None, checkpoint):
                raise ValueError(f"{path} is a checkpoint: for --checkpoint, pass its folder")
            choices = folder.Choices(
                folds=[fold] if fold else options.folds or (),
                checkpoint=checkpoint or options.checkpoint or folder.Choices().checkpoint,
                orientation=options.orientation,
                postprocess=not options.no_postprocessing,
                any_trainer=options.any_trainer,
            )
            members.append((results, choices._replace(unpack=archive.unpack_checkpoints) if archive else choices))
    recipe = folder.load_ensemble(members)
    for stage in recipe.stages():
        if options.mirror and not stage.mirror:
            stage.notes.append("--mirror is not used: this model's trainer forbids it, as left and right may differ.")
        stage.mirror = () if options.mirror is False else stage.mirror
    return recipe


def _bundle_recipe(options: argparse.Namespace, models: Sequence[_Model]) -> Recipe:
    torch_scripts.let_monai_import()
    from voxboost.integrations.bundles import loading

    note(f"{options.models[0]} is a MONAI bundle, which can run code: use only those that you trust.")
    regions = labelling.region_labels(options.regions) if options.regions else None
    choices = loading.Choices(
        options.weights, options.overlap, regions, not options.no_postprocessing, options.orientation
    )
    recipe = loading.load(models[0].path, choices)
    recipe.mirror = (0, 1, 2) if options.mirror else ()
    return recipe


def _plain_recipe(options: argparse.Namespace, models: Sequence[_Model]) -> Recipe:
    (name,) = options.models
    if options.window and not -math.inf < options.window[0] < options.window[1] < math.inf:
        raise ValueError("--window takes the lowest value and then the highest, such as -175 250")
    model = model_files.load(name, options.weights)
    _, channels, *size = model_files.input_shape(model, name)
    options.patch = options.patch or (tuple(size) if all(size) else None)
    if len(options.patch or ()) not in (1, 3):
        raise ValueError("this model needs --patch, with one size or three")
    prepare = functools.partial(
        recipes.prepare_plainly,
        spacing=options.spacing,
        normalisation=options.normalise or "none",
        window=options.window,
    )
    patch, mirror = options.patch * (3 // len(options.patch)), (0, 1, 2) if options.mirror else ()
    if any(fixed not in (None, side) for fixed, side in zip(size, patch, strict=True)):
        raise ValueError(f"{name} was exported for patches of {size}, not {list(patch)}")
    regions = labelling.region_labels(options.regions) if options.regions else None
    return Recipe(
        *([model], patch, prepare, channels, mirror, regions),
        orientation=None if options.orientation == "stored" else options.orientation or "RAS",
        is_orientation_unknown=not options.orientation,
        files=[*model_files.files_of(name, model), *filter(None, [options.weights])],
        title=Path(name).name,
        needs_voxel_size=bool(options.spacing),
    )
