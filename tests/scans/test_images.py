"""Scans in memory, beside the files that they were loaded from."""

from pathlib import Path

import nibabel
import numpy
import pytest
import SimpleITK as sitk
import torch
from monai.data import MetaTensor
from monai.transforms import LoadImage

from voxboost.integrations.nnunet.readers import Reader
from voxboost.scans import formats
from voxboost.scans.formats import images

pytestmark = pytest.mark.filterwarnings("ignore")

VOXELS = numpy.random.default_rng(0).integers(0, 1000, (6, 5, 4)).astype("i2")
AFFINE = numpy.array([[-0.5, 0, 0, 3], [0, 0, 2, -4], [0, -0.25, 0, 5], [0, 0, 0, 1]])
READINGS = [formats.as_stated, *(Reader.named(name).reading for name in ("SimpleITKIO", "NibabelIOWithReorient"))]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(kind, name, affine=AFFINE, **fields):
    kind(VOXELS, affine).to_filename(name)
    if fields:  # which nibabel would mend on saving
        whole = Path(name).read_bytes()
        header = kind.header_class(whole[:348])
        for field, value in fields.items():
            header[field] = value
        Path(name).write_bytes(header.binaryblock + whole[348:])
    return name


def through_itk(name):
    sitk.WriteImage(sitk.ReadImage(saved(nibabel.Nifti1Image, "source.nii")), name)
    return name


def bare_nrrd(fields):
    header = f"NRRD0004\ntype: short\ndimension: 3\nsizes: 6 5 4\nendian: little\nencoding: raw\n{fields}\n"
    Path("a.nrrd").write_bytes(header.encode() + VOXELS.tobytes("F"))
    return "a.nrrd"


def by_monai(name):
    return LoadImage(ensure_channel_first=True)(name)


NO_DEPTH = [1, 2, 2, 0, 1, 1, 1, 1]
FILES = {
    "NIfTI": (lambda: saved(nibabel.Nifti1Image, "a.nii.gz"), [nibabel.load, sitk.ReadImage, by_monai]),
    "NIfTI-2": (lambda: saved(nibabel.Nifti2Image, "a.nii"), [nibabel.load]),
    "a pair": (lambda: saved(nibabel.Nifti1Pair, "a.hdr"), [nibabel.load, sitk.ReadImage]),
    "microns": (lambda: saved(nibabel.Nifti1Image, "a.nii", xyzt_units=3), [nibabel.load, sitk.ReadImage, by_monai]),
    "two sizes": (lambda: saved(nibabel.Nifti1Image, "a.nii", pixdim=[1, -3, 2, 1, 1, 1, 1, 1]), [nibabel.load]),
    "no depth": (lambda: saved(nibabel.Nifti1Image, "a.nii", None, pixdim=NO_DEPTH), [nibabel.load]),
    "MGH": (lambda: saved(nibabel.MGHImage, "a.mgz"), [nibabel.load]),
    "Analyze": (lambda: saved(nibabel.AnalyzeImage, "a.hdr"), [nibabel.load]),
    "Analyze without depth": (lambda: saved(nibabel.AnalyzeImage, "a.hdr", pixdim=NO_DEPTH), [nibabel.load]),
    "SPM's Analyze": (lambda: saved(nibabel.Spm2AnalyzeImage, "a.hdr"), [nibabel.load]),
    "NRRD": (lambda: through_itk("a.nrrd"), [sitk.ReadImage]),
    "NRRD without a space": (lambda: bare_nrrd('spacings: 2 3 4\nunits: "um" "um" "um"\n'), [sitk.ReadImage]),
    "MetaImage": (lambda: through_itk("a.mha"), [sitk.ReadImage]),
}


@pytest.mark.parametrize("kind", FILES)
def test_an_image_is_read_as_its_file(kind):
    write, loaders = FILES[kind]
    name = write()
    for image, reading in ((load(name), reading) for load in loaders for reading in READINGS):
        ours, theirs = images.read(image, 1000, reading), formats.read([Path(name)], 1000, reading)
        assert (ours.voxels == theirs.voxels).all() and ours.grid.spacing == theirs.grid.spacing
        assert numpy.allclose(ours.grid.affine, theirs.grid.affine)
        for field in ("is_oriented", "has_voxel_size", "orientation", "unit"):
            assert getattr(ours.grid, field) == getattr(theirs.grid, field)
        assert ours.grid.has_voxel_size == ("depth" not in kind)
        assert [note.replace("the image", name) for note in ours.notes] == list(theirs.notes)
        labels = images.like(image, (ours.voxels[0] > 500).view("u1"), ours.grid)
        back = images.read(labels, 1000)
        assert type(labels) is type(image) and (back.voxels[0] == (VOXELS.T > 500)).all()
        if isinstance(image, sitk.Image):
            sitk.LabelStatisticsImageFilter().Execute(image, labels)  # which refuses two grids
        else:
            assert numpy.allclose(labels.affine, image.affine)


@pytest.mark.parametrize("wrap", [numpy.asarray, torch.from_numpy, MetaTensor, lambda a: nibabel.Nifti1Image(a, None)])
def test_the_callers_voxels_are_left_alone_and_have_no_size(wrap):
    voxels = numpy.asfortranarray(VOXELS, "f4")
    voxels[0, 0, 0] = numpy.nan
    scan = images.read(image := wrap(voxels), 1000)
    assert numpy.isnan(voxels[0, 0, 0]) and not numpy.shares_memory(scan.voxels, voxels) and "NaN" in scan.notes[-1]
    assert not scan.grid.has_voxel_size and not scan.grid.is_oriented and "along x, y, z" in scan.notes[0]
    scan = images.read([image, image], 1000, voxel_size=(1, 2, 3))
    assert scan.voxels.shape == (2, 4, 5, 6) and scan.grid.has_voxel_size and scan.grid.spacing == (1, 2, 3)
    labels = images.like([image, image], VOXELS.T.astype("u2"), scan.grid)
    assert type(labels) is type(image) and (numpy.asarray(getattr(labels, "dataobj", labels)) == VOXELS).all()


def test_channels_and_pictures():
    both = numpy.stack([VOXELS, -VOXELS])
    vectors = sitk.GetImageFromArray(both.T, isVector=True)
    for image in (both, torch.from_numpy(both).double().requires_grad_(), vectors):
        scan = images.read(image, 1000)
        assert (scan.voxels == both.swapaxes(1, 3)).all() and not scan.grid.has_voxel_size
    for image in (VOXELS[..., 0], sitk.GetImageFromArray(VOXELS.T[0])):
        scan = images.read(image, 1000)
        assert scan.grid.is_picture and (scan.voxels[0] == VOXELS.T[:1]).all()
        assert images.read(images.like(image, VOXELS.T[:1], scan.grid), 1000).grid.is_picture


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (VOXELS[None, None], "its shape is"),
        (VOXELS * 1j, "not real numbers"),
        (numpy.zeros((20, 20, 20)), "over the limit"),
        (VOXELS * numpy.nan, "all 120 voxels"),
        ([VOXELS, VOXELS[1:]], "image 1: it is not on the same grid as image 0"),
        ([], "empty"),
        ({}, "of type dict"),
    ],
)
def test_bad_images(image, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        images.read(image, 1000)
