"""What a header says of its units and of where its voxels are."""

import csv
import gzip
import zlib
from pathlib import Path

import nibabel
import numpy
import pytest

from voxboost.scans import formats

pytestmark = pytest.mark.filterwarnings("ignore")

VOXELS = numpy.random.default_rng(0).integers(0, 1000, (4, 5, 6)).astype("<i2")
VOXELS[0, 0, 0] = 0  # right after a NIfTI header, anything else announces an extension
NAMES = "".join(f"s{k}.raw\n" for k in range(4))
SPACE = "space: RAS\nspace directions: (1,0,0) (0,1,0) (0,0,1)\n"
PACKED = "CompressedData = True\n"


def meta(named="LOCAL\n", fields="", voxels=b"", name="a.mha"):
    header = f"NDims = 3\nDimSize = 6 5 4\nElementType = MET_SHORT\nBinaryData = True\n{fields}ElementDataFile = "
    Path(name).write_bytes((header + named).encode() + voxels)
    return name


def nrrd(fields, voxels=b"", encoding="raw", sizes="6 5 4"):
    header = f"NRRD0005\ntype: short\ndimension: {len(sizes.split())}\nsizes: {sizes}\nendian: little\n"
    Path("a.nrrd").write_bytes(f"{header}encoding: {encoding}\n{fields}".encode() + voxels)
    return "a.nrrd"


def read(name):
    return formats.read([Path(name)], 1000)


def write_slices(pack=bytes):
    for k, plane in enumerate(VOXELS):
        Path(f"s{k}.raw").write_bytes(pack(plane.tobytes()))


SLICED = {
    "MetaImage list": (lambda: meta(f"LIST\n{NAMES}"), bytes),
    "MetaImage pattern": (lambda: meta("s%d.raw 0 3 1\n"), bytes),
    "packed MetaImage": (lambda: meta("s%d.raw 0\n", PACKED, name="a.mhd"), zlib.compress),
    "NRRD list": (lambda: nrrd(f"data file: LIST\n{NAMES}"), bytes),
    "packed NRRD": (lambda: nrrd("data file: s%d.raw 0 3 1 2\n", encoding="gzip"), gzip.compress),
}


@pytest.mark.parametrize("form", SLICED)
def test_a_file_for_each_slice_is_checked_and_covered_by_the_receipt(form, segment):
    make, pack = SLICED[form]
    write_slices(pack)
    name = make()
    assert (read(name).voxels == VOXELS).all()
    assert segment(name, "-o", "out")[0] == 0 and "skipping" in segment(name, "-o", "out")[1]
    Path("s2.raw").write_bytes(Path("s2.raw").read_bytes()[:-2])
    status, said = segment(name, "-o", "out")
    assert status == 1 and "cut short" in said


@pytest.mark.parametrize(
    ("named", "cause"),
    [
        ("LIST\ns0.raw\n", "needs 4 data files"),
        ("s%d.raw 0 2 1\n", "needs 4 data files"),
        ("s%d.raw 1 999999999999 1\n", "cannot open s4.raw"),
        ("s%d.raw 0 3\n", "positive step"),
        (f"LIST\n{NAMES.strip()}", "line break"),
        ("LIST 3D\ns0.raw\n", "cannot read its LIST 3D"),
    ],
)
def test_lists_that_itk_would_misread(named, cause, segment):
    write_slices()
    status, said = segment(meta(named), "-o", "out")
    assert status == 1 and cause in said


@pytest.mark.parametrize(
    "make",
    [
        lambda: meta("whole.raw\n"),
        lambda: nrrd("data file: whole.raw\n"),
        lambda: meta("Local\n", voxels=VOXELS.tobytes(), name="a.mhd"),
        lambda: meta("packed.raw\n", name="a.mhd"),
        lambda: meta("packed.raw.gz\n", PACKED),
    ],
)
def test_voxels_are_found_where_itk_finds_them(make, segment):
    Path("whole.raw").write_bytes(VOXELS.tobytes())
    Path("packed.raw.gz").write_bytes(gzip.compress(VOXELS.tobytes()))
    assert (read(make()).voxels == VOXELS).all()


def test_a_compressed_size_that_is_too_small(segment):
    status, said = segment(meta("LOCAL\n", f"{PACKED}CompressedDataSize = 99\n", zlib.compress(VOXELS)), "-o", "out")
    assert status == 1 and "CompressedDataSize is 99" in said


def with_unit(kind, unit):
    if kind == "mha":
        return meta(fields=f"ElementSpacing = 1 1 1\nDistanceUnits = {unit}\n", voxels=VOXELS.tobytes())
    return nrrd(f'{SPACE}space units: "{unit}" "{unit}" "{unit}"\n\n', VOXELS.tobytes())


@pytest.mark.parametrize(
    ("kind", "unit", "millimetres"),
    [("nrrd", "in", 25.4), ("nrrd", "angstroms", 1e-7), ("nrrd", "pixel", 1), ("mha", "um", 1e-3), ("mha", "cm", 10)],
)
def test_units_count_and_the_labels_keep_them(kind, unit, millimetres, segment):
    status, said = segment(with_unit(kind, unit), "-o", "out")
    assert status == 0 and (f'"{unit}" is unknown' in said) == (unit == "pixel")
    with open("out/a.csv") as file:
        (row,) = csv.DictReader(file)
    expected = pytest.approx((VOXELS > 500).sum() / 1000 * millimetres**3, rel=1e-5, abs=0)
    assert row["millilitres"] == "" if unit == "pixel" else float(row["millilitres"]) == expected
    assert unit.encode() in Path(f"out/a.{kind}").read_bytes()
    other = {"nrrd": "b.mha", "mha": "b.nrrd"}[kind]
    assert segment(f"a.{kind}", "-o", other)[0] == 0 and read(other).grid.unit == 1
    for labels in (f"out/a.{kind}", other):
        assert read(labels).grid.spacing == pytest.approx([millimetres] * 3)


def test_only_the_grids_axes_must_share_a_unit(segment):
    status, said = segment(nrrd(f'{SPACE}space units: "um" "um" "mm"\n\n', VOXELS.tobytes()), "-o", "out")
    assert status == 1 and "different units (um, um, mm)" in said
    fields = 'kinds: list domain domain domain\nspacings: nan 1 1 1\nunits: "ms" "cm" "cm" "cm"\n\n'
    assert read(nrrd(fields, VOXELS.tobytes(), sizes="2 3 5 4")).grid.spacing == (10, 10, 10)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("gap", [0, 4])
def test_a_nifti_file_that_states_no_offset(gap, pack, segment):
    image = nibabel.Nifti1Image(VOXELS.T, numpy.eye(4))
    image.header.set_slope_inter(2, 1)
    whole = image.to_bytes()
    Path("a.nii").write_bytes(pack(whole[:108] + bytes(4) + whole[112 : 348 + gap] + whole[352:]))
    scan = read("a.nii")
    assert (scan.voxels == VOXELS * 2 + 1).all() and "vox_offset" in scan.notes[0]
