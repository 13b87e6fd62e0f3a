"""One phantom, written as DICOM in many ways. Its labels are right, or the cause is named."""

import csv
import os
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import nibabel
import numpy
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import Dataset, encaps, uid
from scipy.spatial.transform import Rotation
from support import REAL_DATA

from voxboost.scans import cases, formats
from voxboost.scans.formats.dicom import listing, segmentation
from voxboost.scans.structures import Structure

pytestmark = pytest.mark.filterwarnings("ignore")

PHANTOM = numpy.full((12, 18, 20), 200.0)  # [slices, rows, columns], with no symmetry
PHANTOM[1:7, 2:9, 3:16] = PHANTOM[6:12, 8:12, 3:6] = 800


@dataclass(frozen=True)
class Slice:
    values: numpy.ndarray
    position: numpy.ndarray
    cosines: numpy.ndarray
    spacing: tuple | None
    slope: float = 1
    intercept: float = 0
    echo: int = 1

    def points(self):
        """Where the header puts the pixels over 500, towards the left, posterior and head."""
        rows, columns = numpy.nonzero(self.values > 500)
        along, down = self.cosines[:3] * self.spacing[1], self.cosines[3:] * self.spacing[0]
        return self.position + numpy.outer(columns, along) + numpy.outer(rows, down)


def stack(rotation=None, step=2.0, tilt=0.0, spacing=(0.8, 0.6)):
    along, down, normal = numpy.eye(3) if rotation is None else rotation.as_matrix()
    stride = step * (normal + tilt * down)
    return [Slice(plane, k * stride - 50, numpy.r_[along, down], spacing) for k, plane in enumerate(PHANTOM)]


def item(**fields):
    made = Dataset()
    made.update({name: value for name, value in fields.items() if value is not None})
    return made


def groups_of(one):
    return {
        "PlanePositionSequence": {"ImagePositionPatient": one.position.round(3).tolist()},
        "PlaneOrientationSequence": {"ImageOrientationPatient": one.cosines.round(6).tolist()},
        "PixelMeasuresSequence": {"PixelSpacing": one.spacing and list(one.spacing)},
        "PixelValueTransformationSequence": {"RescaleSlope": one.slope, "RescaleIntercept": one.intercept},
        "MREchoSequence": {"EffectiveEchoTime": 5.0 * one.echo},
    }


def save(path, slices, syntax=None, photometric="MONOCHROME2", **fields):
    """A classic file for one slice, and an enhanced one for several."""
    dataset = item(SeriesInstanceUID="2.25.1", SOPClassUID=uid.CTImageStorage)
    stored = numpy.array([(one.values - one.intercept) / one.slope for one in slices]).astype("i2")
    dataset.set_pixel_data(stored if len(slices) > 1 else stored[0], photometric, 16)
    described = list(map(groups_of, slices))
    if len(slices) == 1:
        for group in described[0].values():
            dataset.update(item(**group))
    else:
        shared = [name for name in described[0] if all(each[name] == described[0][name] for each in described)]
        dataset.SOPClassUID = uid.EnhancedCTImageStorage
        dataset.SharedFunctionalGroupsSequence = [item(**{name: [item(**described[0][name])] for name in shared})]
        dataset.PerFrameFunctionalGroupsSequence = [
            item(**{name: [item(**group)] for name, group in each.items() if name not in shared}) for each in described
        ]
    dataset.update(fields)
    if syntax:
        dataset.compress(syntax)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def classic(slices, folder="scan", **options):
    for k, one in enumerate(slices):
        save(f"{folder}/{k:02}.dcm", [one], **options)
    return folder


def edited(slices, k, **changes):
    return [replace(one, **changes) if place == k else one for place, one in enumerate(slices)]


def drifting(slices, rng):
    """Each gap is within a tenth of the mean, yet the middle slice lies over a third of a step off."""
    step = slices[1].position - slices[0].position
    return [replace(one, position=one.position + step * 0.08 * min(k, 11 - k)) for k, one in enumerate(slices)]


def askew(slices, rng):
    turn = Rotation.from_rotvec(0.2 * slices[0].cosines[:3])
    return edited(slices, rng.integers(12), cosines=turn.apply(slices[0].cosines.reshape(2, 3)).ravel())


FAULTS = {
    "some are missing": lambda slices, rng: numpy.delete(slices, rng.integers(1, 11)).tolist(),
    "echoes": lambda slices, rng: [*slices, *(replace(one, echo=2) for one in slices)],
    "drift": drifting,
    "orientation": askew,
    "pixel spacing (PixelSpacing) is missing": lambda slices, rng: edited(slices, rng.integers(12), spacing=None),
    "differ in pixel spacing": lambda slices, rng: edited(slices, rng.integers(12), spacing=(1.3, 1.3)),
}


def labelled_points(path):
    """As ITK reads the file, or nibabel if it is NIfTI."""
    if path.endswith(".nii.gz"):
        image = nibabel.load(path)
        return nibabel.affines.apply_affine(image.affine, numpy.argwhere(image.get_fdata().T)[:, ::-1]) * [-1, -1, 1]
    image = sitk.ReadImage(path)
    indices = numpy.argwhere(sitk.GetArrayFromImage(image))[:, ::-1].tolist()
    return numpy.array(list(map(image.TransformIndexToPhysicalPoint, indices)))


def assert_in_place(path, slices, tolerance):
    expected, found = numpy.concatenate([one.points() for one in slices]), labelled_points(path)
    assert found.shape == expected.shape
    assert numpy.linalg.norm(found - expected, axis=1).max() <= tolerance


@pytest.mark.parametrize("seed", range(48))
def test_random_dicom_is_right_or_its_fault_is_named(seed, segment):
    rng = numpy.random.default_rng(seed)
    step, tilt, spacing = rng.uniform(0.7, 3), rng.choice([0, 0, 0.3, -0.1]), tuple(rng.uniform(0.5, 1.2, 2).round(4))
    slices = stack(Rotation.random(random_state=seed) if rng.random() < 0.7 else None, step, tilt, spacing)
    if rng.random() < 0.5:
        slices = [replace(one, slope=rng.choice([0.25, 1, 4]), intercept=rng.choice([0, -1024])) for one in slices]
    cause = list(FAULTS)[seed // 2 % len(FAULTS)] if seed % 2 else None
    shuffled = rng.permutation(FAULTS[cause](slices, rng) if cause else slices)
    options = {"syntax": rng.choice([None, uid.RLELossless]), "photometric": f"MONOCHROME{rng.integers(1, 3)}"}
    for number, part in enumerate(numpy.array_split(shuffled, rng.choice([1, 3, len(shuffled)]))):
        save(f"scan/IM{number}", part, **options)
    output = rng.choice(["labels.nii.gz", "labels.nrrd", "labels.mha"]).item()
    status, said = segment("scan", "-o", output)
    if cause:
        assert status == 1 and cause in said and "damaged" not in said and not os.path.exists(output)
        return
    assert status == 0, said
    assert_in_place(output, slices, step / 10)
    with open("labels.csv") as file:
        (row,) = csv.DictReader(file)
    assert float(row["millilitres"]) == pytest.approx((PHANTOM > 500).sum() * step * numpy.prod(spacing) / 1000, 1e-3)
    if output.endswith(".gz"):
        image = nibabel.load(output)
        assert ("tilted" in said) == bool(tilt) == (image.header["qform_code"] == 0)
        if not tilt:
            numpy.testing.assert_allclose(image.get_qform(), image.get_sform(), atol=1e-2)
            sitk.WriteImage(sitk.ReadImage(output), "by_itk.nrrd")
            assert_in_place("by_itk.nrrd", slices, step / 10)


def test_what_is_no_part_of_the_scan_is_left_out_with_a_note(segment):
    slices, across = stack(), stack(Rotation.from_euler("x", 90, degrees=True))
    classic(slices)
    save("scan/topogram.dcm", across[:1], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    save("scan/planning.dcm", across[:1])
    save("scan/dose.dcm", slices, SOPClassUID=uid.RTDoseStorage, SeriesInstanceUID="2.25.2")
    save("scan/report.dcm", slices[:1], SOPClassUID=uid.XRayRadiationDoseSRStorage, SeriesInstanceUID="2.25.3")
    save("scan/survey.dcm", [*slices[:3], *across[:3]], SeriesInstanceUID="2.25.4")
    shutil.copy("scan/03.dcm", "scan/03_copy.dcm")
    Path("scan/empty.dcm").touch()
    Path("scan/notes.txt").write_text("seen")
    status, said = segment("scan", "-o", "labels.nii.gz")
    assert status == 0
    assert all(name in said for name in ("topogram", "planning", "dose.", "report", "survey", "copy", "empty", "notes"))
    assert_in_place("labels.nii.gz", slices, 0.01)


def test_files_without_a_preamble(segment):
    for path in Path(classic(stack())).iterdir():
        dataset = Dataset(pydicom.dcmread(path))
        pydicom.dcmwrite(path, dataset, implicit_vr=True)
        assert b"DICM" not in path.read_bytes()
    assert segment("scan", "-o", "labels.nii.gz")[0] == 0
    assert_in_place("labels.nii.gz", stack(), 0.01)


def as_lossless_jpeg(folder):
    for path in Path(folder).iterdir():
        reader, writer = sitk.ImageFileReader(), sitk.ImageFileWriter()
        reader.SetFileName(str(path))
        writer.KeepOriginalImageUIDOn()
        writer.SetFileName(str(path))
        writer.UseCompressionOn()
        writer.SetCompressor("JPEG")
        writer.Execute(reader.Execute())
        assert "JPEG Lossless" in pydicom.dcmread(path).file_meta.TransferSyntaxUID.name
    return folder


def test_lossless_jpeg(segment):
    assert segment(as_lossless_jpeg(classic(stack())), "-o", "labels.nii.gz")[0] == 0
    assert_in_place("labels.nii.gz", stack(), 0.01)


@pytest.mark.parametrize(
    "damage",
    [
        lambda frame: frame.replace(b"\xff\xc4", b"\x00\xc4", 1),
        lambda frame: frame[:4] + bytes(26) + frame[30:],
        lambda frame: frame[:-30] + b"\xff\xd9",
    ],
    ids=["the decoder crashes", "it fails", "it only complains"],
)
def test_a_damaged_jpeg_costs_one_line(damage, segment):
    dataset = pydicom.dcmread(as_lossless_jpeg(classic(stack()[:4], "bad")) + "/02.dcm")
    dataset.PixelData = encaps.encapsulate([damage(next(encaps.generate_frames(dataset.PixelData)))])
    dataset.save_as("bad/02.dcm")
    status, said = segment("bad", classic(stack()), "-o", "out")
    (line,) = (line for line in said.splitlines() if "damaged" in line)
    assert status == 1 and "02.dcm" in line and [path.name for path in Path("out").glob("*.gz")] == ["scan.nii.gz"]


def test_rle_that_claims_more_than_it_can_hold(segment):
    for path in Path(classic(stack()[:2], syntax=uid.RLELossless)).iterdir():
        dataset = pydicom.dcmread(path)
        dataset.Rows = dataset.Columns = 10000
        dataset.save_as(path)
    status, said = segment("scan", "-o", "out")
    assert status == 1 and "claims 200,000,000 bytes" in said


def test_a_cut_slice_stays_in_its_series_wherever_it_is_cut(tmp_path):
    classic(stack()[:3], tmp_path)
    for k, one in enumerate(stack()[:2]):
        save(tmp_path / f"other{k}.dcm", [one], SeriesInstanceUID="2.25.2")
    last = tmp_path / "02.dcm"
    whole = last.read_bytes()
    for kept in range(132, len(whole) - PHANTOM[0].size * 2):
        last.write_bytes(whole[:kept])
        series = listing.sort_into_series(sorted(tmp_path.iterdir())).series
        assert last in series["2.25.1"].files, kept
    last.write_bytes(whole[: whole.index(b"\x28\x00\x10\x00")])  # where Rows begins
    assert last not in listing.sort_into_series(sorted(tmp_path.iterdir())).series["2.25.2"].files


def test_dose_screens_and_binary_strays_are_left_out(segment):
    slices, unplaced = stack(), {"ImagePositionPatient": None, "ImageOrientationPatient": None}
    classic(slices)
    save("scan/capture.dcm", slices[:1], SOPClassUID=uid.SecondaryCaptureImageStorage, **unplaced)
    for k in range(2):
        kind = ["DERIVED", "SECONDARY", "SCREEN SAVE"]
        save(f"scan/screen{k}.dcm", slices[:1], SeriesInstanceUID="2.25.2", ImageType=kind, **unplaced)
    numpy.array([2, 5, 7, 9], "<i4").tofile("scan/two.bin")
    numpy.array([8, 4, 1, 2, 3], "<i4").tofile("scan/eight.bin")
    status, said = segment("scan", "-o", "labels.nii.gz")
    assert status == 0 and all(name in said for name in ("capture", "screen0", "screen1", "two.bin", "eight.bin"))
    assert_in_place("labels.nii.gz", slices, 0.01)


def test_absurd_cosines_fail_only_their_series(segment):
    classic(stack())
    for k, cosines in enumerate([["1e200", 0, 0, 0, "1e200", 0], [1, 0, 0, 0, 1, 0]]):
        save(f"scan/b{k}.dcm", [stack()[k]], SeriesInstanceUID="2.25.2", ImageOrientationPatient=cosines)
    status, said = segment("scan", "-o", "out")
    assert status == 1 and "b0.dcm, or is invalid" in said and os.path.exists("out/scan_2.25.1.nii.gz")


@pytest.mark.parametrize("kept", [140, 300, 500, -100])
def test_a_last_slice_that_is_cut_short_does_not_shorten_the_scan(kept, segment):
    path = Path(classic(stack()), "11.dcm")
    path.write_bytes(path.read_bytes()[:kept])
    status, said = segment("scan", "-o", "out")
    assert status == 1 and "cut short" in said and os.listdir("out") == []


def test_tiny_files_that_claim_much(segment):
    status, said = segment(classic(stack(), Rows=10000, Columns=10000), "-o", "out")
    assert status == 1 and "claims 200,000,000 bytes" in said


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason="needs the shared real data")
def test_a_real_ct_reads_as_pydicom_reads_it(tmp_path):
    folder = REAL_DATA / "ct" / "dicom"
    files = sorted(map(pydicom.dcmread, folder.iterdir()), key=lambda each: each.ImagePositionPatient[2])
    (case,) = cases.plan([folder], tmp_path, 1).cases
    scan = formats.read(case.sources, 10**9)
    assert (scan.voxels[0] == [pydicom.pixels.apply_modality_lut(each.pixel_array, each) for each in files]).all()
    corners = nibabel.affines.apply_affine(scan.grid.affine, [(0, 0, k) for k in range(len(files))]) * [-1, -1, 1]
    numpy.testing.assert_allclose(corners, [each.ImagePositionPatient for each in files], atol=1e-6)
    assert scan.grid.spacing[:2] == tuple(files[0].PixelSpacing) and scan.grid.orientation == "LPS"


@pytest.mark.parametrize("kind", ["classic", "enhanced", "anonymised", "empty"])
def test_dicom_seg_labels_the_frames_that_it_refers_to(kind, segment):
    """It is read back bit by bit, and not by the library that wrote it."""
    slices = stack(Rotation.from_rotvec([0.3, -0.2, 0.5]))
    slices = [
        replace(slices[k], values=slices[k].values * (kind != "empty"))
        for k in numpy.random.default_rng(0).permutation(12)
    ]
    known = (
        {}
        if kind == "anonymised"
        else {"PatientName": "Müller^Jo", "SpecificCharacterSet": "ISO_IR 100", "StudyInstanceUID": "2.25.7"}
    )
    save("scan/all.dcm", slices, **known) if kind == "enhanced" else classic(slices, **known)
    status, said = segment("scan", "-o", "seg.dcm")
    assert status == 0 and "were filled in" in said and ("StudyInstanceUID" in said) == (kind == "anonymised")
    seg, files = (
        pydicom.dcmread("seg.dcm"),
        [pydicom.dcmread(path).SOPInstanceUID for path in sorted(Path("scan").iterdir())],
    )
    bits = numpy.unpackbits(numpy.frombuffer(seg.PixelData, "u1"), bitorder="little")
    found = numpy.zeros(PHANTOM.shape)
    for number, frame in enumerate(seg.PerFrameFunctionalGroupsSequence):
        source = frame.DerivationImageSequence[0].SourceImageSequence[0]
        k = files.index(source.ReferencedSOPInstanceUID) + source.get("ReferencedFrameNumber", 1) - 1
        found[k] = bits[number * 360 : (number + 1) * 360].reshape(18, 20)
        assert numpy.allclose(frame.PlanePositionSequence[0].ImagePositionPatient, slices[k].position, atol=0.01)
    assert (found == [one.values > 500 for one in slices]).all() and seg.PatientName == known.get("PatientName", "")


def test_dicom_seg_of_a_carelessly_anonymised_series(segment):
    for k, one in enumerate(stack()):
        careless = {"PatientBirthDate": "00000000", "PatientSex": "U", "StudyDate": "ANON", "SpacingBetweenSlices": 5}
        one = replace(one, cosines=numpy.r_[one.cosines[:5], k * 1e-6])
        save(f"scan/{k}.dcm", [one], FrameOfReferenceUID=f"2.25.{k + 1}", **careless)
    status, said = segment("scan", "-o", "seg.dcm")
    assert status == 0 and all(name in said for name in ("PatientBirthDate", "PatientSex", "FrameOfReferenceUID"))
    seg = pydicom.dcmread("seg.dcm")
    assert seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices == 2
    assert seg.pixel_array.sum() == (PHANTOM > 500).sum() and not seg.PatientSex


def nuclear(slices):
    """It has no functional groups, and places only its first frame."""
    save("scan/all.dcm", slices, SOPClassUID=uid.NuclearMedicineImageStorage)
    dataset, first = pydicom.dcmread("scan/all.dcm"), groups_of(slices[0])
    del dataset.SharedFunctionalGroupsSequence, dataset.PerFrameFunctionalGroupsSequence
    dataset.DetectorInformationSequence = [item(**first["PlanePositionSequence"], **first["PlaneOrientationSequence"])]
    dataset.update({**first["PixelMeasuresSequence"], "SpacingBetweenSlices": 2, "SliceThickness": 5})
    dataset.save_as("scan/all.dcm")


def unshared(slices):
    """Each frame has its own rounding, and a localiser lies across them."""
    slices = [replace(one, spacing=(0.8, 0.6 + k * 1e-6)) for k, one in enumerate(slices)]
    save("scan/all.dcm", [*stack(Rotation.from_euler("x", 90, degrees=True))[3:4], *slices])


@pytest.mark.parametrize(
    ("write", "tilt"),
    [
        (classic, 0.31),
        (lambda slices: classic(slices, SliceThickness=2.094, SpacingBetweenSlices=2.094), 0.31),
        (lambda slices: classic(slices, SliceThickness=5), 0),
        (lambda slices: classic(slices, SliceThickness=1), 0),
        (lambda slices: save("scan/all.dcm", slices[::-1]), -0.31),
        (unshared, 0.31),
        (nuclear, 0),
    ],
    ids=["tilted", "with the table's step", "overlapping", "gapped", "enhanced", "unshared", "nuclear"],
)
def test_dicom_seg_has_the_volume_of_the_table(write, tilt, segment):
    slices = stack(Rotation.from_rotvec([0.3, -0.2, 0.5]), tilt=tilt)
    write(slices)
    status, said = segment("scan", "-o", "seg.dcm")
    assert status == 0, said
    seg = pydicom.dcmread("seg.dcm")
    (measures,) = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence
    with open("seg.csv") as file:
        (row,) = csv.DictReader(file)
    for depth in (measures.SliceThickness, measures.SpacingBetweenSlices):
        millilitres = seg.pixel_array.sum() * numpy.prod(measures.PixelSpacing) * depth / 1000
        assert millilitres == pytest.approx(float(row["millilitres"]), 1e-3) and depth == pytest.approx(2, 1e-3)
    for frame, pixels in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        place = frame.PlanePositionSequence[0].ImagePositionPatient
        (source,) = (one for one in slices if numpy.allclose(one.position, place, atol=0.01))
        assert (pixels == (source.values > 500)).all()


def test_dicom_seg_carries_codes(tmp_path):
    names = ["Left Kidney", "kidney_cyst_right", "liver", "rest of kidney"]
    (case,) = cases.plan([classic(stack(), tmp_path / "scan")], tmp_path / "out", 1).cases
    labels = numpy.arange(PHANTOM.size, dtype="u1").reshape(PHANTOM.shape) % 5
    structures = [Structure(label, name, 1, 1.0) for label, name in enumerate(names, 1)]
    segmentation.write(tmp_path / "seg.dcm", labels, case.sources[0], structures, "1")
    found = [
        [each.value for each in one.iterall() if each.keyword == "CodeValue" and each.value != "123110"]
        for one in pydicom.dcmread(tmp_path / "seg.dcm").SegmentSequence
    ]
    assert found == [
        ["91723000", "64033007", "7771000"],
        ["64033007", "24028007", "49755003", "367643001"],
        ["91723000", "10200004"],
        ["85756007", "85756007"],
    ]
    if shutil.which("dciodvfy"):
        said = subprocess.run(["dciodvfy", tmp_path / "seg.dcm"], capture_output=True, text=True).stderr
        assert "Segmentation" in said and not [line for line in said.splitlines() if line.startswith("Error")], said


def test_a_series_in_a_hidden_folder_is_left_out(segment):
    for folder in ("scan/kept", "scan/.trash"):
        save(f"{folder}/all.dcm", stack())
    assert "(hidden)" in segment("scan", "-o", "out")[1]
    assert [path.name for path in Path("out").glob("*.nii.gz")] == ["kept.nii.gz"]
