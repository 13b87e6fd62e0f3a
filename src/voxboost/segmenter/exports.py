"""`voxboost export`: from the options that name a model to its library."""

import contextlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from voxboost.core.messages import counted
from voxboost.core.settings import Settings
from voxboost.exporting import making, targets
from voxboost.exporting.making import Exported
from voxboost.exporting.sources import Description
from voxboost.exporting.writing import Paths
from voxboost.scans.recipes import Recipe
from voxboost.segment import check_windows
from voxboost.segmenter import loading
from voxboost.segmenter.options import Options
from voxboost.windows import ensemble, tiling

_LARGEST_INPUT = 2**31
Say = Callable[[str], None]


def export(
    options: Options, shape: Sequence[int] | None, folder: Path, name: str, target: str | None, warn: Say, tell: Say
) -> Exported:
    """Without a `shape`, it is that of the model's own patch."""
    paths, system = Paths.checked(folder, name), targets.named(target)
    if shape and (len(shape) < 2 or math.prod(shape) > _LARGEST_INPUT):
        raise ValueError("--shape takes a batch, channels and sizes, such as 1,1,128,128,128, of 2³¹ values at most")
    with contextlib.ExitStack() as unpacked:
        recipe = loading.recipe_of(options, unpacked, warn, loading.Network(shape))
        if recipe.partners:
            raise ValueError("these configurations differ in their spacing or patch: export each, with its own --name")
        shape = shape or _own_shape(recipe)
        if len(shape) != len(recipe.patch) + 2:
            raise ValueError(f"the model takes an input such as {','.join(map(str, _own_shape(recipe)))}")
        notes = [*recipe.notes, *_notes(recipe, shape)]
        for text in notes:
            warn(text)
        known = None if recipe.is_orientation_unknown else recipe.orientation
        expectation = recipe.expectation._replace(orientation=recipe.expectation.orientation or known)
        overlap = next(each for each in (options.overlap, recipe.overlap, tiling.USUAL_OVERLAP) if each is not None)
        mirror = [axis + (len(shape) == 4) for axis in recipe.mirror if axis < len(shape) - 2]
        check_windows(shape[2:] or (1,), overlap, mirror)
        is_winograd = all(ensemble.settings_of(each).winograd for each in recipe.models)
        request = making.Request(
            [each.float() for each in recipe.models],
            torch.rand(shape, dtype=torch.float32, generator=torch.Generator().manual_seed(0)),
            *(paths, system, Settings(is_winograd, precision=options.precision or "float32")),
            description=Description(
                recipe.title, expectation, [each[0].upper() + each[1:] for each in notes], recipe.why_no_window
            ),
            label_names=recipe.names,
            overlap=overlap,
            mirror=mirror,
            regions=recipe.regions,
            needs_window=options.overlap is not None or bool(options.mirror or options.regions),
            may_give_probabilities=recipe.may_give_probabilities,
        )
        return making.make(request, warn, tell)


def _own_shape(recipe: Recipe) -> list[int]:
    channels = recipe.channels or loading.likely_channels(recipe)
    if not channels or min(recipe.patch, default=1) < 1:
        raise ValueError("this model needs --shape, such as 1,1,128,128,128")
    return [recipe.batch, channels + len(recipe.earlier_labels), *recipe.patch]


def _notes(recipe: Recipe, shape: Sequence[int]) -> list[str]:
    """On what `voxboost segment` does for this model, and the library does not."""
    notes = []
    if any(own > 0 and own != size for own, size in zip(recipe.patch, shape[2:], strict=True)):
        notes.append(f"the model's own patch is {list(recipe.patch)}, and its labels may be worse with another.")
    if recipe.previous:
        notes.append(
            f"this is a cascade's last stage. Export {recipe.previous.title} too, and give its labels "
            f"{list(recipe.earlier_labels)} as the last {counted(len(recipe.earlier_labels), 'channel')}, each 0 or 1."
        )
    if recipe.postprocess:
        notes.append("the library leaves out postprocessing.pkl, which keeps only the largest connected parts.")
    if recipe.is_bundle and not recipe.why_no_window:
        notes.append("the library places and blends windows as voxboost.segment does, and not as MONAI does.")
    return notes
