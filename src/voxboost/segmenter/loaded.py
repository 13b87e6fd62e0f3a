"""A model that is ready to run, here or on a worker that loads the same files."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Mapping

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
        self._surroundings = os.getcwd(), {name: os.environ[name] for name in _VARIABLES if name in os.environ}

    def resident(self) -> Resident["Loaded"]:
        options, settings = self.method.options, self.method.shown()["settings"]
        key = digest((options, settings))
        return Resident(self, functools.partial(_load_alike, options, settings, *self._surroundings), key)


def _load_alike(options: Options, settings: str, folder: str, variables: Mapping[str, str]) -> Loaded:
    os.environ.update(variables)
    with files.working_in(folder):
        try:
            loaded = Loaded(options, lambda text: None)
        except (OSError, ValueError) as error:
            raise ValueError(f"a worker cannot load the model: {cause(error)}") from None
        if loaded.method.shown()["settings"] != settings:
            raise ValueError("a worker's copy of the model differs from this one")
    return loaded
