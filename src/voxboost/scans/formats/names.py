"""What a file is, going by its name or its first bytes."""

import os
import re
from pathlib import Path

NIFTI = (".nii.gz", ".nii")
WRITTEN_AS = {
    ".nii.gz": ".nii.gz",
    ".nii": ".nii.gz",
    ".nrrd": ".nrrd",
    ".nhdr": ".nrrd",
    ".mha": ".mha",
    ".mhd": ".mha",
}
WRITABLE = (*NIFTI, ".nrrd", ".mha")
# Volumes, and archives of them, that we neither read nor write.
OTHER_SCANS = (
    *(".mgz", ".mgh", ".hdr", ".img", ".mnc", ".gipl", ".vtk", ".vti", ".par", ".rec", ".head", ".brik", ".mif"),
    *(".tif", ".tiff", ".h5", ".hdf5", ".npy", ".npz", ".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z"),
)

_DATA_FILE = re.compile(rb"^(?:data ?file:|ElementDataFile *=)(.+)", re.MULTILINE | re.IGNORECASE)
_FIRST_DICOM_GROUPS = (b"\x02\x00", b"\x08\x00")  # of a file saved without the preamble
_FIRST_DICOM_ELEMENTS = (b"\x00\x00", b"\x01\x00", b"\x05\x00", b"\x08\x00", b"\x12\x00", b"\x16\x00")


def ending(path: Path) -> str | None:
    return next((each for each in WRITTEN_AS if path.name.lower().endswith(each)), None)


def stem(path: Path) -> str:
    return path.name[: -len(ending(path) or path.suffix) or None]


def is_dicom(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(132)
    return start[128:] == b"DICM" or (start[:2] in _FIRST_DICOM_GROUPS and start[2:4] in _FIRST_DICOM_ELEMENTS)


def detached_voxels(path: Path) -> Path | None:
    """The data file that a `.nhdr` or `.mhd` header names."""
    if path.suffix.lower() not in (".nhdr", ".mhd") or not os.access(path, os.R_OK) or not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        named = _DATA_FILE.search(file.read(1 << 20))
    return path.parent / os.fsdecode(named[1].strip()) if named and named[1].strip() != b"LOCAL" else None
