"""What a DICOM file says about itself and each of its frames, classic and multi-frame alike."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy
import pydicom
from pydicom.filereader import read_partial
from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian

from voxboost.scans.scan import BadScan

_IMAGE_GROUP = 0x0028
_CLASS_TAG = 0x00080016
_ABSURD = 1e9  # no length in millimetres is this large, and arithmetic on larger numbers may overflow
# What may differ between frames in one place: the cause, then attributes with their functional groups.
_DIMENSIONS = {
    "echoes": [("EffectiveEchoTime", "MREchoSequence"), ("EchoTime", ""), ("EchoNumbers", "")],
    "image types, such as magnitude and phase": [("FrameType", "MRImageFrameTypeSequence"), ("ImageType", "")],
    "diffusion weightings": [("DiffusionBValue", "MRDiffusionSequence")],
    "phases or time points": [
        ("TemporalPositionIndex", "FrameContentSequence"),
        ("NominalCardiacTriggerDelayTime", "CardiacSynchronizationSequence"),
        *((name, "") for name in ("TemporalPositionIdentifier", "TriggerTime", "AcquisitionNumber")),
    ],
}


class Frame(NamedTuple):
    file: Path
    number: int  # within the file
    shape: tuple[int, int]  # rows and columns
    position: numpy.ndarray | None  # of the first pixel, in millimetres towards the left, posterior and head
    cosines: numpy.ndarray | None  # along a row, then down a column
    pixel_spacing: numpy.ndarray | None  # between rows, then between columns
    slope: float
    intercept: float
    dimensions: dict[str, str]  # its place along each of `_DIMENSIONS`

    @property
    def normal(self) -> numpy.ndarray:
        assert self.cosines is not None
        normal = numpy.cross(self.cosines[:3], self.cosines[3:])
        return normal / numpy.linalg.norm(normal)


def load(path: Path, with_pixels: bool = False) -> Any:
    """Vendors' private groups are slow to parse, and only a file of several frames has anything of use after them."""
    with open(path, "rb") as file:
        dataset: Any = None if with_pixels else read_partial(file, lambda tag, *_: tag.group > _IMAGE_GROUP, force=True)
        if dataset is None or "NumberOfFrames" in dataset:
            file.seek(0)
            dataset = pydicom.dcmread(file, stop_before_pixels=not with_pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:  # it was saved without the preamble
        is_implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian if is_implicit else ExplicitVRLittleEndian
    return dataset


def class_of(dataset: Any) -> UID:
    """A file that is cut within an identifier would seem to be of another class, so only a whole one counts."""
    own = dataset.get("SOPClassUID") if goes_past(dataset, _CLASS_TAG) else None
    return UID(str(own or (len(dataset) and dataset.file_meta.get("MediaStorageSOPClassUID")) or ""))


def goes_past(dataset: Any, tag: int) -> bool:
    return max(dataset.keys(), default=0) > tag


def other_object(dataset: Any) -> str | None:
    """What it is, if it is no part of a scan."""
    kind = class_of(dataset)
    if kind.name == kind:  # private or missing
        return None if "Rows" in dataset or not kind or kind.startswith("1.2.840.10008.") else "DICOM without an image"
    if not ("Image Storage" in kind.name or "Parametric Map" in kind.name) or kind.name.startswith("RT "):
        return kind.name.replace(" Storage", "")
    image_type = str(dataset.get("ImageType", "")).upper()
    if "SCREEN SAVE" in image_type:
        return "saved screen, such as a dose report"
    return "localiser" if "LOCALIZER" in image_type else None


def frames_of(path: Path, dataset: Any) -> list[Frame]:
    if not (dataset.get("Rows") and dataset.get("Columns")):
        raise BadScan(path, "it is cut short or damaged (its header ends before the image's size)")
    if "MOSAIC" in str(dataset.get("ImageType", "")):
        raise BadScan(path, "it is a mosaic of slices: convert it with dcm2niix")
    count, described = int(dataset.get("NumberOfFrames") or 1), dataset.get("PerFrameFunctionalGroupsSequence")
    shared = _first(dataset, "SharedFunctionalGroupsSequence")
    if described:
        if len(described) != count:
            raise BadScan(path, f"it has {count} frames but describes {len(described)}: a frame is missing")
        return [_frame(path, number, dataset, [groups, shared]) for number, groups in enumerate(described)]
    first = _frame(path, 0, dataset, [shared])
    return [first] if count == 1 else _evenly_stacked(first, count, dataset)


def _evenly_stacked(first: Frame, count: int, dataset: Any) -> list[Frame]:
    """Nuclear medicine places only the first frame."""
    step = _numbers(dataset.get("SpacingBetweenSlices"), 1)
    if step is None or first.position is None or first.cosines is None or count > first.file.stat().st_size:
        return [first._replace(position=None), first._replace(number=1, position=None)]
    offsets = numpy.outer(range(count), first.normal * step)
    return [first._replace(number=number, position=first.position + offset) for number, offset in enumerate(offsets)]


def _frame(path: Path, number: int, dataset: Any, groups: list[Any]) -> Frame:
    def value(name: str, group: str) -> Any:
        """The frame's own, or else the one that all frames share."""
        holders = [*(_first(each, group) for each in groups if group), dataset]
        holders.append(_first(dataset, "DetectorInformationSequence"))
        return next((holder.get(name) for holder in holders if holder.get(name) not in (None, "")), None)

    cosines = _numbers(value("ImageOrientationPatient", "PlaneOrientationSequence"), 6)
    if cosines is not None and numpy.linalg.norm(numpy.cross(cosines[:3], cosines[3:])) < 0.5:
        cosines = None
    spacing = _numbers(value("PixelSpacing", "PixelMeasuresSequence"), 2)
    slope, intercept = (
        value(name, "PixelValueTransformationSequence") for name in ("RescaleSlope", "RescaleIntercept")
    )
    return Frame(
        path,
        number,
        (int(dataset.Rows), int(dataset.Columns)),
        _numbers(value("ImagePositionPatient", "PlanePositionSequence"), 3),
        cosines,
        spacing if spacing is not None and spacing.min() > 0 else None,
        1.0 if slope is None else float(slope),
        0.0 if intercept is None else float(intercept),
        {cause: str([value(*each) for each in attributes]) for cause, attributes in _DIMENSIONS.items()},
    )


def _first(dataset: Any, sequence: str) -> Any:
    return items[0] if (items := dataset.get(sequence)) else {}


def _numbers(value: Any, count: int) -> numpy.ndarray | None:
    try:
        numbers = numpy.array(value, float).reshape(count)
    except (TypeError, ValueError):
        return None
    return numbers if (numpy.abs(numbers) < _ABSURD).all() else None
