"""From options to a model and its recipe."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from voxboost.core import torch_scripts
from voxboost.core.messages import counted
from voxboost.integrations import archives, bundles, model_files
from voxboost.integrations.archives import Archive
from voxboost.integrations.nnunet import folder, locations
from voxboost.scans.plain_steps import PlainSteps, plain_expectation
from voxboost.scans.recipes import Recipe
from voxboost.segment import check_rank
from voxboost.segmenter.options import Options

_NNUNET, _BUNDLE, _PLAIN = "an nnU-Net results folder", "a MONAI bundle", "a plain network"
_KINDS_THAT_TAKE = {
    **dict.fromkeys(("folds", "checkpoint", "any_trainer", "configuration"), (_NNUNET,)),
    **dict.fromkeys(("patch", "spacing", "normalise", "window", "model_axes"), (_PLAIN,)),
    **dict.fromkeys(("weights", "regions"), (_PLAIN, _BUNDLE)),
    "postprocessing": (_NNUNET, _BUNDLE),
}


class _Model(NamedTuple):
    kind: str
    path: Path
    archive: Archive | None = None


class Network(NamedTuple):
    """Says that only the network is wanted, and for which input, if that is known."""

    shape: Sequence[int] | None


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


def recipe_of(
    options: Options, unpacked: contextlib.ExitStack, warn: Callable[[str], None], alone: Network | None = None
) -> Recipe:
    """Archives stay `unpacked` until that closes."""
    models = [_found(name, unpacked) for name in options.models]
    kind, archived = models[0].kind, [model.archive for model in models if model.archive]
    if len(models) > 1 and any(model.kind != _NNUNET for model in models):
        raise ValueError("--model is given more than once, but only nnU-Net's models can form an ensemble")
    for name, kinds in _KINDS_THAT_TAKE.items():
        if getattr(options, name) != Options._field_defaults[name] and kind not in kinds:
            why = f"only for {' or '.join(kinds)}" if kind == _PLAIN else f"not for {kind}"
            flag = "no-postprocessing" if name == "postprocessing" else name.replace("_", "-")
            raise ValueError(f"--{flag} is {why}")
    if kind == _BUNDLE:
        warn(f"{options.models[0]} is a MONAI bundle, which can run code: use only those that you trust.")
    try:
        if kind == _PLAIN:
            recipe = _plain_recipe(options, alone)
        elif kind == _BUNDLE:
            recipe = _bundle_recipe(options._replace(postprocessing=False) if alone else options, models)
        else:
            recipe = _nnunet_recipe(options, models)
    except ValueError as error:
        raise ValueError(functools.reduce(lambda text, each: each.renamed(text), archived, str(error))) from None
    for stage in recipe.stages():
        stage.files = list(dict.fromkeys(_lasting(path, archived) for path in stage.files))
    if options.labels:
        _rename(recipe, options.labels)
    return recipe


def _rename(recipe: Recipe, given: dict[int, str]) -> None:
    replaced = [label for label, name in given.items() if label and recipe.names.get(label, name) != name]
    if replaced:
        recipe.notes.append(f"--labels replaces the model's own name for {counted(len(replaced), 'label')}.")
    recipe.names = {**recipe.names, **given}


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


def _nnunet_recipe(options: Options, models: Sequence[_Model]) -> Recipe:
    members = []
    for _, path, archive in models:
        for results, fold, checkpoint in locations.locate(path, options.configuration or []):
            if fold and options.folds not in (None, [fold]):
                raise ValueError(f"{path} is fold {fold}: for --folds, pass {results}")
            if checkpoint and options.checkpoint not in (None, checkpoint):
                raise ValueError(f"{path} is a checkpoint: for --checkpoint, pass its folder")
            choices = folder.Choices(
                folds=[fold] if fold else options.folds or (),
                checkpoint=checkpoint or options.checkpoint or folder.Choices().checkpoint,
                orientation=options.named_orientation,
                postprocess=options.postprocessing,
                any_trainer=options.any_trainer,
            )
            members.append((results, choices._replace(unpack=archive.unpack_checkpoints) if archive else choices))
    recipe = folder.load_ensemble(members)
    if options.orientation == "auto":
        recipe.orientation, recipe.is_orientation_unknown = None, True
    recipe.seeks_orientation = recipe.is_orientation_unknown
    for stage in recipe.stages():
        if options.mirror and not stage.mirror:
            stage.notes.append("--mirror is not used: this model's trainer forbids it, as left and right may differ.")
        stage.mirror = () if options.mirror is False else stage.mirror
    return recipe


def _bundle_recipe(options: Options, models: Sequence[_Model]) -> Recipe:
    torch_scripts.let_monai_import()
    from voxboost.integrations.bundles import loading

    if options.orientation == "auto":
        raise ValueError(f"--orientation auto is not for {_BUNDLE}, which turns scans as its own steps say")
    regions = options.regions and list(options.regions)
    choices = loading.Choices(options.weights, options.overlap, regions, options.postprocessing, options.orientation)
    recipe = loading.load(models[0].path, choices)
    recipe.mirror = (0, 1, 2) if options.mirror else ()
    recipe.why_whole = "a bundle's own steps take the whole scan"
    return recipe


def _patch_of(model: torch.nn.Module, name: str, given: Sequence[int] | None) -> tuple[int | None, Sequence[int]]:
    """With the channels, if its file fixes them."""
    _, channels, *size = model_files.input_shape(model, name, rank=2 if len(given or ()) == 2 else 3)
    sides = given or tuple(filter(None, size))
    if not given and len(sides) < len(size):
        raise ValueError("this model needs --patch, with one size or three, or two for a 2D network")
    patch = tuple(sides) * (len(size) if len(sides) == 1 else 1)
    if len(patch) != len(size) or any(fixed not in (None, side) for fixed, side in zip(size, patch, strict=True)):
        raise ValueError(f"{name} was exported for patches of {size}, not {list(patch)}")
    check_rank(model, patch)
    return channels, patch


def _plain_recipe(options: Options, alone: Network | None) -> Recipe:
    (name,) = options.models
    model = model_files.load(name, options.weights)
    if alone:
        shape: Any = alone.shape or next(iter(model_files.input_shapes(model)), None)
        if not shape or None in shape[1:]:
            raise ValueError("this model needs --shape, such as 1,1,128,128,128")
        batch, channels, patch = shape[0] or 1, shape[1], shape[2:]
    else:
        batch, (channels, patch) = 1, _patch_of(model, name, options.patch)
    steps = PlainSteps(len(patch), options.model_axes, options.spacing, options.window, options.normalise or "none")
    mirror = (0, 1, 2)[: 3 if alone else len(patch)] if options.mirror else ()
    regions = options.regions and list(options.regions)
    return Recipe(
        *([model], patch, steps.prepare, channels, mirror, regions),
        orientation=None if options.orientation in ("stored", "auto") else options.orientation or "RAS",
        is_orientation_unknown=not options.named_orientation,
        seeks_orientation=options.orientation == "auto",
        may_give_probabilities=True,
        factory=None if Path(name).is_file() else name,
        files=[*model_files.files_of(name, model), *filter(None, [options.weights])],
        title=Path(name).name,
        needs_voxel_size=bool(options.spacing),
        expectation=plain_expectation(options.spacing, options.normalise, options.window),
        frame=steps.frame,
        may_have_margin=True,
        batch=batch,
    )
