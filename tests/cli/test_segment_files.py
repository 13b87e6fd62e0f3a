"""Scans as people have them, and all the ways in which a run can go wrong."""

import csv
import functools
import gzip
import os
import resource
import signal
import zlib

import nibabel
import numpy
import pytest
import SimpleITK as sitk
import torch
import torchscript
from PIL import Image
from torch import nn

from voxboost.bench.nnunet_folders import phantom
from voxboost.cli import main
from voxboost.scans import cases, formats
from voxboost.scans.formats import names

VOXELS = phantom((20, 14, 7)) // 2 * 2
AFFINE = numpy.array([[1.5, 0, 0, -9], [0, 1, 0, 4], [0, 0, 2.5, 30], [0, 0, 0, 1]])
TILT = numpy.array([[0.96, -0.28, 0, 0], [0.28, 0.96, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def command_in(folder, monkeypatch):
    monkeypatch.chdir(folder)
    torch.manual_seed(0)
    torchscript.script(nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 12, 1, bias=False))).save(
        "model.pt"
    )
    options = ["--patch", "12", "--normalise", "zscore", "--spacing", "1.25"]
    return lambda *arguments, model="model.pt": main(["segment", f"--model={model}", *options, *map(str, arguments)])


@pytest.fixture
def run(tmp_path, monkeypatch):
    return command_in(tmp_path, monkeypatch)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The labels of the plainest file."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        run = command_in(tmp_path_factory.mktemp("clean"), monkeypatch)
        assert run(nifti("clean.nii"), "-o", "expected.nii") == 0
        labels = nibabel.load("expected.nii").get_fdata()
    assert len(numpy.unique(labels)) > 3
    return labels


def nifti(name, voxels=VOXELS, affine=AFFINE, kind=nibabel.Nifti1Image, edit=lambda image: None, **options):
    image = kind(voxels, affine, **options)
    edit(image)
    with open(name, "wb") as file:
        file.write(gzip.compress(image.to_bytes()) if name.lower().endswith(".gz") else image.to_bytes())
    return name


def reoriented(codes):
    transform = nibabel.orientations.ornt_transform(*map(nibabel.orientations.axcodes2ornt, ("RAS", codes)))
    image = nibabel.Nifti1Image(VOXELS, AFFINE).as_reoriented(transform)
    return nifti("a.nii", numpy.asarray(image.dataobj), image.affine)


def through_itk(name, compress=False):
    sitk.WriteImage(sitk.ReadImage(reoriented("LIP")), name.lower(), compress)
    os.rename(name.lower(), name)
    return name


def dicom(folder="série 1", left_out=None, slope=lambda k: None):
    os.makedirs(folder)
    image, writer = sitk.ReadImage(reoriented("LPS")), sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    for k in set(range(7)) - {left_out}:
        plane, position = image[:, :, k], image.TransformIndexToPhysicalPoint((0, 0, k))
        tags = {"0020|000e": "1.2.3", "0020|000d": "1.2", "0008|0060": "CT", "0020|0037": "1\\0\\0\\0\\1\\0"}
        if slope(k):
            plane = sitk.Cast(plane, sitk.sitkFloat64) * slope(k)
            bits = {"0028|0100": "16", "0028|0101": "16", "0028|0102": "15", "0028|0103": "1"}
            tags |= {"0028|1053": str(slope(k)), "0028|1052": "0", **bits}
        for tag, value in {**tags, "0020|0032": "\\".join(map(str, position))}.items():
            plane.SetMetaData(tag, value)
        writer.SetFileName(f"{folder}/IM{k * 3 % 7}")
        writer.Execute(plane)
    return folder


def qform_only(image):
    image.set_qform(AFFINE, 1)
    image.set_sform(None, 0)


def renamed(old, new):
    os.rename(old, new)
    return new


VARIANTS = {
    "LPS": lambda: reoriented("LPS"),
    "SLA": lambda: reoriented("SLA"),
    "oblique": lambda: nifti("a.nii", affine=TILT @ AFFINE),
    "qform only": lambda: nifti("a.nii", edit=qform_only),
    "big-endian": lambda: nifti("a.nii", header=nibabel.Nifti1Header(endianness=">")),
    "scaled": lambda: nifti("a.nii", VOXELS // 2 + 5, edit=lambda image: image.header.set_slope_inter(2, -10)),
    "trailing axis": lambda: nifti("a.nii", VOXELS[..., None]),
    "NIfTI-2": lambda: nifti("a.nii.gz", kind=nibabel.Nifti2Image),
    "microns": lambda: nifti(
        "a.nii", affine=numpy.diag([1e3] * 3 + [1]) @ AFFINE, edit=lambda i: i.header.set_xyzt_units(3)
    ),
    "upper case and accents": lambda: nifti("Tête [b] 1.NII.GZ"),
    "compressed without saying so": lambda: renamed(nifti("a.gz"), "a.nii"),
    "NRRD": lambda: through_itk("tête 1.NRRD", compress=True),
    "detached NRRD": lambda: through_itk("a.nhdr"),
    "MetaImage": lambda: through_itk("tête 1.MHA"),
    "detached MetaImage": lambda: through_itk("a.mhd", compress=True),
    "DICOM": dicom,
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_files_as_people_have_them(variant, expected, run, tmp_path):
    source = VARIANTS[variant]()
    assert run(source, "-o", "out") == 0
    (path,) = filter(names.ending, (tmp_path / "out").iterdir())
    if path.suffix == ".gz" and variant != "DICOM":
        written, given = nibabel.load(path), formats.read_grid(tmp_path / source).header
        assert written.shape == given.get_data_shape()[:3] and (written.affine == given.get_best_affine()).all()
    else:
        sitk.WriteImage(sitk.ReadImage(path), "converted.nii")
        written = nibabel.load("converted.nii")
        numpy.testing.assert_allclose(nibabel.as_closest_canonical(written).affine, AFFINE, atol=1e-5)
    assert (nibabel.as_closest_canonical(written).get_fdata() == expected).all()


def test_volumes_preview_and_other_formats(run, capsys):
    assert run(reoriented("PSL"), "-o", "labels.nrrd", "--probabilities") == 0
    assert "turned a from PSL to RAS" in capsys.readouterr().err
    image = sitk.ReadImage("labels.nrrd")
    labels = sitk.GetArrayFromImage(image)
    assert image.GetDirection() == pytest.approx(sitk.ReadImage("a.nii").GetDirection())
    assert (labels == nibabel.load("labels_probabilities.nii").get_fdata().argmax(-1).T).all()
    with open("labels.csv") as file:
        rows = {int(row["label"]): float(row["millilitres"]) for row in csv.DictReader(file)}
    assert rows == pytest.approx(
        {label: (labels == label).sum() * 3.75e-3 for label in numpy.unique(labels) if label}, rel=1e-5
    )
    picture = numpy.asarray(Image.open("labels.png")).astype(int)
    assert (picture.max(-1) > picture.min(-1) + 30).mean() > 0.02


def cut_short(name, by=200):
    os.truncate(name, os.path.getsize(name) - by)
    return name


def with_a_lost_block(name):
    with open(name, "rb+") as file:
        file.seek(-600, os.SEEK_END)
        file.write(bytes(64))
    return name


def with_claim(*size):
    header = nibabel.Nifti1Header()
    header["dim"][1:4], header["dim"][0] = size, 3
    with open("a.nii", "wb") as file:
        file.write(header.binaryblock + bytes(99))
    return "a.nii"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: cut_short(nifti("a.nii")), "cut short"),
        (lambda: cut_short(nifti("a.nii.gz")), "cut short"),
        (lambda: cut_short(nifti("a.nii.gz"), 3), "cut short"),
        (lambda: cut_short(through_itk("a.nrrd")), "cut short"),
        (lambda: cut_short(through_itk("a.nrrd", True)), "cut short"),
        (lambda: cut_short(through_itk("a.mha")), "cut short"),
        (lambda: cut_short(through_itk("a.mha", True)), "cut short"),
        (lambda: cut_short(dicom() + "/IM0")[:-4], "cut short"),
        (lambda: cut_short(dicom() + "/IM0", 900)[:-4], "cut short"),
        (lambda: with_a_lost_block(through_itk("a.mha", True)), "damaged"),
        (lambda: with_a_lost_block(through_itk("a.nrrd", True)), "damaged"),
        (lambda: with_a_lost_block(nifti("a.nii.gz")), "damaged"),
        (lambda: through_itk("a.mhd", True) and with_a_lost_block("a.zraw") and "a.mhd", "damaged"),
        (lambda: dicom(left_out=3), "some are missing"),
        (lambda: nifti("a.nii", VOXELS * numpy.nan), "all 1,960 voxels are NaN"),
        (lambda: nifti("a.nii", numpy.stack([VOXELS] * 2, -1)), "1 channels, but got 2"),
        (lambda: nifti("a.nii", VOXELS[0]), "not a 3D scan"),
        (lambda: nifti("a.nii", affine=numpy.diag([900, 900, 900, 1])), "resampling them would make"),
        (lambda: nifti("a.nii", affine=numpy.diag([1e-3, 1e-3, 1e-3, 1])), "the units must differ"),
        (lambda: with_claim(30000, 30000, 30000), "over the limit of 2,000,000,000"),
        (lambda: with_claim(5, -5, 5), "claims a size"),
        (lambda: renamed(through_itk("a.mha"), "b.nii"), "not a NIfTI file"),
        (lambda: "missing.nii", "there is no file"),
    ],
)
def test_bad_scans_are_named(make, cause, run, capsys, tmp_path):
    source = make()
    assert run(source, "-o", "out") == 1
    (message,) = (line for line in capsys.readouterr().err.splitlines() if line.startswith("voxboost: "))
    assert source in message and cause in message
    assert list(tmp_path.glob("out/*")) == []


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "packed.nrrd", "a.mha", "packed.mha"])
def test_a_tiny_file_that_claims_much_takes_no_memory(name, tmp_path, monkeypatch):
    nrrd = b"NRRD0004\ntype: short\ndimension: 3\nsizes: 1000 1000 1000\nendian: little\nencoding: %s\n\n"
    meta = (
        b"NDims = 3\nDimSize = 1000 1000 1000\nElementType = MET_SHORT\nBinaryData = True\n%sElementDataFile = LOCAL\n"
    )
    monkeypatch.chdir(tmp_path)
    claim = (tmp_path / with_claim(1000, 1000, 1000)).read_bytes()
    contents = {
        "a.nii": claim,
        "a.nii.gz": gzip.compress(claim),
        "a.nrrd": nrrd % b"raw" + bytes(99),
        "packed.nrrd": nrrd % b"gzip" + gzip.compress(bytes(99)),
        "a.mha": meta % b"" + bytes(99),
        "packed.mha": meta % b"CompressedData = True\n" + zlib.compress(bytes(99)),
    }
    (tmp_path / name).write_bytes(contents[name])
    with pytest.raises(ValueError, match=r"claims [24],000,000,000 bytes of voxels, but it holds \d+$"):
        formats.read([tmp_path / name], 2 * 10**9)


def test_nan_voxels_are_read_as_zero_and_counted(run, capsys):
    is_missing = VOXELS > 300
    assert run(nifti("holes.nii", numpy.where(is_missing, numpy.nan, VOXELS)), "-o", "out") == 0
    assert f"{is_missing.sum()} voxels are NaN" in capsys.readouterr().err
    assert run(nifti("zeros.nii", numpy.where(is_missing, 0.0, VOXELS)), "-o", "out") == 0
    assert (nibabel.load("out/holes.nii.gz").get_fdata() == nibabel.load("out/zeros.nii.gz").get_fdata()).all()


@pytest.mark.parametrize(("shift", "said"), [(0, None), (0.4, "0.4 of a voxel"), (1.5, "not on the same grid")])
def test_channels_may_lie_a_fraction_of_a_voxel_apart(shift, said, run, tmp_path):
    moved = AFFINE @ nibabel.affines.from_matvec(numpy.eye(3), [0, 0, shift])
    paths = [tmp_path / nifti("a.nii"), tmp_path / nifti("b.nii", affine=moved)]
    try:
        notes = formats.read(paths, 10**6).notes
    except ValueError as error:
        notes = [str(error)] * (shift > 1)
    assert [said in note for note in notes] == ([True] if said else [])


def test_a_folder_carries_on_and_resumes(run, capsys, tmp_path):
    os.mkdir("in")
    for name in ("a.nii", "b.nii", "c_0000.nii.gz", "._a.nii"):
        nifti(f"in/{name}")
    dicom("in/d/1")
    cut_short("in/b.nii")
    assert run("in", "-o", "out") == 1
    assert sorted(path.name for path in tmp_path.glob("out/*.gz")) == ["a.nii.gz", "c.nii.gz", "d_1.nii.gz"]
    assert "1 of 4 scans failed" in capsys.readouterr().err
    nifti("in/b.nii")
    assert run("in", "-o", "out") == 0
    assert capsys.readouterr().out.splitlines() == ["Wrote out/b.nii.gz"]


def test_inputs_are_never_overwritten(run, capsys):
    os.link(nifti("a.nii.gz"), "alias.nii.gz")
    for arguments, cause in [
        (["a.nii.gz", "-o", "alias.nii.gz"], "is an input"),
        (["a.nii.gz", "-o", "."], "is an input"),
        ([".", "-o", "."], "holds the inputs"),
        (["a.nii.gz", nifti("a.nii"), "-o", "out"], "would both be written"),
        (["a.nii.gz", "alias.nii.gz", "-o", "b.nii"], "must be a folder"),
        (["a.nii.gz", "-o", "model.pt"], "cannot write"),
        (["a.nii.gz", "-o", "labels.mgz"], "labels can be .nii.gz"),
        (["a.nii.gz", "-o", "out", "--model", "other.pt"], "--model is given more than once"),
        (["a.nii.gz", "-o", "out", "--folds", "0"], "only for an nnU-Net"),
        (["a.nii.gz", "-o", "out", "--regions", 2**31], "regions must"),
    ]:
        assert run(*arguments) == 1
        assert cause in capsys.readouterr().err
    assert (nibabel.load("a.nii.gz").get_fdata() == VOXELS).all()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_nothing(number, run, monkeypatch, tmp_path):
    def interrupt_once_started(*_, **__):
        if os.listdir("out"):
            signal.raise_signal(number)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    monkeypatch.setattr("rich.progress.Progress.update", interrupt_once_started)
    assert run(nifti("a.nii", numpy.tile(VOXELS, 3)), "-o", "out", "--probabilities") == 130
    assert os.listdir("out") == []


@pytest.mark.parametrize("arguments", [["b.nii"], ["b.mha"], ["b.nrrd"], ["b.nii.gz", "--probabilities"]])
def test_a_full_disk_leaves_the_old_result(arguments, run, capsys, monkeypatch, tmp_path):
    assert run(nifti("a.nii"), "-o", *arguments) == 0
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.suffix != ".receipt"}
    monkeypatch.setattr("voxboost.scans.previews.write", lambda *_: None)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        status = run("a.nii", "-o", *arguments, "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "cannot write b" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.suffix != ".receipt"} == before


def test_only_our_own_results_are_skipped_or_replaced(run, capsys):
    for patient in ("one", "two"):
        os.mkdir(patient)
        nifti(f"{patient}/ct.nii")
    assert run("one/ct.nii", "-o", "out") == run("one/ct.nii", "-o", "out", "--overlap", "0") == 0
    assert capsys.readouterr().out.count("Wrote") == 2
    open("study.csv", "w").close()
    for arguments in (["two/ct.nii", "-o", "out"], ["one/ct.nii", "-o", "study.nii"]):
        assert run(*arguments) == 1 and "pass --overwrite" in capsys.readouterr().err
        assert run(*arguments, "--overwrite") == 0


@pytest.mark.parametrize(("name", "changed"), [("a.mhd", "a.raw"), ("a.nhdr", "a.raw"), ("a.mha", "model.pt")])
def test_a_changed_input_is_not_skipped(name, changed, run, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    arguments = through_itk(name), "-o", "out"
    run = functools.partial(run, model="~/model.pt")
    assert run(*arguments) == run(*arguments) == 0 and capsys.readouterr().out.count("Wrote") == 1
    if changed == "model.pt":
        torchscript.script(nn.Conv3d(1, 2, 1)).save(changed)
    else:
        (tmp_path / changed).write_bytes(bytes(os.path.getsize(changed)))
    assert run(*arguments) == 0 and "Wrote" in capsys.readouterr().out


def test_probabilities_of_a_failed_run_do_not_pass_as_finished(run, capsys, monkeypatch):
    arguments = nifti("a.nii"), "-o", "out", "--probabilities"
    assert run(*arguments) == 0
    with monkeypatch.context() as patch:
        patch.setattr("voxboost.scans.structures.measure", lambda *_: 1 / 0)
        assert run(*arguments, "--overlap", "0") == 1
    assert run(*arguments) == 0 and capsys.readouterr().out.count("Wrote") == 2


def test_how_files_become_channels(run, tmp_path):
    names = [tmp_path / nifti(name) for name in ("t1_2024.nii", "t2.nii", "case_0000.nii", "case_0001.nii")]
    assert [case.sources for case in cases.plan(names[:2], tmp_path / "o.nii", 2).cases] == [names[:2]]
    assert [len(cases.plan(names[2:], tmp_path / "out", channels).cases) for channels in (1, 2)] == [2, 1]


def test_damaged_weights_are_blamed_on_the_model(run, capsys):
    layer = nn.Conv3d(1, 2, 1)
    layer.weight.data[0] = torch.nan
    torchscript.script(layer).save("diverged.pt")
    assert run(nifti("a.nii"), "-o", "out", model="diverged.pt") == 1
    assert "diverged.pt: weight has NaN" in capsys.readouterr().err


def test_a_frozen_model_tells_its_channels(run):
    model = nn.Sequential(nn.Conv3d(2, 4, 1), nn.ReLU(), nn.Conv3d(4, 3, 1))
    torchscript.freeze(torchscript.script(model.eval())).save("frozen.pt")
    assert run(nifti("t1.nii"), nifti("t2.nii"), "-o", "labels.nii", model="frozen.pt") == 0


def test_links_are_followed_but_not_round_a_loop(run, tmp_path):
    os.mkdir("in")
    for name, target in {"in/series": dicom(), "in/again": "in", "série 1/back": "in"}.items():
        os.symlink(tmp_path / target, name)
    assert [case.name for case in cases.plan([tmp_path / "in"], tmp_path / "out", 1).cases] == ["series"]


def test_each_dicom_slice_keeps_its_own_slope(run, tmp_path):
    (case,) = cases.plan([tmp_path / dicom(slope=lambda k: 0.125 if k else 1)], tmp_path / "out", 1).cases
    scan = formats.read(case.sources, 10**6)
    assert (scan.grid.turning("RAS")(scan.voxels)[0].T == VOXELS * ([1] + [0.125] * 6)).all()


def test_nrrd_units_and_names(run, tmp_path, capsys):
    header = b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\n"
    header += b'spacings: 500 500 500\nunits: "um" "um" "um"\nencoding: raw\n\n'
    (tmp_path / "a.nrrd").write_bytes(header + bytes(8))
    grid = formats.read([tmp_path / "a.nrrd"], 8).grid
    assert grid.spacing == (0.5, 0.5, 0.5) and not grid.is_oriented
    assert run(renamed("a.nrrd", os.fsdecode(b"t\xeate.nrrd")), "-o", "out") == 1
    assert "valid UTF-8" in capsys.readouterr().err


def test_exported_models_state_their_patch_and_mode(run, capsys):
    model = nn.Sequential(nn.Conv3d(1, 3, 1), nn.Dropout3d())
    for name, training in (("good.pt2", False), ("training.pt2", True)):
        torch.export.save(torch.export.export(model.train(training), (torch.zeros(1, 1, 8, 6, 4),)), name)
    assert main(["segment", nifti("a.nii"), "--model", "good.pt2", "-o", "b.nii"]) == 0
    assert run("a.nii", "-o", "b.nii", model="good.pt2") == 1 and "exported for patches of" in capsys.readouterr().err
    assert main(["segment", "a.nii", "--model", "training.pt2", "-o", "b.nii"]) == 1
    assert "saved in training mode" in capsys.readouterr().err
