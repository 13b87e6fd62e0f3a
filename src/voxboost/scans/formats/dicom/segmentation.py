"""Writes DICOM SEG, through highdicom. Each frame refers to the image that it labels."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import highdicom
import numpy
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid
from pydicom.valuerep import DA, TM

from voxboost.scans.formats.dicom import headers, stacked, terminology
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
    filled = _fill_in(images, source)
    _even_out(images, frames, grid)
    present = [each for each in structures if each.voxels] or [*structures[:1]] or [Structure(1, "", 0, 0.0)]
    names = [each.name for each in (*structures, *present)]
    codings = dict(zip(names, terminology.codings(names), strict=True))
    segmentation = highdicom.seg.Segmentation(
        images,
        _as_the_source_has_them(_numbered(labels, present), frames, images),
        "BINARY",
        [_description(number, each, codings[each.name], version) for number, each in enumerate(present, 1)],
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


def _fill_in(images: Sequence[Any], source: Series) -> list[str]:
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


def _even_out(images: Sequence[Any], frames: Sequence[Frame], grid: Grid) -> None:
    """Gives the images the geometry that reading has checked, since highdicom copies theirs and allows no rounding.

    Readers take a frame's depth from its thickness or from its spacing, so both are the distance between the planes.
    With a gantry tilt that is less than the table's step, and the source's slices may be thicker or thinner.
    """
    first = frames[0]
    assert first.cosines is not None and first.pixel_spacing is not None
    (depth,) = _decimals([abs(numpy.linalg.det(grid.affine[:3, :3])) / (grid.spacing[0] * grid.spacing[1])])
    measures = {"PixelSpacing": _decimals(first.pixel_spacing), "SliceThickness": depth, "SpacingBetweenSlices": depth}
    orientation = {"ImageOrientationPatient": _decimals(first.cosines)}
    if len(images) > 1:
        for image in images:
            image.update({**measures, **orientation})
        return
    (image,) = images
    places = [_item(ImagePositionPatient=_decimals(each.position)) for each in headers.frames_of(first.file, image)]
    image.PerFrameFunctionalGroupsSequence = [_item(PlanePositionSequence=[each]) for each in places]
    image.SharedFunctionalGroupsSequence = [
        _item(PixelMeasuresSequence=[_item(**measures)], PlaneOrientationSequence=[_item(**orientation)])
    ]


def _decimals(numbers: Any) -> list[str]:
    """DICOM allows 16 characters for each."""
    return [f"{number:.9g}" for number in numbers]


def _item(**fields: Any) -> Dataset:
    item = Dataset()
    item.update(fields)  # type: ignore[arg-type]
    return item


def _description(number: int, structure: Structure, coding: terminology.Coding, version: str) -> Any:
    name = structure.title.replace("\\", "/").encode()[:_LONGEST_LABEL].decode(errors="ignore")
    description = highdicom.seg.SegmentDescription(
        *(number, name, coding.category, coding.type, "AUTOMATIC"),
        highdicom.AlgorithmIdentificationSequence("voxboost", _METHOD, version),
        anatomic_regions=[coding.region] if coding.region else None,
        display_color=highdicom.color.CIELabColor.from_rgb(*structure.colour),
    )
    description.SegmentDescription = f"label {structure.label}"
    if coding.side:
        side = [highdicom.sr.CodedConcept.from_code(coding.side)]
        if coding.region:
            description.AnatomicRegionSequence[0].AnatomicRegionModifierSequence = side
        else:
            description.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = side
    return description
