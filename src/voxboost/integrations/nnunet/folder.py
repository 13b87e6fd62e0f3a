"""Reads a results folder into a recipe. nnU-Net itself need not be installed."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from voxboost.core.messages import cause
from voxboost.integrations import checkpoints
from voxboost.integrations.nnunet import networks, postprocessing
from voxboost.integrations.nnunet.plans import Labels, Unsupported, check_supported, configuration_of
from voxboost.integrations.nnunet.preprocessing import Preprocessing
from voxboost.integrations.nnunet.readers import Reader
from voxboost.scans import formats
from voxboost.scans.formats import names
from voxboost.scans.recipes import Recipe

_SAMPLED_SCANS = 25


class Choices(NamedTuple):
    folds: Sequence[str] = ()  # all that are there, if none
    checkpoint: str = "checkpoint_final.pth"
    orientation: str | None = None  # or "stored"
    postprocess: bool = True
    any_trainer: bool = False


def load(folder: Path, choices: Choices) -> Recipe:
    if not (folder / "plans.json").is_file():
        inside = sorted(str(path.parent) for pattern in ("*", "*/*") for path in folder.glob(f"{pattern}/plans.json"))
        raise ValueError(f"{folder} has no plans.json" + (f"; pass one of {', '.join(inside)}" if inside else ""))
    try:
        return _load(folder, choices)
    except Unsupported as error:
        raise Unsupported(f"{folder}: {error}") from None
    except KeyError as error:
        raise ValueError(f"{folder} is not a whole nnU-Net v2 results folder: {error} is missing") from None
    except (TypeError, AttributeError, IndexError, AssertionError, RuntimeError) as error:
        detail = " ".join(str(error).split())[:300] or cause(error)
        raise ValueError(f"{folder}: the plans, dataset.json and the weights do not fit together: {detail}") from None


def _load(folder: Path, choices: Choices) -> Recipe:
    plans, dataset = _json(folder / "plans.json"), _json(folder / "dataset.json")
    folds = list(choices.folds) or _folds(folder, choices.checkpoint)
    paths = [folder / f"fold_{fold}" / choices.checkpoint for fold in folds]
    saved = list(map(checkpoints.read, paths))
    trainer = saved[0]["trainer_name"]
    configuration = configuration_of(plans, saved[0]["init_args"]["configuration"])
    check_supported(plans, configuration)
    notes = [] if choices.any_trainer else networks.check_trainer(trainer)
    reader = Reader.named(plans["image_reader_writer"])
    known = choices.orientation or _training_orientation(folder, plans, reader, notes)
    prepare = Preprocessing(plans, configuration, reader)
    labels, channels = Labels.of(dataset), len(dataset.get("channel_names") or dataset["modality"])
    states = [checkpoints.without_wrapper_names(checkpoint["network_weights"]) for checkpoint in saved]
    recipe = Recipe(
        [networks.build(configuration, trainer, channels, labels.classes, state) for state in states],
        configuration["patch_size"],
        prepare,
        channels,
        [int(axis) for axis in saved[0].get("inference_allowed_mirroring_axes") or ()],
        labels.regions,
        labels.names,
        reading=reader.reading,
        orientation=None if known == "stored" else known,
        is_orientation_unknown=not known,
        files=[folder / "plans.json", folder / "dataset.json", *paths],
        notes=notes,
    )
    if choices.postprocess and (path := postprocessing.find(folder, folds)):
        recipe.postprocess, recipe.files = postprocessing.load(path), [*recipe.files, path]
    return recipe


def _json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None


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
        notes.append(
            "nothing records the orientation that this model was trained in. Files stay as they are stored, as in "
            "nnU-Net, and DICOM is turned to RAS. If the training scans were stored otherwise, pass --orientation."
        )
        return None
    commonest = seen.most_common(1)[0][0]
    if len(seen) > 1:
        notes.append(f"the training scans are in {', '.join(seen)}: using {commonest}, unless you pass --orientation.")
    return commonest
