"""What the command reads block by block, and what it writes."""

import csv
import json
import os
from pathlib import Path

import h5py
import mrcfile
import nibabel
import numpy
import pytest
import tifffile
import zarr
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader
from ome_zarr_models import v04, v05
from volumes import network, result, voxels, write_ome

import voxboost
from voxboost.scans.large import flat_output, pyramid, routing
from voxboost.scans.stores import read_ahead

pytestmark = pytest.mark.filterwarnings("ignore")
VOXELS = voxels(20, 33, 26)


def labels_of(values=VOXELS, model="build", patch=16, **options):
    return voxboost.segment(network(model), values, patch, **options).numpy()


def table(path="out.csv"):
    with open(path, encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_ome_zarr_labels_are_valid_and_lie_on_their_image(version, segment, monkeypatch):
    monkeypatch.setattr(pyramid, "_COARSEST", 8)
    write_ome("in.ome.zarr", VOXELS[None, None], "tczyx", version=version, shift=[0, 0, 10, 20, 30])
    Path("names.json").write_text('{"1": "nucleus", "2": "<cell>"}')
    status, text = segment("in.ome.zarr", "-o", "out.zarr", "--block", "8,16,12", "--labels", "names.json")
    expected = labels_of()
    assert status == 0 and "µm³" in text and numpy.array_equal(result(), expected)
    assert sorted(each for each in os.listdir() if each.startswith("out")) == [
        *("out.csv", "out.labels.txt", "out.png", "out.voxboost.json", "out.zarr")
    ]
    group = zarr.open_group("out.zarr", mode="r")
    assert group.metadata.zarr_format == {"0.4": 2, "0.5": 3}[version]
    assert {"0.4": v04, "0.5": v05}[version].ImageLabel.from_zarr(group)
    (node,) = Reader(parse_url("out.zarr"))()
    assert [each.shape for each in node.data] == [
        (20, 33, 26),
        (20, 33, 13),
        (20, 17, 7),
        (20, 9, 4),
        (10, 5, 2),
        (5, 3, 1),
    ]
    assert [each["unit"] for each in node.metadata["axes"]] == ["micrometer"] * 3
    first, _, third, *_ = node.metadata["coordinateTransformations"]
    assert [first[0]["scale"], first[1]["translation"]] == [[2, 0.5, 0.25], [10, 20, 30]]
    assert [third[0]["scale"], third[1]["translation"]] == [[2, 1, 1], [10, 20.25, 30.375]]
    assert node.metadata["properties"] == {1: {"name": "nucleus"}, 2: {"name": "<cell>"}}
    assert set(node.metadata["color"]) == {1, 2}
    named = json.loads(Path("out.zarr/segment_properties/info").read_text())["inline"]
    assert named["ids"] == ["1", "2"] and named["properties"][0]["values"] == ["nucleus", "<cell>"]
    record = json.loads(Path("out.voxboost.json").read_text())
    for label, row, structure in zip((1, 2), table(), record["structures"], strict=True):
        count = int((expected == label).sum())
        assert int(row["voxels"]) == count and float(row["cubic_micrometres"]) == pytest.approx(count / 4)
        assert structure["means"] == pytest.approx([VOXELS[expected == label].mean()])
    assert 0.3 < record["confidence"] < 1


def test_a_coarser_level_has_the_commonest_label_or_the_mean(segment, monkeypatch):
    monkeypatch.setattr(pyramid, "_COARSEST", 16)
    write_ome("in.zarr", voxels(20, 32, 26), scale=(1, 1, 1))
    assert segment("in.zarr", "-o", "out.zarr", "--block", "6")[0] == 0
    votes = numpy.eye(3)[result()].reshape(10, 2, 16, 2, 13, 2, 3).sum((1, 3, 5))
    assert numpy.array_equal(numpy.take_along_axis(votes, result(level=1)[..., None], 3)[..., 0], votes.max(3))
    assert segment("in.zarr", "-o", "image.zarr", "--as-image")[0] == 0
    means = result("image.zarr").reshape(3, 10, 2, 16, 2, 13, 2).mean((2, 4, 6))
    assert numpy.allclose(result("image.zarr", 1), means, atol=1e-6)
    assert v05.Image.from_zarr(zarr.open_group("image.zarr", mode="r"))


def hdf5(values=VOXELS, **attributes):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("volumes/raw", data=values, compression="gzip").attrs.update(attributes)
        file["notes"] = numpy.zeros(3)
    return "in.h5"


def linked():
    with h5py.File("link.h5", "w") as file:
        file["raw"] = file["again"] = h5py.ExternalLink(hdf5(), "volumes/raw")
    return "link.h5"


def mrc(values=VOXELS, **header):
    with mrcfile.new("in.mrc", values, overwrite=True) as file:
        file.voxel_size = 2.5, 5, 20
        for name, value in header.items():
            file.header[name] = value
    return "in.mrc"


def tiff(values=VOXELS, **options):
    tifffile.imwrite("in.tif", values, **options)
    return "in.tif"


def by_pages():
    for plane in VOXELS:
        tifffile.imwrite("in.tif", plane, append=True, compression="zlib")
    return "in.tif"


def ome(*arguments, **options):
    write_ome("in.zarr", *arguments, **options)
    return "in.zarr"


def bare(values=VOXELS, **options):
    zarr.create_array("in.zarr", data=values, **options)
    return "in.zarr"


def converted(*series):
    zarr.create_group("in.zarr", attributes={"ome": {"version": "0.5", "bioformats2raw.layout": 3}})
    zarr.create_group("in.zarr/OME")
    for number, values in enumerate(series):
        write_ome(f"in.zarr/{number}", values)
    return "in.zarr"


AMONG = numpy.stack([VOXELS[::-1], VOXELS, 1 + VOXELS[:, ::-1]])
ILASTIK = json.dumps({"axes": [{"key": each} for each in "zyxc"]})


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (hdf5, ""),
        (lambda: hdf5(VOXELS[..., None], axistags=ILASTIK), "--dataset volumes/raw"),
        (lambda: hdf5(AMONG.transpose(1, 0, 2, 3)), "--axes zcyx --channels 1"),
        (linked, ""),
        (mrc, ""),
        (lambda: mrc(VOXELS.astype(">i2")), ""),
        (lambda: mrc(AMONG.astype("f2")), "--time 1"),
        (tiff, ""),
        (lambda: tiff(byteorder=">", bigtiff=True), ""),
        (lambda: tiff(compression="zstd", tile=(16, 16)), ""),
        (lambda: tiff(AMONG.swapaxes(0, 1), imagej=True, metadata={"axes": "ZCYX"}), "--channels 1"),
        (lambda: tiff(AMONG, ome=True, compression="zlib", metadata={"axes": "TZYX"}), "--time 1"),
        (lambda: tiff(numpy.moveaxis(AMONG, 0, 3), photometric="rgb", compression="lzw"), "--channels 1"),
        (lambda: tiff(AMONG, photometric="minisblack"), "--axes czyx --channels 1"),
        (by_pages, ""),
        (bare, ""),
        (lambda: bare(VOXELS[None], zarr_format=2), ""),
        (lambda: bare(AMONG, dimension_names=list("czyx"), chunks=(1, 4, 4, 4), shards=(1, 8, 8, 8)), "--channels 1"),
        (lambda: ome(AMONG[None], "tczyx"), "--channels 1"),
        (lambda: ome(VOXELS, "tyx", (1, 1)), "--axes zyx"),
        (lambda: ome(VOXELS, version="0.3"), "--dataset s0 --axes zyx"),
        (lambda: ome(AMONG, "tzyx") + "/s0", "--time 1"),
        (lambda: converted(VOXELS), ""),
        (lambda: converted(*AMONG), "--dataset 1"),
    ],
)
def test_every_way_of_storing_gives_the_same_labels(write, options, segment):
    status, text = segment(write(), "-o", "out.zarr", "--block", "12", "--model-axes", "zyx", *options.split())
    assert status == 0, text
    assert numpy.array_equal(result(), labels_of())


@pytest.mark.parametrize(
    "write",
    [
        lambda values: ome(values, "xzy", (0.25, 2, 0.5)),
        lambda values: mrc(values.copy(), mapc=2, mapr=3, maps=1),
    ],
)
def test_the_network_gets_z_y_x_and_the_labels_keep_the_stored_order(write, segment):
    assert segment(write(VOXELS.transpose(2, 0, 1)), "-o", "out.zarr", "--block", "12", patch="8,12,16")[0] == 0
    assert numpy.array_equal(result(), labels_of(patch=(8, 12, 16)).transpose(2, 0, 1))
    (node,) = Reader(parse_url("out.zarr"))()
    assert [each["name"] for each in node.metadata["axes"]] == list("xzy")


def test_planes_are_not_decoded_for_each_thin_box(monkeypatch):
    monkeypatch.setattr(read_ahead, "_BYTES", 2 * 20 * 33 * 9)
    reads = []
    reader = read_ahead.ReadAhead(lambda box: reads.append(box) or VOXELS[box][None], VOXELS.shape, (1, 33, 26), 2)
    for x in range(0, 26, 2):
        for box in (numpy.s_[0:20, 0:33, x : x + 2], numpy.s_[0:20, 0:33, 0:1]):
            assert numpy.array_equal(reader.read(box)[0], VOXELS[box])
    assert [(box[2].start, box[2].stop) for box in reads] == [(0, 8), (8, 16), (16, 24), (24, 26)]


def test_channels_may_be_separate_files(segment):
    for number in (0, 1):
        write_ome(f"scans/a_000{number}.zarr", AMONG[number])
    assert segment("scans", "-o", "out", model="two_channels")[0] == 0
    assert numpy.array_equal(result("out/a.ome.zarr"), labels_of(AMONG[:2], "two_channels"))
    write_ome("scans/b_0000.zarr", VOXELS)
    write_ome("scans/b_0001.zarr", VOXELS, shift=[0, 0, 1])
    assert "b_0001.zarr: it is not on the same grid" in segment("scans", "-o", "out", model="two_channels")[1]


def test_tiff_labels_are_z_y_x_however_the_scan_is_stored(segment):
    assert segment(ome(VOXELS.transpose(2, 0, 1), "xzy"), "-o", "out.tif", "--block", "12")[0] == 0
    assert numpy.array_equal(tifffile.imread("out.tif"), labels_of())


def test_a_given_voxel_size_keeps_the_place_and_odd_names_work(segment):
    write_ome(os.fsdecode(b"caf\xe9.zarr"), VOXELS, unit=None, shift=[10, 20, 30])
    assert segment(os.fsdecode(b"caf\xe9.zarr"), "-o", "out.zarr", "--voxel-size", "0.0005,0.001,0.004")[0] == 0
    (node,) = Reader(parse_url("out.zarr"))()
    scale, shift = node.metadata["coordinateTransformations"][0]
    assert (scale["scale"], shift["translation"]) == ([4, 1, 0.5], [20, 40, 60])


@pytest.mark.parametrize("copied", [1 << 25, 100])
def test_mrc_gets_mrc_with_its_own_placing(copied, segment, monkeypatch):
    monkeypatch.setattr(flat_output, "_COPIED_VOXELS", copied)
    status, text = segment(mrc(origin=(1, 2, 3), nxstart=-4), "-o", "out", "--block", "12")
    assert status == 0 and "nm³" in text and mrcfile.validate("out/in.mrc")
    with mrcfile.open("out/in.mrc") as file:
        assert numpy.array_equal(file.data, labels_of()) and file.voxel_size.item() == (2.5, 5, 20)
        assert file.header.origin.item() == (1, 2, 3) and file.header.nxstart == -4
    assert segment("in.mrc", "-o", "image.mrc", "--as-image", model="one_class")[0] == 0
    assert numpy.array_equal(mrcfile.read("image.mrc"), labels_of(model="one_class", as_image=True)[0])
    assert not os.path.exists("image.csv") and mrcfile.validate("image.mrc")


def test_imods_unsigned_bytes(segment):
    values = (2 * VOXELS).astype("u1")
    stamped = bytes(40) + numpy.array([1146047817, 0], "<i4").tobytes() + bytes(36)
    assert "unsigned" in segment(mrc(values.view("i1"), extra2=stamped), "-o", "out.zarr")[1]
    assert numpy.array_equal(result(), labels_of(values))


@pytest.mark.parametrize(
    "options",
    [
        "--normalise zscore",
        "--normalise zscore-nonzero --window 20 70",
        "--normalise minmax --spacing 0.0004,0.0007,0.0011 --mirror",
        "--spacing 0.002,0.0002,0.006 --normalise zscore --regions 3,2,700",
    ],
)
@pytest.mark.parametrize(("model", "patch"), [("linear", "8,12,16"), ("flat", "16,12"), ("valid", "16")])
def test_a_tiff_stack_gets_the_same_by_blocks_as_whole(model, patch, options, segment):
    tiff(imagej=True, resolution=(2, 4), metadata={"axes": "ZYX", "spacing": 2, "unit": "um"})
    for name, more in (("whole", []), ("out", ["--block", "9,16,11"])):
        status, text = segment("in.tif", "-o", f"{name}.tif", *options.split(), *more, model=model, patch=patch)
        assert status == 0 and ("blocks of" in text) == bool(more), text
    with tifffile.TiffFile("whole.tif") as whole, tifffile.TiffFile("out.tif") as out:
        assert numpy.array_equal(out.asarray(), whole.asarray()) and len(numpy.unique(out.asarray())) > 1
        assert out.imagej_metadata == whole.imagej_metadata and out.pages[0].resolution == whole.pages[0].resolution
    assert table() == table("whole.csv")
    records = [json.loads(Path(f"{name}.voxboost.json").read_text()) for name in ("whole", "out")]
    assert records[0]["method"] == records[1]["method"] and records[0]["method"]["overlap"] == 0.5 * (model != "valid")
    assert records[0]["confidence"] == pytest.approx(records[1]["confidence"], abs=0.02)


def test_a_large_tiff_goes_by_blocks_unasked(segment, monkeypatch):
    monkeypatch.setattr(routing, "_LARGE_TIFF", 1000)
    assert "1 block of" in segment(tiff(), "-o", "out.tif")[1]
    assert "block" not in segment("in.tif", "-o", "masked.tif", "--masks")[1] + segment("in.tif", "-o", "first")[1]
    monkeypatch.setattr(routing.Routing, "_is_too_large", lambda *_: True)
    assert segment("in.tif", "-o", "second")[0] == 0
    expected = numpy.asarray(nibabel.load("first/in.nii.gz").dataobj).T
    assert all(numpy.array_equal(tifffile.imread(each), expected) for each in ("out.tif", "second/in.tif"))


@pytest.mark.parametrize("limit", [2**32, 100])
def test_an_image_of_several_channels_as_tiff(limit, segment, monkeypatch):
    monkeypatch.setattr(flat_output, "_CLASSIC_TIFF_BYTES", limit)
    assert segment(hdf5(element_size_um=[2, 0.5, 0.25]), "-o", "out.tif", "--as-image", "--block", "12")[0] == 0
    with tifffile.TiffFile("out.tif") as file:
        assert numpy.array_equal(file.asarray(), labels_of(as_image=True).swapaxes(0, 1))
        assert file.series[0].axes == "ZCYX" and file.imagej_metadata["spacing"] == 2
        assert file.pages[0].resolution == (4, 2)


def test_nan_is_read_as_zero_with_a_note(segment):
    values = VOXELS.astype("f4")
    values[3, :2, 5] = numpy.nan
    assert "2 voxels are NaN" in segment(bare(values), "-o", "out.zarr", "--block", "12")[1]
    assert numpy.array_equal(result(), labels_of(numpy.nan_to_num(values)))
    status, text = segment(bare(values * numpy.nan, overwrite=True), "-o", "blank.zarr")
    assert status == 1 and "all 17,160 voxels are NaN" in text and not os.path.exists("blank.zarr")


def test_a_folder_of_stores_is_a_cohort(segment):
    os.mkdir("scans")
    write_ome("scans/a.ome.zarr", VOXELS)
    os.rename(hdf5(element_size_um=[2, 0.5, 0.25]), "scans/b.h5")
    Path("scans/philips.rec").write_bytes(bytes(2000))
    for _ in range(2):
        status, text = segment("scans", "-o", "scans/out")
        assert status == 0 and "left out philips.rec" in text
        rows = table("scans/out/voxboost-cohort.csv")
        assert [row["case"] for row in rows] == list("aabb") and rows[0]["cubic_micrometres"] == rows[2][
            "cubic_micrometres"
        ]
    assert "kept scans/out/a.ome.zarr" in text and "least µm³" in Path("scans/out/voxboost-cohort.html").read_text(
        "utf-8"
    )


def empty(shape, chunks=(64, 64, 64)):
    zarr.create_array("in.zarr", shape=shape, chunks=chunks, dtype="u1")
    return "in.zarr"


def empty_hdf5():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("raw", (40_000,) * 3, "u1", chunks=(64,) * 3)
    return "in.h5"


def two_datasets():
    with h5py.File(hdf5(), "r+") as file:
        file["labels"] = VOXELS
    return "in.h5"


def virtual():
    layout = h5py.VirtualLayout(VOXELS.shape, "u2")
    layout[:] = h5py.VirtualSource("absent.h5", "raw", VOXELS.shape)
    with h5py.File("in.h5", "w") as file:
        file.create_virtual_dataset("raw", layout)
    return "in.h5"


def renamed_source():
    h5py.File("absent.h5", "w").close()
    return virtual()


def short_external():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("raw", data=VOXELS, external="voxels.raw")
    cut("voxels.raw")
    return "in.h5"


def cut(name):
    os.truncate(name, os.path.getsize(name) // 2)
    return name


def text_as(name):
    Path(name).write_text("not a scan\n" * 200)
    return name


def nifti():
    nibabel.save(nibabel.Nifti1Image(VOXELS, numpy.eye(4)), "in.nii")
    return "in.nii"


@pytest.mark.parametrize(
    ("write", "options", "cause"),
    [
        (lambda: empty((10**6,) * 3), "", "its header claims 1000000×1000000×1000000 voxels"),
        (lambda: empty((20_000,) * 3), "", "holds only 0 bytes"),
        (lambda: empty((4000,) * 3, (4000,) * 3), "", "in pieces of 64,000,000,000 bytes"),
        (empty_hdf5, "", "holds only 0 bytes"),
        (bare, "--max-voxels 1000", "over the limit of 1,000"),
        (lambda: mrc(nz=2**30), "", "cut short"),
        (lambda: mrc(nz=-3), "", "claims a size of -3"),
        (lambda: mrc(mode=101), "", "mode 101"),
        (lambda: mrc(VOXELS.astype("c8")), "", "not real numbers"),
        (lambda: cut(mrc()), "", "cut short"),
        (lambda: cut(hdf5()), "", "cut short"),
        (lambda: cut(tiff(imagej=True)), "", "cut short"),
        (lambda: cut(tiff(compression="zlib")), "", "cut short"),
        (lambda: text_as("in.mrc"), "", "not an MRC file"),
        (lambda: text_as("in.h5"), "", "not an HDF5 file"),
        (two_datasets, "", "pick one with --dataset, from /labels (20×33×26), /volumes/raw"),
        (hdf5, "--dataset other", "it has no dataset other"),
        (virtual, "", "absent.h5 is missing"),
        (renamed_source, "", "lacks the dataset raw"),
        (short_external, "", "cut short"),
        (lambda: bare(dimension_names=["x", "y", "slice"]), "", "its axes are xy?"),
        (lambda: empty((1000,) * 3, (1, 1, 1)), "", "in pieces of 1 bytes"),
        (mrc, "--dataset raw", "--dataset is for Zarr and HDF5"),
        (lambda: hdf5(AMONG), "", "does not name its axes: pass --axes"),
        (lambda: hdf5(VOXELS[..., :3]), "", "does not name its axes"),
        (hdf5, "--axes czyx", "needs 3 letters"),
        (hdf5, "--axes zzx", "--axes takes z, y and x"),
        (lambda: ome(AMONG, "tzyx"), "", "3 time points: pick one with --time"),
        (lambda: ome(AMONG, "tzyx"), "--time 3", "3 time points"),
        (lambda: ome(AMONG, "czyx"), "", "with --channels"),
        (lambda: ome(AMONG, "czyx"), "--channels 3", "it has 3 channels"),
        (lambda: ome(VOXELS, "cyx", (1, 1)), "", "not a 3D scan: its axes are cyx"),
        (lambda: ome(VOXELS, version="0.3"), "", "OME-Zarr 0.3"),
        (lambda: ome(VOXELS, scale=(1, 1, 1, 1)), "", "breaks the standard"),
        (lambda: ome(VOXELS, unit=None), "--spacing 1", "pass --voxel-size"),
        (lambda: ome(VOXELS), "--spacing 1", "the units must differ"),
        (lambda: converted(*AMONG), "", "pick one with --dataset, from 0, 1, 2"),
        (bare, "--masks", "which --masks is not for"),
        (bare, "-o out.nii.gz", "into .zarr, .tif or .mrc"),
        (bare, "-o in.zarr", "is an input"),
        (bare, "-o in.zarr/labels/cells", "would change the Zarr store"),
        (bare, "-o out.mrc --as-image", "MRC holds one"),
        (bare, "--scheduler tcp://127.0.0.1:1 --threads 1", "--nthreads"),
        (nifti, "", "that is for OME-Zarr"),
        (nifti, "-o out.nii --as-image", "--as-image is only for"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(write, options, cause, segment):
    status, text = segment(write(), *([] if "-o" in options.split() else ["-o", "out.zarr"]), *options.split())
    assert status == 1 and cause in text
    assert not [each for each in os.listdir() if each.startswith("out")]
