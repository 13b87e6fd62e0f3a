"""What a file is, going by its name or its first bytes."""

import contextlib
import difflib
import hashlib
import os
import re
from pathlib import Path

NIFTI = (".nii.gz", ".nii")
WITH_TEXT_HEADERS = (".nrrd", ".nhdr", ".mha", ".mhd")
MGH, ANALYZE, TIFF = (".mgz", ".mgh"), ".hdr", (".tif", ".tiff")
PICTURES = (".png", ".bmp")  # which are scans only for a model that was trained on such
OTHER_PICTURES = (".jpg", ".jpeg", ".jfif", ".jp2", ".jxl", ".gif", ".webp", ".avif", ".heic", ".pgm", ".ppm", ".tga")
WRITTEN_AS = {
    ".nii.gz": ".nii.gz",
    ".nii": ".nii.gz",
    ".nrrd": ".nrrd",
    ".nhdr": ".nrrd",
    ".mha": ".mha",
    ".mhd": ".mha",
    **dict.fromkeys((*MGH, ANALYZE, *TIFF), ".nii.gz"),
}
MASKS = "_masks"  # ends the name of a result's folder of them
PROBABILITIES = "_probabilities.nii"
PREVIEW, OTHER_PREVIEW = ".png", ".preview.png"  # the second if labels or a scan have the first name
DICOM_SEG, SLICER = ".dcm", ".seg.nrrd"
WRITABLE = (*NIFTI, ".nrrd", ".mha", *TIFF, ".bmp", DICOM_SEG)  # of a result's files, only its labels have these
LABELS = (*WRITABLE, ".png")  # all that they can have
# These are read a box at a time. Other formats end in .rec and .map too.
ZARR, HDF5, MRC = (".ome.zarr", ".zarr"), (".h5", ".hdf5", ".hdf"), (".mrc", ".rec", ".map")
ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray", ".zattrs")
LARGE_LABELS = (*ZARR, *TIFF, *MRC)  # which are written block by block
ANY_LABELS = tuple(dict.fromkeys((*LABELS, *LARGE_LABELS)))
UNFINISHED = ".unfinished"  # ends the name of the folder in which that is done
# Volumes, and archives of them, that we neither read nor write.
OTHER_SCANS = (
    *(".img", ".mnc", ".gipl", ".vtk", ".vti", ".par", ".rec", ".head", ".brik", ".mif"),
    *(".npy", ".npz", ".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z"),
    *(".czi", ".lsm", ".lif", ".nd2", ".ims", ".oib", ".v", ".nifti", ".nia", ".mnc2", ".mih", ".hv", ".aim"),
    *(".isq", ".am", ".n5", ".b2nd", ".rar"),
)
_OTHER_FILES = (
    *(".dcm", ".dicom", ".ima", ".seg", ".raw", ".zraw", ".mat", ".pt", ".pth", ".pkl"),
    *(".png", ".jpg", ".jpeg", ".bmp", ".gif", ".svg", ".pdf", ".csv", ".tsv", ".json", ".txt", ".xml", ".xlsx"),
    *(".stl", ".obj", ".ply", ".vtp", ".gii", ".glb", ".gltf"),
)

_MISTYPED_NII_GZ = re.compile(r"\.nii\W?[gz]\w{0,3}$")
_ONE_LETTER_OFF = 0.75  # the likeness of two short endings
_FIRST_DICOM_GROUPS = (b"\x02\x00", b"\x08\x00")  # of a file saved without the preamble
_FIRST_DICOM_ELEMENTS = (b"\x00\x00", b"\x01\x00", b"\x05\x00", b"\x08\x00", b"\x12\x00", b"\x16\x00")
_FIRST_DICOM_TYPES = (b"UL", b"OB", b"CS", b"DA", b"UI")  # of those elements


def ending(path: Path) -> str | None:
    """That of a format for volumes."""
    return next((each for each in WRITTEN_AS if path.name.lower().endswith(each)), None)


def any_ending(path: Path) -> str | None:
    """That of a format for volumes or for pictures."""
    return ending(path) or next((each for each in PICTURES if path.name.lower().endswith(each)), None)


def store_endings(path: Path) -> tuple[str, ...] | None:
    """`ZARR`, `HDF5` or `MRC`."""
    if os.path.isdir(path):
        return ZARR if has_zarr_metadata(path) else None
    return next((each for each in (HDF5, MRC) if path.name.lower().endswith(each)), None)


def has_zarr_metadata(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in ZARR_METADATA)


def has_mrc_mark(path: Path) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(212)[208:211] == b"MAP"
    return False


def is_writable(path: Path) -> bool:
    return path.name.lower().endswith(LABELS)


def analyze_voxels(header: Path) -> Path | None:
    choices = (header.with_suffix(each) for each in (".img", ".IMG", ".img.gz"))
    return next(filter(os.path.isfile, choices), None)


def analyze_header(voxels: Path) -> Path | None:
    choices = (voxels.with_name(re.sub(r"(?i)\.img(\.gz)?$", each, voxels.name)) for each in (".hdr", ".HDR"))
    return next((each for each in choices if each != voxels and os.path.isfile(each)), None)


def stem(path: Path) -> str:
    zarr = next((each for each in ZARR if path.name.lower().endswith(each)), None)
    return path.name[: -len(ending(path) or zarr or path.suffix) or None]


def looks_like_a_file(path: Path) -> bool:
    """Whether its ending is a well-known one, or nearly one of ours."""
    name, letters, ours = (
        path.name.lower(),
        path.suffix.lower()[1:],
        [each[1:] for each in (*NIFTI, *WITH_TEXT_HEADERS)],
    )
    if name.endswith((*WRITTEN_AS, *ZARR, *HDF5, *MRC, *OTHER_SCANS, *_OTHER_FILES)) or _MISTYPED_NII_GZ.search(name):
        return True
    return sorted(letters) in map(sorted, ours) or bool(difflib.get_close_matches(letters, ours, 1, _ONE_LETTER_OFF))


def receipt_of(labels: Path) -> Path:
    return labels.with_name(f".{hashlib.sha256(ascii(labels.name).encode()).hexdigest()[:16]}.receipt")


def is_dicom(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(512)
    if start[128:132] == b"DICM":
        return True
    if start[:2] not in _FIRST_DICOM_GROUPS or start[2:4] not in _FIRST_DICOM_ELEMENTS:
        return False
    # Any file of small integers may begin so. In DICOM the type comes next, or a length that leads to a later tag.
    following = start[8 + int.from_bytes(start[4:8], "little") :]
    return start[4:6] in _FIRST_DICOM_TYPES or (following[:2] == start[:2] and following[2:4] > start[2:4])
