"""The options of `voxboost segment`."""

import argparse
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from voxboost.cli.arguments import KeepLast, KeepLastSwitch, labels, model_name, positive, sizes
from voxboost.core.settings import PRECISIONS

_EXAMPLES = """examples:
  voxboost segment scan.nii.gz --model exported_model.zip -o labels.nii.gz
  voxboost segment scans/ --model 4 -c 2d -c 3d_fullres --folds 0 1 -o labels/
  voxboost segment bids/ --match '*_T1w.nii.gz' --model fold_0 --format seg.nrrd -o labels/
  voxboost segment dicom/ --model wholeBody_ct_segmentation -o seg.dcm
  voxboost segment ct.nii.gz --model nets:build --weights last.ckpt --patch 96 --window -175 250 -o labels/
  voxboost segment brain.ome.zarr --model model.pt --patch 128 --scheduler tcp://head:8786 -o labels.ome.zarr
"""
Add = Callable[..., object]  # a parser's `add_argument`
_FOLDS = re.compile(r"(\d+|all)(,(\d+|all))*,?")


def _orientation(text: str) -> str:
    axes = text.upper().translate(str.maketrans("LPI", "RAS"))
    if text not in ("stored", "auto") and sorted(axes) != sorted("RAS"):
        raise argparse.ArgumentTypeError(f"{text!r} is not 'stored', 'auto' or three directions such as RAS or LPS")
    return text


def _overlap(text: str) -> float:
    if not re.fullmatch(r"0?\.\d+|0", text) or float(text) > 0.9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 0.9")
    return float(text)


def _spacing(text: str) -> tuple[float, ...]:
    try:
        values = tuple(map(float, re.split("[,x×]", text)))
    except ValueError:
        values = ()
    if len(values) not in (1, 3) or not all(0 < value < math.inf for value in values):
        raise argparse.ArgumentTypeError(f"{text!r} is not one or three lengths, such as 1.5 or 1,1,2.5")
    return values * (3 // len(values))


def _listed(text: str) -> list[str]:
    if not (parts := list(dict.fromkeys(filter(None, text.split(","))))):
        raise argparse.ArgumentTypeError("it is empty")
    return parts


def joined(arguments: Sequence[str]) -> list[str]:
    """Makes `--folds 0 1` one value. argparse's own lists would swallow a scan that follows."""
    result: list[str] = []
    for argument in arguments:
        if result[-2:-1] == ["--folds"] and _FOLDS.fullmatch(argument) and not os.path.exists(argument):
            result[-1] += f",{argument}"
        else:
            result.append(argument)
    return result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.register("action", None, KeepLast)
    parser.set_defaults(overridden=())
    parser.epilog, parser.formatter_class = _EXAMPLES, argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="a scan's file, or a folder of scans or DICOM")
    add(
        "--model",
        dest="models",
        action="append",
        type=model_name,
        required=True,
        metavar="MODEL",
        help="nnU-Net: a zip, a results or fold folder, a checkpoint, or a dataset's number or name; repeat it for an "
        "ensemble. Or a MONAI bundle, TorchScript, a .pt2 file or module:factory, all of which can run code. "
        "Or an .onnx file.",
    )
    add("--match", metavar="PATTERN", help="of the scans in a folder, only those like this, such as '*_T1w.nii.gz'")
    add("--voxel-size", type=_spacing, metavar="MM", help="along x, y and z, for files that do not state it")
    add_for_windows(add)
    add(
        "--no-postprocessing",
        dest="postprocessing",
        action="store_false",
        help="ignore nnU-Net's postprocessing.pkl, or a bundle's own last steps",
    )
    add(
        "--max-voxels",
        type=positive,
        metavar="N",
        help="refuse larger scans (default: 2000000000, for those that are read whole)",
    )
    add("--device", default="cpu", help="such as cuda (default: cpu)")
    add("--precision", choices=PRECISIONS, help="half is faster (default: float32, but half for nnU-Net on CUDA)")
    add("--threads", type=positive, help="(default: torch's)")
    add("--scheduler", metavar="ADDRESS", help="of a Dask cluster, or its file: its workers share the blocks or scans")
    add = parser.add_argument_group("what to write").add_argument
    add("-o", "--output", type=Path, required=True, metavar="OUT", help="a folder or, for one scan, a file")
    add(
        "--format",
        choices=["nii.gz", "nii", "nrrd", "seg.nrrd", "mha", "tif", "png", "dcm", "zarr", "mrc"],
        help="of the labels in a folder; seg.nrrd is 3D Slicer's, and dcm is DICOM SEG (default: like the scan's)",
    )
    add_labels(add)
    add("--masks", action="store_true", help="also one mask for each structure")
    add("--probabilities", action="store_true", help="also those, as 4D NIfTI")
    add("--npz", action="store_true", help="also probabilities as nnUNetv2_ensemble reads them")
    add("--overwrite", action="store_true", help="redo scans that the output folder already has")
    add = parser.add_argument_group("for OME-Zarr, HDF5, MRC and TIFF, which go block by block").add_argument
    add("--dataset", metavar="PATH", help="within a Zarr store or an HDF5 file that holds several")
    add("--axes", metavar="LETTERS", help="such as czyx, for a file that does not name them, or names them wrongly")
    add("--channels", type=labels, metavar="0,2", help="give the model only these")
    add("--time", type=int, metavar="N", help="the time point, from 0")
    add("--as-image", action="store_true", help="write the network's own values as floats, in place of labels")
    add("--block", type=sizes, metavar="SIZE", help="such as 128,512,512; smaller takes less memory and more time")
    add_for_nnunet(parser.add_argument_group("for nnU-Net").add_argument)
    add = parser.add_argument_group("for other models").add_argument
    add("--patch", type=sizes, help="such as 96, 128,128,64 or for 2D 256,256; required, unless the file fixes it")
    add(
        "--model-axes",
        choices=["xyz", "zyx"],
        help="in which the network takes a scan (default: zyx for Zarr, HDF5, MRC and 2D networks, and else xyz)",
    )
    add_for_other_models(add)


# `voxboost export` takes these too.


def add_for_windows(add: Add) -> None:
    add(
        "--mirror",
        action=KeepLastSwitch,
        help="average reflections, up to 8 times the work (default: as nnU-Net's trainer allowed)",
    )
    add("--overlap", type=_overlap, help="of neighbouring patches (default: 0.5, or a bundle's own)")
    add(
        "--orientation",
        type=_orientation,
        help="that the model was trained in, such as RAS; 'stored' to turn nothing; or 'auto' to look for it",
    )


def add_labels(add: Add) -> None:
    add("--labels", type=Path, metavar="FILE", help="the labels' names: JSON, a table, or a number and a name a line")


def add_for_nnunet(add: Add) -> None:
    add(
        "-c",
        "--configuration",
        action="extend",
        type=_listed,
        metavar="NAME",
        help="such as 3d_fullres; repeat it for an ensemble",
    )
    add("--folds", type=_listed, metavar="0 1", help="(default: every numbered fold)")
    add("--checkpoint", metavar="NAME", help="(default: checkpoint_final.pth)")
    add("--any-trainer", action="store_true", help="a custom trainer used the planned network unchanged")


def add_for_other_models(add: Add) -> None:
    add(
        "--weights",
        type=Path,
        metavar="FILE",
        help="a state_dict or Lightning checkpoint, for module:factory or a bundle",
    )
    add("--spacing", type=_spacing, metavar="MM", help="resample to these voxels")
    add(
        "--window", type=float, nargs=2, metavar=("LOW", "HIGH"), help="clip a CT to these values, which become 0 and 1"
    )
    add("--normalise", choices=["none", "zscore", "zscore-nonzero", "minmax"], help="each channel (default: none)")
    add("--regions", type=labels, metavar="1,2,3", help="classes are sigmoids, which paint these labels in turn")
