"""Random headers beside the real `nnUNetPredictor`, and the main job on real data."""

import csv
import json
import shutil

import nibabel
import numpy
import pytest
import SimpleITK as sitk
import torch
from scipy.spatial.transform import Rotation
from support import REAL_DATA

from voxboost.bench import nnunet_folders as folders
from voxboost.cli import main
from voxboost.scans import formats

pytestmark = pytest.mark.filterwarnings("ignore")

READERS = ["SimpleITKIO", "NibabelIO", "SimpleITKIOWithReorient", "NibabelIOWithReorient"]
NIFTI_UNITS = {0: 1, 1: 1e3, 2: 1, 3: 1e-3}  # millimetres, by their codes


def random_affine(rng, spacing):
    axes = numpy.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3)
    oblique = Rotation.from_rotvec(rng.normal(size=3) * rng.choice([0, 0.5])).as_matrix()
    return nibabel.affines.from_matvec(oblique @ axes * spacing, rng.uniform(-50, 50, 3).round() * spacing.min())


def write_nifti(path, voxels, rng, spacing, uses_itk):
    """Returns the millimetres in the unit of `spacing`, which is what the reader should find."""
    code = int(rng.choice([0, 2, 2, 3, 1]))
    stated = spacing / NIFTI_UNITS[code] if uses_itk else spacing
    header, qform = nibabel.Nifti1Header(), random_affine(rng, stated)
    header.set_data_shape(voxels.shape)
    header.set_data_dtype(voxels.dtype)
    header.set_qform(qform, int(rng.choice([0, 1, 1])))
    sforms = qform, qform @ numpy.diag([*rng.uniform(0.7, 1.4, 3), 1]), random_affine(rng, stated)
    header.set_sform(sforms[rng.integers(3)], int(rng.integers(3)))
    header["xyzt_units"], header["vox_offset"] = code, 352
    if rng.random() < 0.2:
        header["pixdim"][1] *= -1
    path.write_bytes(header.binaryblock + bytes(4) + voxels.tobytes("F"))
    return 1 if uses_itk else NIFTI_UNITS[code]


def write_nrrd(path, voxels, rng, spacing):
    unit, millimetres = [("mm", 1), ("microns", 1e-3), ("cm", 10)][rng.integers(3)]
    space = rng.choice(["space: left-posterior-superior", "space: right-anterior-superior", "space dimension: 3"])
    *axes, origin = (f"({','.join(map(str, column))})" for column in random_affine(rng, spacing)[:3].T)
    header = (
        f"NRRD0004\ntype: short\ndimension: 3\n{space}\nsizes: {' '.join(map(str, voxels.shape))}\nendian: little\n"
        f"encoding: raw\nspace directions: {' '.join(axes)}\nspace origin: {origin}\n"
        f'space units: "{unit}" "{unit}" "{unit}"'
    )
    path.write_bytes(f"{header}\n\n".encode() + voxels.tobytes("F"))
    return millimetres


def itk_grid(path):
    image = sitk.ReadImage(path)
    return [*image.GetSize(), *image.GetSpacing(), *image.GetDirection(), *image.GetOrigin()]


@pytest.fixture(scope="module")
def decisive(ct, tmp_path_factory):
    """One fold, with logits of a trained network's size: small ones vanish in nnU-Net's float16 blending."""
    folder = shutil.copytree(ct, tmp_path_factory.mktemp("decisive") / "model", ignore=shutil.ignore_patterns("fold_1"))
    checkpoint = torch.load(folder / "fold_0" / "checkpoint_final.pth", weights_only=False)
    for name, weights in checkpoint["network_weights"].items():
        weights *= 20 if "seg_layers" in name else 1
    torch.save(checkpoint, folder / "fold_0" / "checkpoint_final.pth")
    return folder


@pytest.mark.parametrize("seed", range(40))
def test_random_headers_are_seen_as_nnunet_sees_them(seed, decisive, tmp_path):
    rng, reader = numpy.random.default_rng(seed), READERS[seed % 4]
    folder, uses_itk = shutil.copytree(decisive, tmp_path / "model"), seed % 2 == 0
    plans = json.loads((folder / "plans.json").read_text())
    (folder / "plans.json").write_text(json.dumps({**plans, "image_reader_writer": reader}))
    voxels, spacing = folders.phantom((23, 19, 17), seed), rng.uniform(1.3, 2.4, 3)
    scan = tmp_path / ("scan.nrrd" if uses_itk and rng.random() < 0.4 else "scan.nii")
    unit = (
        write_nrrd(scan, voxels, rng, spacing)
        if scan.suffix == ".nrrd"
        else write_nifti(scan, voxels, rng, spacing, uses_itk)
    )
    stock, ours, theirs = folders.predictor(folder, False), *(tmp_path / (n + scan.suffix) for n in ("ours", "theirs"))
    files = stock.plans_manager.image_reader_writer_class()
    image, properties = files.read_images([str(scan)])
    files.write_seg(stock.predict_single_npy_array(image, dict(properties)), str(theirs), properties)
    if rng.random() < 0.4:  # the orientation is recorded, and is the scan's
        (folder / "fold_0" / "validation").mkdir()
        shutil.copy(theirs, folder / "fold_0" / "validation")

    assert main(["segment", str(scan), "--model", str(folder), "--no-mirror", "-o", str(ours)]) == 0
    labels, expected = (sitk.GetArrayFromImage(sitk.ReadImage(path)) for path in (ours, theirs))
    assert len(numpy.unique(expected)) > 2 and (labels == expected).mean() >= 0.995
    assert itk_grid(ours) == pytest.approx(itk_grid(scan), rel=1e-6, abs=1e-9)
    if scan.suffix == ".nii":
        written, given = nibabel.load(ours), nibabel.load(scan)
        assert (written.affine == given.affine).all() and written.header["xyzt_units"] == given.header["xyzt_units"]
    else:
        assert formats.read_grid(ours).unit == unit
    with open(tmp_path / "ours.csv") as file:
        total = sum(float(row["millilitres"]) for row in csv.DictReader(file))
    assert total == pytest.approx((labels > 0).sum() * numpy.prod(properties["spacing"]) * unit**3 / 1000, rel=1e-3)


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason="needs the shared real data")
def test_hippocampus_scores_its_dice(tmp_path, monkeypatch):
    data, scores = REAL_DATA / "hippocampus", []
    monkeypatch.setattr("voxboost.ops.handover.ENABLED", True)
    assert main(["segment", str(data / "imagesTs"), "--model", str(data / "model"), "-o", str(tmp_path)]) == 0
    for path in (data / "labelsTs").iterdir():
        found, truth = (nibabel.load(each).get_fdata() for each in (tmp_path / path.name, path))
        scores.append(
            [2 * ((found == i) & (truth == i)).sum() / ((found == i).sum() + (truth == i).sum()) for i in (1, 2)]
        )
    assert len(scores) == 20 and (numpy.mean(scores, 0) >= [0.88, 0.86]).all()
