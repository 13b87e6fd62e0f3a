"""Reads a results folder into a recipe. nnU-Net itself need not be installed."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from voxboost.core.messages import counted
from voxboost.integrations import checkpoints
from voxboost.integrations.nnunet import networks, postprocessing, trainers, validation
from voxboost.integrations.nnunet.labels import Labels
from voxboost.integrations.nnunet.plans import Unsupported, check_supported, configuration_of
from voxboost.integrations.nnunet.preprocessing import Preprocessing
from voxboost.integrations.nnunet.readers import Reader
from voxboost.integrations.nnunet.validation import Checkpoint, blaming
from voxboost.scans import formats
from voxboost.scans.formats import names
from voxboost.scans.recipes import NnunetExport, Recipe

_SAMPLED_SCANS = 25


class Choices(NamedTuple):
    folds: Sequence[str] = ()  # all that are there, if none
    checkpoint: str = "checkpoint_final.pth"
    orientation: str | None = None  # or "stored"
    postprocess: bool = True
    any_trainer: bool = False
    unpack: Callable[[Path], None] = lambda folder: None  # its weights, if it is in an archive


def load(folder: Path, choices: Choices) -> Recipe:
    folder = Path(os.path.abspath(folder)) if folder.name in ("", "..") else folder
    if not (folder / "plans.json").is_file():
        raise ValueError(f"{folder} has no plans.json")
    choices.unpack(folder)
    plans, dataset = validation.read_json(folder / "plans.json"), validation.read_json(folder / "dataset.json")
    with blaming(folder / "dataset.json"):
        labels, channels = Labels.of(dataset), validation.channels_of(dataset)
    folds = list(choices.folds) or _folds(folder, choices.checkpoint)
    paths = [folder / f"fold_{fold}" / choices.checkpoint for fold in folds]
    saved = list(map(validation.read_checkpoint, paths))
    name, mirror = saved[0].configuration, saved[0].mirror
    with blaming(folder / "plans.json"):
        if name not in plans["configurations"]:
            raise ValueError(f"it has no configuration {name!r}, for which {paths[0]} was trained")
        validation.check_plans(plans, name, channels)
        configuration = configuration_of(plans, name)
        check_supported(plans, configuration)
        reader = Reader.named(plans["image_reader_writer"])
        prepare = Preprocessing(plans, configuration, reader)
    notes = []
    if labels.unwritten:
        notes.append(
            f"the labels in {folder / 'dataset.json'} are not consecutive. As in nnU-Net, only 0 to "
            f"{labels.classes - 1} are written, so never those of {', '.join(labels.unwritten)}."
        )
    lacking = sorted(each.name for each in folder.glob("fold_[0-9]*") if not (each / choices.checkpoint).is_file())
    if lacking and not choices.folds:
        notes.append(f"left out {', '.join(lacking)} of {folder.name}, without {choices.checkpoint}.")
    previous = _previous_stage(folder, name, configuration.get("previous_stage"), choices)
    known = (
        choices.orientation
        or (previous and previous.orientation)
        or _training_orientation(folder, plans, reader, notes)
    )
    earlier_labels = labels.foreground if previous else []
    sizes = channels + len(earlier_labels), labels.classes
    is_planned = choices.any_trainer or saved[0].trainer in trainers.FAMILIAR
    models = _networks(dict(zip(paths, saved, strict=True)), plans, dataset, sizes, is_planned)
    if max(mirror, default=0) >= len(configuration["patch_size"]):
        raise ValueError(f"{paths[0]}: its mirroring axes {mirror} do not fit a 2D configuration")
    recipe = Recipe(
        [models[path] for path in paths],
        configuration["patch_size"],
        prepare,
        channels,
        mirror,
        labels.regions,
        labels.names,
        reading=reader.reading,
        orientation=None if known == "stored" else known,
        is_orientation_unknown=not known,
        files=[folder / "plans.json", folder / "dataset.json", *paths],
        notes=notes,
        title=folder.name,
        folds=folds,
        checkpoint=choices.checkpoint,
        reader=plans["image_reader_writer"],
        previous=previous,
        earlier_labels=earlier_labels,
        for_nnunet=NnunetExport(reader.properties, {"plans.json": plans, "dataset.json": dataset}),
        needs_voxel_size=reader.needs_voxel_size,
        trained_on=reader.trained_on(dataset.get("file_ending")),
        expectation=prepare.expectation,
        frame=prepare.frame,
        why_whole="a cascade's later stage takes all the labels of the earlier" if previous else "",
        has_own_trainer=not is_planned,
        trainer_files=() if is_planned else trainers.external_source(saved[0].trainer),
    )
    if previous:
        _make_alike(recipe, [previous])
    if choices.postprocess and (path := postprocessing.find(folder, folds)):
        _postprocess_by(recipe, path)
    return recipe


def _networks(
    saved: Mapping[Path, Checkpoint],
    plans: Mapping[str, Any],
    dataset: Mapping[str, Any],
    sizes: tuple[int, int],
    is_planned: bool,
) -> dict[Path, nn.Module]:
    """For each checkpoint, with these numbers of channels and classes. As in nnU-Net, the first names the trainer."""
    path, first = next(iter(saved.items()))
    with blaming(path.parents[1] / "plans.json"):
        configuration = configuration_of(plans, first.configuration)
        configuration.pop("inherits_from", None)
        configuration["architecture"] = networks.architecture_of(configuration)
        if is_planned:
            built = [networks.build(configuration, first.trainer, *sizes, each.state) for each in saved.values()]
    if not is_planned:
        checked = {**plans, "configurations": {first.configuration: configuration}}
        with blaming(path):
            built = trainers.build(first.trainer, checked, dataset, *sizes, len(saved))
    for network, (path, checkpoint) in zip(built, saved.items(), strict=True):
        try:
            network.load_state_dict(checkpoint.state, assign=is_planned)
        except (RuntimeError, AttributeError) as error:
            given = f"{counted(sizes[0], 'input channel')} and {counted(sizes[1], 'class')}"
            detail = " ".join(str(error).split())[:300]
            raise ValueError(f"{path}, plans.json and dataset.json ({given}) do not fit together: {detail}") from None
        checkpoints.check_weights(network.float().eval(), path)
        for values in (*network.parameters(), *network.buffers()) if is_planned else ():
            values.data = values.data.clone()  # they are mapped from the file, which training may overwrite
    return dict(zip(saved, built, strict=True))


def _previous_stage(folder: Path, name: str, stage: str | None, choices: Choices) -> Recipe | None:
    if not stage:
        return None
    earlier = folder.with_name(folder.name.removesuffix(name) + stage)
    if earlier == folder or not folder.name.endswith(name) or not earlier.is_dir():
        raise Unsupported(f"{folder}: this cascade needs its {stage} stage in a folder beside it, named alike")
    return load(earlier, choices._replace(postprocess=False))


def load_ensemble(members: Sequence[tuple[Path, Choices]]) -> Recipe:
    """Of configurations. As in nnU-Net, only a post-processing that was chosen for the whole of it applies."""
    if len(members) == 1:
        return load(*members[0])
    first, *others = (load(folder, choices._replace(postprocess=False)) for folder, choices in members)
    _make_alike(first, others)
    first.partners, first.why_whole = others, "the configurations of an ensemble have their own grids"
    if members[0][1].postprocess and (path := postprocessing.find_for_ensemble([folder for folder, _ in members])):
        _postprocess_by(first, path)
    return first


def _postprocess_by(recipe: Recipe, path: Path) -> None:
    chosen = postprocessing.load(path)
    recipe.postprocess, recipe.files = chosen.apply, [*recipe.files, path]
    if chosen.steps and not recipe.why_whole:
        recipe.why_whole = "the model keeps only the largest connected parts, unless you pass --no-postprocessing"


def _make_alike(first: Recipe, others: Sequence[Recipe]) -> None:
    """What one of them knows of the training orientation holds for all."""
    recipes = [stage for each in (first, *others) for stage in each.stages()]
    for other in others:
        facts = {"labels": "names", "regions": "regions", "channels": "channels", "image readers": "reader"}
        for what, name in facts.items():
            if getattr(first, name) != getattr(other, name):
                raise ValueError(f"{first.title} and {other.title} cannot work together: their {what} differ")
    known = {each.orientation for each in recipes if not each.is_orientation_unknown}
    if len(known) > 1:
        raise ValueError("the models were trained in different orientations: pass --orientation")
    for each in recipes if known else ():
        each.orientation, each.is_orientation_unknown = next(iter(known)), False


def _folds(folder: Path, checkpoint: str) -> list[str]:
    found = sorted(path.name.removeprefix("fold_") for path in folder.glob("fold_*") if (path / checkpoint).is_file())
    if not found:
        others = sorted({path.name for path in folder.glob("fold_*/*.pth")})
        raise ValueError(
            f"no fold in {folder} has {checkpoint}" + (f"; --checkpoint can be {', '.join(others)}" if others else "")
        )
    return [fold for fold in found if fold.isdecimal()] or found


def _training_orientation(folder: Path, plans: Mapping[str, Any], reader: Reader, notes: list[str]) -> str | None:
    """nnU-Net's usual readers leave scans as they are stored, and the plans do not record how that was."""
    if reader.reorients:
        return "RAS"
    examples = sorted(folder.glob("fold_*/validation/*"))
    if raw := os.environ.get("nnUNet_raw"):  # noqa: SIM112
        examples += sorted(Path(raw, plans.get("dataset_name", ""), "labelsTr").glob("*"))
    seen: Counter[str] = Counter()
    for path in list(filter(names.ending, examples))[:_SAMPLED_SCANS]:
        with contextlib.suppress(Exception):  # another will do
            grid, _ = reader.reading(formats.read_grid(path))
            seen[grid.orientation if grid.is_oriented else "stored"] += 1
    if not seen:
        return None
    commonest = seen.most_common(1)[0][0]
    if len(seen) > 1:
        notes.append(f"the training scans are in {', '.join(seen)}: using {commonest}, unless you pass --orientation.")
    return commonest
