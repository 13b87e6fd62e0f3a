"""What a model's options came to: for receipts to compare, and for records to show."""

import site
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import voxboost
from voxboost.core import devices
from voxboost.scans.cases import Case
from voxboost.scans.origins import EarlierOrigin, Inputs, digest
from voxboost.scans.recipes import Recipe
from voxboost.scans.results import Maker
from voxboost.segmenter.options import Options
from voxboost.windows.tiling import USUAL_OVERLAP

_WITHOUT_EFFECT_ON_LABELS = ("models", "weights", "labels", "max_voxels")  # or they name files, whose content counts


class Method:
    def __init__(self, options: Options, recipe: Recipe, device: torch.device) -> None:
        self.options, self.recipe, self.device = options, recipe, device
        is_half_usual = devices.is_cuda(device) and recipe.for_nnunet is not None  # as in nnU-Net itself
        self.precision = options.precision or ("half" if is_half_usual else "float32")
        self.overlap = USUAL_OVERLAP if options.overlap is None and not recipe.is_bundle else options.overlap
        self._factory = recipe.factory  # one file may hold several
        self.files = [path for stage in recipe.stages() for path in stage.files]
        trainers = [path for stage in recipe.stages() for path in stage.trainer_files]
        self.model = Inputs([*(path for path in self.files if not self.is_library(path)), *trainers])

    def is_library(self, path: Path) -> bool:
        """Whether it is the source of an installed package that a factory builds on, which an upgrade rewrites."""
        roots = [root for root in (*site.getsitepackages(), site.getusersitepackages()) if path.is_relative_to(root)]
        if not self._factory or not roots or path.suffix != ".py":
            return False
        package = self._factory.replace(":", ".").partition(".")[0]
        return path.relative_to(roots[0]).parts[0].removesuffix(".py") != package

    def maker(self, made_earlier: Callable[[Case, EarlierOrigin, bool], bool]) -> Maker:
        names = digest(sorted(self.options.labels.items())) if self.options.labels else None
        return Maker(voxboost.__version__, self.model, self._given(), self.settings(), names, made_earlier)

    def _given(self) -> str:
        """A digest of the options that the user chose, which no change of a default alters."""
        chosen = {
            name: value
            for name, value in self.options._asdict().items()
            if name not in _WITHOUT_EFFECT_ON_LABELS and value != Options._field_defaults[name]
        }
        return digest((self._factory, sorted(chosen.items())))

    def settings(self) -> dict[str, Any]:
        """As they were resolved, so that it does not matter how they were given."""
        options, recipe, stages = self.options, self.recipe, self.recipe.stages()
        return {
            "networks": [stage.title if stage.for_nnunet else self._factory for stage in stages],
            "use of the trainer's own class": [stage.has_own_trainer for stage in stages],
            "folds": [list(stage.folds) for stage in stages],
            "checkpoint": [stage.checkpoint for stage in stages if stage.for_nnunet],
            "patch": [list(stage.patch) for stage in stages],
            "mirroring": [list(stage.mirror) for stage in stages],
            "regions": list(recipe.regions or options.regions or ()),
            "spacing": list(options.spacing or ()),
            "window": list(options.window or ()),
            "normalise": options.normalise or "none",
            "overlap": self.overlap,
            "orientation": self._orientation(),
            "postprocessing": self._postprocesses(),
            "device": self.device.type,
            "precision": self.precision,
            **({"model's axes": options.model_axes} if options.model_axes else {}),
        }

    def _orientation(self) -> str:
        return "auto" if self.recipe.seeks_orientation else self.recipe.orientation or "stored"

    def _postprocesses(self) -> bool:
        return self.options.postprocessing if self.recipe.is_bundle else self.recipe.postprocess is not None

    def shown(self) -> dict[str, Any]:
        """For a record. Results with the same "settings" can be compared."""
        options = self.options
        networks = [
            {
                "name": stage.title,
                "folds": list(stage.folds),
                "checkpoint": stage.checkpoint or (options.weights and str(options.weights)),
                "patch": list(stage.patch),
                "mirroring": list(stage.mirror),
            }
            for stage in self.recipe.stages()
        ]
        given = {name: getattr(options, name) for name in ("spacing", "window", "normalise", "regions", "model_axes")}
        overlap = 0.0 if any(self.recipe.margin) and options.overlap is None else self.overlap
        return {
            "voxboost": voxboost.__version__,
            "model": options.models,
            "networks": networks,
            **{name: value for name, value in {"overlap": overlap, **given}.items() if value is not None},
            "orientation": self._orientation(),
            "postprocessing": self._postprocesses(),
            "precision": self.precision,
            "device": options.device,
            "settings": digest((self.model.content, self.settings())),
        }
