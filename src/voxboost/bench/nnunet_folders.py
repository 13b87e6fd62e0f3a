"""Results folders that nnU-Net's own code plans and writes, for benchmarks and tests."""

import contextlib
import io
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy
import torch
import torch.nn.functional as F

_DATASET = "Dataset001_Phantom"
_CASES = 5


def phantom(size: Sequence[int], seed: int = 0) -> numpy.ndarray:
    """Smooth int16 blobs with fine noise, in about the range of a CT scan. [i, j, k]"""
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randn(1, 1, *(length // 12 + 2 for length in size), generator=generator)
    smooth = F.interpolate(coarse, tuple(size), mode="trilinear")[0, 0]
    return smooth.mul_(300).add_(torch.randn(tuple(size), generator=generator), alpha=20).short().numpy()


def save(path: Path, voxels: numpy.ndarray, spacing: Sequence[float]) -> Path:
    nibabel.Nifti1Image(voxels, numpy.diag([*spacing, 1.0])).to_filename(path)
    return path


@contextlib.contextmanager
def environment(root: Path) -> Iterator[None]:
    """nnU-Net finds its folders through variables, and prints a great deal."""
    before = dict(os.environ)
    os.environ.update({f"nnUNet_{name}": str(root / name) for name in ("raw", "preprocessed", "results")})
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def write(
    root: Path,
    case: Callable[[int], tuple[Sequence[numpy.ndarray], numpy.ndarray]],
    spacing: Sequence[float],
    dataset: Mapping[str, Any],
    planner: str = "ExperimentPlanner",
    folds: int = 1,
    edit: Callable[[dict[str, Any]], None] = lambda plans: None,
    train: Callable[[Any], None] = lambda trainer: None,
    configurations: Sequence[str] = ("3d_fullres",),
) -> Path:
    """Plans for five cases, each its channels and its labels. The weights are random unless `train` trains them.

    It gives the folder of the last configuration.
    """
    with environment(root):
        from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
        from nnunetv2.experiment_planning.experiment_planners import default_experiment_planner
        from nnunetv2.experiment_planning.experiment_planners.residual_unets import residual_encoder_unet_planners
        from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

        dataset = _write_cases(root / "raw" / _DATASET, case, spacing, dataset)
        DatasetFingerprintExtractor(_DATASET, num_processes=1, verbose=True).run()
        kind = getattr(default_experiment_planner, planner, None) or getattr(residual_encoder_unet_planners, planner)
        plans = json.loads(json.dumps(kind(_DATASET).plan_experiment(), default=lambda value: value.tolist()))
        edit(plans)
        for configuration, fold in itertools.product(configurations, range(folds)):
            torch.manual_seed(fold)
            trainer = nnUNetTrainer(
                {**plans, "continue_training": False}, configuration, fold, dataset, torch.device("cpu")
            )
            preprocessed = Path(trainer.preprocessed_dataset_folder)
            preprocessed.mkdir(exist_ok=True)
            (preprocessed / "case.npz").touch()  # the trainer looks at the ending, though it will load nothing
            trainer.initialize()
            train(trainer)
            trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
            trainer._best_ema = numpy.float32(0.5)  # as training leaves it
            trainer.save_checkpoint(str(Path(trainer.output_folder, "checkpoint_final.pth")))
            folder = Path(trainer.output_folder_base)
            for name, content in (("plans", plans), ("dataset", dataset)):
                (folder / f"{name}.json").write_text(json.dumps(content), encoding="utf-8")
    return folder


def _write_cases(
    folder: Path, case: Callable[[int], Any], spacing: Sequence[float], dataset: Mapping[str, Any]
) -> dict[str, Any]:
    for name in ("imagesTr", "labelsTr"):
        (folder / name).mkdir(parents=True)
    for number in range(_CASES):
        channels, labels = case(number)
        for index, voxels in enumerate(channels):
            save(folder / "imagesTr" / f"case{number}_{index:04}.nii.gz", voxels, spacing)
        save(folder / "labelsTr" / f"case{number}.nii.gz", labels.astype(numpy.uint8), spacing)
    described = {**dataset, "numTraining": _CASES, "file_ending": ".nii.gz"}
    (folder / "dataset.json").write_text(json.dumps(described), encoding="utf-8")
    return described


def predictor(folder: Path, mirror: bool, float32: bool = False) -> Any:
    """With `float32`, nnU-Net's own steps blend in that and not in float16."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.inference.sliding_window_prediction import compute_gaussian

    class Float32Predictor(nnUNetPredictor):
        def _internal_predict_sliding_window_return_logits(self, data: Any, slicers: Any, *_: Any) -> torch.Tensor:
            patch = tuple(self.configuration_manager.patch_size)
            bell = compute_gaussian(patch, dtype=torch.float32, device=data.device)
            sums = torch.zeros(self.label_manager.num_segmentation_heads, *data.shape[1:])
            weights = torch.zeros_like(data[0])
            for window in slicers:
                sums[window] += self._internal_maybe_mirror_and_predict(data[window][None].contiguous())[0] * bell
                weights[window[1:]] += bell
            return sums / weights

    with contextlib.redirect_stdout(io.StringIO()):
        made = (Float32Predictor if float32 else nnUNetPredictor)(
            use_mirroring=mirror, device=torch.device("cpu"), allow_tqdm=False
        )
        made.initialize_from_trained_model_folder(str(folder), None)
    return made
