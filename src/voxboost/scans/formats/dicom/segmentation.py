"""Writes DICOM SEG, through highdicom. Each frame refers to the image that it labels."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import highdicom
import numpy
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid
from pydicom.valuerep import DA, TM

from voxboost.scans.formats.dicom import headers, stacked
from voxboost.scans.formats.dicom.headers import Frame
from voxboost.scans.scan import BadScan, Grid, Series, Source
from voxboost.scans.structures import Structure

warnings.filterwarnings("ignore", module="highdicom")  # it reports the source's own quirks, such as a one-part name

_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
_SHARED_IDENTIFIERS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
_LONGEST_LABEL = 64  # bytes, for readers that count those
_SERIES_NUMBER = 1000
_TISSUE = Code("85756007", "SCT", "Tissue")  # a model's names have no codes
_METHOD = Code("123110", "DCM", "Artificial Intelligence")


def check_source(source: Source) -> None:
    """For use before the work."""
    if not isinstance(source, Series):
        raise BadScan(source, "DICOM SEG must refer to DICOM images, and this is a file of another kind")
    if len(source.files) > 1 and int(headers.load(source.files[0]).get("NumberOfFrames") or 1) > 1:
        raise BadScan(source, "DICOM SEG of a scan that is split over several multi-frame files is not supported")


def write(path: Path, labels: numpy.ndarray, source: Any, structures: Sequence[Structure], version: str) -> list[str]:
    """Segments are numbered from 1, so each has its label in its description. Gives notes for the user."""
    frames, grid, _ = stacked(source)
    images = [headers.load(file) for file in dict.fromkeys(frame.file for frame in frames)]
    filled = _fill_in(images, source, grid)
    _even_out(images)
    present = [each for each in structures if each.voxels] or [*structures[:1]] or [Structure(1, "", 0, 0.0)]
    segmentation = highdicom.seg.Segmentation(
        images,
        _as_the_source_has_them(_numbered(labels, present), frames, images),
        "BINARY",
        [_description(number, each, version) for number, each in enumerate(present, 1)],
        series_instance_uid=generate_uid(),
        series_number=_SERIES_NUMBER,
        sop_instance_uid=generate_uid(),
        instance_number=1,
        manufacturer="voxboost",
        manufacturer_model_name="voxboost segment",
        software_versions=version,
        device_serial_number="none",
        content_label="SEGMENTATION",
        series_description="voxboost segment",
        specific_character_set="ISO_IR 192",
        omit_empty_frames=bool(present[0].voxels),
    )
    segmentation.save_as(path)
    return (
        [f"{source}: DICOM SEG needs {', '.join(filled)}, which are missing or invalid, so they were filled in"]
        if filled
        else []
    )


def _numbered(labels: numpy.ndarray, present: Sequence[Structure]) -> numpy.ndarray:
    numbered = numpy.zeros(labels.shape, numpy.uint8 if len(present) < 256 else numpy.uint16)
    known = [0, *(each.label for each in present)]
    for target, plane in zip(numbered, labels, strict=True):
        target[:] = numpy.searchsorted(known, plane)
    return numbered


def _as_the_source_has_them(slices: numpy.ndarray, frames: Sequence[Frame], images: Sequence[Any]) -> numpy.ndarray:
    if len(images) > 1:
        return slices
    ordered = numpy.zeros((int(images[0].NumberOfFrames), *slices.shape[1:]), slices.dtype)
    ordered[[frame.number for frame in frames]] = slices
    return ordered


def _fill_in(images: Sequence[Any], source: Series, grid: Grid) -> list[str]:
    """What anonymising removes. Identifiers that are made up are the same for each run on these files."""
    filled: dict[str, None] = {}
    seed = [str(source.files[0].resolve()), str(images[0].get("ImagePositionPatient"))]
    shared = {name: images[0].get(name) or generate_uid(entropy_srcs=[name, *seed]) for name in _SHARED_IDENTIFIERS}
    for number, image in enumerate(images):
        image.decode()  # since the result is in UTF-8, whatever the source's character set
        needed: dict[str, Any] = {
            **shared,
            "SOPInstanceUID": generate_uid(entropy_srcs=[str(number), *seed]),
            "SOPClassUID": headers.class_of(image),
        }
        needed |= {"Modality": "OT", **dict.fromkeys(_MAY_BE_EMPTY, "")}
        if "PerFrameFunctionalGroupsSequence" not in image:
            needed["SliceThickness"] = f"{grid.spacing[2]:.6g}"
        for name, value in needed.items():
            is_astray = name in shared and image.get(name) != value
            if name not in image or (value and not image.get(name)) or is_astray or not _is_valid(image[name]):
                setattr(image, name, value)
                filled[name] = None
    return list(filled)


def _is_valid(element: Any) -> bool:
    """Anonymising leaves such dates as 00000000."""
    if element.keyword == "PatientSex":
        return element.value in ("", "M", "F", "O")
    try:
        {"DA": DA, "TM": TM}.get(element.VR, str)(element.value)
    except ValueError:
        return False
    return True


def _even_out(images: Sequence[Any]) -> None:
    """Reading has checked the geometry. But highdicom allows no rounding, and would copy a wrong step."""
    for image in images:
        image.pop("SpacingBetweenSlices", None)
        for groups in image.get("SharedFunctionalGroupsSequence", ()):
            for measures in groups.get("PixelMeasuresSequence", ()):
                measures.pop("SpacingBetweenSlices", None)
        for name in ("ImageOrientationPatient", "PixelSpacing"):
            if name in images[0]:
                image[name] = images[0][name]


def _description(number: int, structure: Structure, version: str) -> Any:
    name = structure.title.replace("\\", "/").encode()[:_LONGEST_LABEL].decode(errors="ignore")
    description = highdicom.seg.SegmentDescription(
        *(number, name, _TISSUE, _TISSUE, "AUTOMATIC"),
        highdicom.AlgorithmIdentificationSequence("voxboost", _METHOD, version),
        display_color=highdicom.color.CIELabColor.from_rgb(*structure.colour),
    )
    description.SegmentDescription = f"label {structure.label}"
    return description
