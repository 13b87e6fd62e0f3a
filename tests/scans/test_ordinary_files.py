"""TIFF as common writers leave it, NRRD's encodings, and voxel sizes that are missing."""

import bz2
import gzip
import os
from pathlib import Path

import nibabel
import numpy
import pytest
import tifffile
from PIL import Image

from voxboost.scans import cases, formats

pytestmark = pytest.mark.filterwarnings("ignore")

VOXELS = numpy.random.default_rng(0).integers(0, 1000, (5, 6, 7)).astype("<u2")
RAW = VOXELS.tobytes()


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, **options):
    return formats.read([Path(name)], 10**6, **options)


def tiff(voxels=VOXELS, name="a.tif", **options):
    tifffile.imwrite(name, voxels, **options)
    return name


def by_page(voxels, vary=False, **options):
    with tifffile.TiffWriter("a.tif", imagej=options.pop("imagej", False)) as file:
        for k, plane in enumerate(voxels):
            file.write(plane, compression="zlib" if vary and k % 2 else None, **options)
    return "a.tif"


def by_pillow(voxels):
    first, *others = map(Image.fromarray, voxels)
    first.save("a.tif", save_all=True, append_images=others, compression="tiff_lzw")
    return "a.tif"


def with_thumbnail(voxels):
    tifffile.imwrite(tiff(voxels), numpy.zeros((2, 2), "u1"), append=True, subfiletype=1)
    return "a.tif"


STACKS = {
    "shaped": tiff,
    "with a spare axis": lambda voxels: tiff(voxels[None]),
    "plain": lambda voxels: tiff(voxels, metadata=None),
    "as colours": lambda voxels: tiff(voxels, photometric="rgb", planarconfig="separate"),
    "BigTIFF": lambda voxels: tiff(voxels, bigtiff=True, byteorder=">", compression="lzw", predictor=True),
    "tiled": lambda voxels: tiff(voxels, tile=(16, 16), compression="zstd"),
    "ImageJ, unlabelled": lambda voxels: tiff(voxels, imagej=True),
    "ImageJ, as time": lambda voxels: tiff(voxels, imagej=True, metadata={"axes": "TYX"}),
    "ImageJ, with one directory": lambda voxels: tiff(voxels, imagej=True, truncate=True, metadata={"axes": "ZYX"}),
    "ImageJ, by page": lambda voxels: by_page(voxels, imagej=True, contiguous=True),
    "OME, unlabelled": lambda voxels: tiff(voxels, ome=True),
    "by page": by_page,
    "by unlike pages": lambda voxels: by_page(voxels, vary=True, metadata=None),
    "Pillow": by_pillow,
    "with a thumbnail": with_thumbnail,
}


@pytest.mark.parametrize("slices", [3, 4, 5])
@pytest.mark.parametrize("form", STACKS)
def test_stacks(form, slices):
    scan = read(name := STACKS[form](VOXELS[:slices]))
    assert numpy.array_equal(scan.voxels, VOXELS[None, :slices]) and not scan.grid.has_voxel_size
    assert len(cases.plan([Path()], Path("out"), 1).cases) == 1
    Path(name).write_bytes(Path(name).read_bytes()[: os.path.getsize(name) * 2 // 5])
    with pytest.raises(ValueError, match=r"a\.tif: it is cut short"):
        read(name)


def test_true_channels_and_axes_that_nothing_tells_apart(segment):
    for options in (
        {"imagej": True, "metadata": {"mode": "composite"}},
        {"ome": True, "metadata": {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}}},
    ):
        assert read(tiff(VOXELS[:2], **options)).voxels.shape == (2, 1, 6, 7)
        assert "one picture" in segment("a.tif", "-o", "out")[1]
    assert "5 images channels, and they are taken as slices" in read(tiff(imagej=True)).notes[-1]
    twice = numpy.stack([VOXELS, VOXELS])
    assert "which axis is the slices" in segment(tiff(twice), "-o", "out")[1]
    assert "each time point" in segment(tiff(twice, imagej=True, metadata={"axes": "TZYX"}), "-o", "out")[1]
    assert "2 separate images" in segment(by_page(twice), "-o", "out")[1]


@pytest.mark.parametrize("unit", ["micron", "microns", "um", "\\u00B5m", "\\u03bcm", b"\xb5m", "µm".encode()])
def test_imagejs_microns(unit):
    escaped = isinstance(unit, str)
    described = {"axes": "ZYX", "spacing": 3, "unit": unit if escaped else "#" * len(unit)}
    path = Path(tiff(imagej=True, resolution=(2, 4), metadata=described))
    if not escaped:
        path.write_bytes(path.read_bytes().replace(b"unit=" + b"#" * len(unit), b"unit=" + unit))
    assert read(path).grid.spacing == pytest.approx((5e-4, 2.5e-4, 3e-3))


def nrrd(fields="", voxels=RAW, encoding="raw", name="a.nrrd"):
    header = f"NRRD0005\ntype: ushort\ndimension: 3\nsizes: 7 6 5\nendian: little\nencoding: {encoding}\n{fields}\n"
    Path(name).write_bytes(header.encode() + voxels)
    return name


def as_text(raw):
    return " ".join(map(str, numpy.frombuffer(raw, "<u2"))).encode()


ENCODINGS = {
    "raw": bytes,
    **dict.fromkeys(("gzip", "gz"), gzip.compress),
    **dict.fromkeys(("bzip2", "BZ2"), bz2.compress),
    **dict.fromkeys(("ascii", "text", "txt"), as_text),
    "hex": lambda raw: raw.hex("\n", 32).encode(),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_nrrd_encodings(encoding):
    pack = ENCODINGS[encoding]
    Path("list.data").write_bytes(b"a line\n" + pack(RAW))
    for k, plane in enumerate(VOXELS):
        Path(f"s{k}").write_bytes(pack(plane.tobytes()))
    listed = "data file: LIST\n" + "\n".join(f"s{k}" for k in range(5))
    for fields, voxels in (("", pack(RAW)), ("data file: list.data\nline skip: 1\n", b""), (listed, b"")):
        scan = read(nrrd(f"spacings: 1 2 3\n{fields}", voxels, encoding))
        assert (scan.voxels == VOXELS).all() and scan.grid.spacing == (1, 2, 3) and not scan.notes
    for short in (pack(RAW)[:-20], pack(RAW[:-20])):
        with pytest.raises(ValueError, match=r"a\.nrrd: it is cut short"):
            read(nrrd("", short, encoding))


def test_bzip2_skips_bytes_once_unpacked_and_other_encodings_are_named():
    for skip in (3, -1):
        assert (read(nrrd(f"byte skip: {skip}\n", bz2.compress(b"abc" + RAW), "bzip2")).voxels == VOXELS).all()
    with pytest.raises(ValueError, match='encoding "zrl"'):
        read(nrrd(encoding="zrl"))


def without_depth(kind, name, **codes):
    kind(VOXELS.T.astype("i2"), numpy.diag([0.5, 2, 3, 1])).to_filename(name)
    whole = Path(name).read_bytes()
    header = kind.header_class(whole[:348])
    header["pixdim"][3] = 0
    for field, code in codes.items():
        header[field] = code
    Path(name).write_bytes(header.binaryblock + whole[348:])
    return name


def metaimage():
    header = "NDims = 3\nDimSize = 7 6 5\nElementType = MET_USHORT\nBinaryData = True\nElementDataFile = LOCAL\n"
    Path("a.mha").write_bytes(header.encode() + RAW)
    return "a.mha"


def unplaced_mgh():
    whole = nibabel.MGHImage(VOXELS.T.astype("i2"), numpy.eye(4)).to_bytes()
    Path("a.mgh").write_bytes(whole[:28] + bytes(2) + whole[30:])
    return "a.mgh"


LACKING = {
    "TIFF": tiff,
    "ImageJ": lambda: tiff(imagej=True, resolution=(2, 0.5), metadata={"axes": "ZYX", "unit": "mm"}),
    "NRRD": nrrd,
    "NRRD with two": lambda: nrrd("spacings: 0.5 2 nan\n"),
    "NRRD in a space": lambda: nrrd("space: RAS\n"),
    "NRRD in pixels": lambda: nrrd('spacings: 1 1 1\nunits: "pixel" "pixel" "pixel"\n'),
    "MetaImage": metaimage,
    "NIfTI": lambda: without_depth(nibabel.Nifti1Image, "a.nii", sform_code=0, qform_code=1),
    "a pair": lambda: without_depth(nibabel.Nifti1Pair, "a.hdr", sform_code=0),
    "Analyze": lambda: without_depth(nibabel.AnalyzeImage, "a.hdr"),
    "MGH": unplaced_mgh,
}


@pytest.mark.parametrize("form", LACKING)
def test_a_missing_voxel_size_is_filled_in_and_reaches_the_labels(form):
    scan = read(name := LACKING[form]())
    assert not scan.grid.has_voxel_size and "--voxel-size" in scan.notes[-1]
    scan = read(name, voxel_size=(0.5, 2, 3))
    assert scan.grid.has_voxel_size and scan.grid.voxel_millilitres == pytest.approx(3e-3)
    assert not any("voxel" in note for note in scan.notes)
    for labels in ("b.nii", "b.nrrd", "b.tif"):
        formats.write_labels(Path(labels), VOXELS, scan.grid)
        back = read(labels)
        assert back.grid.spacing == pytest.approx((0.5, 2, 3)) and (back.voxels == VOXELS).all() and not back.notes


def test_a_size_is_asked_for_and_a_conflict_is_told(segment):
    assert "pass --voxel-size" in segment(tiff(), "-o", "out", "--spacing", "2")[1]
    assert segment("a.tif", "-o", "out", "--spacing", "2", "--voxel-size", "2")[0] == 0
    scan = read(nrrd("spacings: 1 2 3\n"), voxel_size=(1, 2, 4))
    assert scan.grid.spacing == (1, 2, 3) and "not the given 1×2×4" in scan.notes[0]
    scan = read(nrrd("spacings: 2 2 nan\n"), voxel_size=(3, 3, 3))
    assert scan.grid.spacing == (3, 3, 3) and "only 2×2×? mm" in scan.notes[0]
    scan = read(without_depth(nibabel.Nifti1Image, "a.nii"))
    assert scan.grid.has_voxel_size and "its sform's is used: 0.5×2×3" in scan.notes[0]


@pytest.mark.parametrize("shape", [(1, 6, 7), (3, 6, 7), (5, 6, 3), (5, 1, 1)])
@pytest.mark.parametrize("largest", [1, 300, 70000])
def test_tiff_labels_keep_their_shape(shape, largest):
    labels = numpy.full(shape, largest, "i4")
    formats.write_labels(Path("b.tif"), labels, read(nrrd("spacings: 1e-3 2e-3 3e-3\n")).grid)
    back = read("b.tif")
    assert numpy.array_equal(tifffile.imread("b.tif"), labels) and numpy.array_equal(back.voxels[0], labels)
    assert back.grid.spacing == pytest.approx((1e-3, 2e-3, 3e-3))


def test_pictures_are_only_for_models_that_were_trained_on_them(segment):
    Image.fromarray(VOXELS[0]).save("b.png")
    assert "not trained on pictures" in segment("b.png", "-o", "out")[1]
    assert "only the labels of a picture" in segment(tiff(), "-o", "c.png")[1]
    planned = cases.plan([Path()], Path("out"), 1)
    assert [case.labels.name for case in planned.cases] == ["a.nii.gz"] and not planned.notes
    (case,) = cases.plan([Path("b.png")], Path("b.tif"), 1, trained_on=".png").cases
    assert case.outputs["preview"] == Path("b.preview.png")


def ome_members(uuid="urn:uuid:a", pointers=False):
    """One slice in each file. With `pointers`, only the last has the metadata."""
    planes = "".join(
        f'<TiffData FirstZ="{k}" IFD="0"><UUID FileName="z{k}.ome.tif">{uuid}{k}</UUID></TiffData>' for k in range(5)
    )
    pixels = '<Pixels DimensionOrder="XYZCT" Type="uint16" SizeX="7" SizeY="6" SizeZ="5" SizeC="1" SizeT="1">'
    for k, plane in enumerate(VOXELS):
        is_pointer = pointers and k < 4
        body = '<BinaryOnly MetadataFile="z4.ome.tif"/>' if is_pointer else f"<Image>{pixels}{planes}</Pixels></Image>"
        described = f'<?xml version="1.0"?><OME UUID="{uuid}{k}">{body}</OME>'
        tiff(plane, f"z{k}.ome.tif", description=described, metadata=None)
    return [Path(f"z{k}.ome.tif") for k in range(5)]


@pytest.mark.parametrize("pointers", [False, True])
def test_a_stack_in_several_files_is_one_scan(pointers):
    members = ome_members(pointers=pointers)
    for inputs in [[Path()]] if pointers else [[Path()], members]:
        (case,) = cases.plan(inputs, Path("out"), 1).cases
        assert numpy.array_equal(read(case.files[0]).voxels[0], VOXELS)
        assert {each.resolve() for each in (*case.files, *formats.companions_of(case.files))} == {
            each.resolve() for each in members
        }
    assert "would be overwritten" in cases.plan(case.files, members[2], 1).failures[0]
    assert any("only part of a scan" in note for note in read(members[0]).notes) == pointers


@pytest.mark.parametrize("absent", [1, 4])
def test_an_absent_or_foreign_member_is_refused(absent, monkeypatch):
    foreign = ome_members("urn:uuid:b")[absent].read_bytes()
    members = ome_members()
    members[absent].write_bytes(foreign)
    with pytest.raises(ValueError, match="part of another scan"):
        read(members[0])
    members[absent].unlink()
    assert len(cases.plan([Path()], Path("out"), 1).cases) == 1
    with pytest.raises(ValueError, match=f"cannot read its other file 'z{absent}.ome.tif'"):
        read(members[0])
    monkeypatch.setattr(tifffile.logger(), "disabled", True)
    with pytest.raises(ValueError, match="lacks 1 of its 5"):
        read(members[0])


def test_unwritten_tiles_get_a_note():
    tiles = iter([numpy.ones((16, 16), "u1"), None] * 5)
    scan = read(tiff(tiles, shape=(5, 16, 32), dtype="u1", tile=(16, 16), compression="zlib"))
    assert scan.voxels.sum() == 5 * 256 and "5 of its tiles" in scan.notes[0]


SIGNED = {"cf": 0, "c0": -32768.0, "c1": 1.0, "vunit": "Gray Value"}


@pytest.mark.parametrize(
    ("kind", "described", "function"),
    [
        ("u2", SIGNED, lambda x: x - 32768),
        ("i2", SIGNED, lambda x: x),
        ("f4", SIGNED, lambda x: x),
        ("u2", SIGNED | {"cf": 1, "c0": 3, "c2": 0.5}, lambda x: 3 + x + x * x / 2),
        ("u1", SIGNED | {"c0": -100, "zeroclip": "true"}, lambda x: (x - 100).clip(0)),
        ("u2", SIGNED | {"cf": 20}, lambda x: x),
        ("u2", SIGNED | {"cf": 4}, lambda x: x),
    ],
)
def test_imagej_calibration(kind, described, function):
    stored = VOXELS.astype(kind)
    scan = read(tiff(stored, imagej=True, metadata={"axes": "ZYX", **described}))
    assert numpy.array_equal(scan.voxels[0], function(stored.astype(float)))
    assert any("is not applied" in note for note in scan.notes) == (described["cf"] == 4)


@pytest.mark.parametrize(
    "fields",
    [
        "",
        "spacings: .5 .25 nan\n",
        'spacings: 5 2 nan\nunits: "um" "um" "um"\n',
        'spacings: 1 1 1\nunits: "pixel" "pixel" "pixel"\n',
        "spacings: 1 1 1\n",
        'spacings: -5 2 3\nunits: "um" "um" "um"\n',
        "space: RAS\nspace directions: (1,0,0) (0,2,0) (0,0,3)\n",
    ],
)
def test_labels_claim_no_more_than_their_scan(fields):
    grid = read(nrrd(fields)).grid
    formats.write_labels(Path("b.nrrd"), VOXELS, grid)
    back = read("b.nrrd")
    assert (back.grid.is_oriented, back.grid.has_voxel_size) == (grid.is_oriented, grid.has_voxel_size)
    assert numpy.allclose(back.grid.affine, grid.affine) and numpy.array_equal(back.voxels[0], VOXELS)
    if not fields:
        formats.write_labels(Path("b.mha"), VOXELS, grid)
        assert not read("b.mha").grid.has_voxel_size and numpy.array_equal(read("b.mha").voxels[0], VOXELS)


def test_other_pictures_get_a_note_if_the_model_takes_pictures():
    for name in ("a.png", "b.JPG"):
        Image.new("L", (4, 4)).save(name)
    planned = cases.plan([Path()], Path("out"), 1, trained_on=".png")
    assert len(planned.cases) == 1 and "left out b.JPG" in planned.notes[0]
