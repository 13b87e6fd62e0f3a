"""A model that is ready to run, here or on a worker that loads the same files."""

import contextlib
import functools
import os
import uuid
import weakref
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from voxboost.blocks.workers import Resident
from voxboost.core import devices, files
from voxboost.core.messages import cause
from voxboost.core.settings import Settings
from voxboost.scans.orientation.choice import Chooser
from voxboost.scans.origins import digest
from voxboost.scans.pipeline import Pipeline
from voxboost.scans.prediction import Predictor
from voxboost.segmenter import earlier_receipts, loading
from voxboost.segmenter.method import Method
from voxboost.segmenter.options import Options
from voxboost.windows.tiling import USUAL_OVERLAP

_VARIABLES = ("nnUNet_results", "nnUNet_raw", "nnUNet_extTrainer")  # that decide what is loaded


class Loaded:
    def __init__(self, options: Options, warn: Callable[[str], None]) -> None:
        target = devices.named(options.device)
        if options.precision == "half" and target.type not in ("cpu", "cuda"):
            raise ValueError("--precision half is for the CPU and for CUDA")
        with contextlib.ExitStack() as unpacked:
            recipe = loading.recipe_of(options, unpacked, warn)
            for stage in recipe.stages():
                stage.models = [each.to(target) for each in stage.models]
            kept = unpacked.pop_all()
        self.remove_unpacked = weakref.finalize(self, kept.close)
        self.method = method = Method(options, recipe, target)
        overlaps = USUAL_OVERLAP if method.overlap is None else method.overlap, options.overlap
        predictor = Predictor(recipe, target, Settings(precision=method.precision), *overlaps, options.max_voxels)
        self.pipeline = Pipeline(predictor, Chooser(predictor, bool(options.named_orientation)), method.shown)
        self.running = predictor.running
        self.maker = method.maker(functools.partial(earlier_receipts.is_same, method))
        self._key = uuid.uuid4().hex  # so that no worker goes on with what it loaded for an earlier command
        self._surroundings = os.getcwd(), {name: os.environ[name] for name in _VARIABLES if name in os.environ}

    @functools.cached_property
    def identity(self) -> str:
        """A factory may read files that we do not know of, so its weights count too."""
        recipe = self.method.recipe
        weights = [each for each in recipe.models[0].parameters() if not is_lazy(each)] if recipe.factory else []
        contents = (each.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy() for each in weights)
        return digest((self.method.model.content, [zlib.crc32(each.data) for each in contents]))

    def resident(self) -> Resident["Loaded"]:
        make = functools.partial(_load_alike, self.method.options, self.identity, self.method.settings())
        return Resident(self, functools.partial(make, *self._surroundings), self._key)


def _load_alike(
    options: Options, identity: str, settings: Mapping[str, Any], folder: str, variables: Mapping[str, str]
) -> Loaded:
    os.environ.update(variables)
    with files.working_in(folder):
        try:
            loaded = Loaded(options, lambda text: None)
        except (OSError, ValueError) as error:
            raise ValueError(f"a worker cannot load the model: {cause(error)}") from None
        if (loaded.identity, loaded.method.settings()) != (identity, settings):
            raise ValueError("a worker's copy of the model differs from this one, in its files or in its weights")
    return loaded
