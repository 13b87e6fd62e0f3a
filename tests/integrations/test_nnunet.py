"""Against the real `nnunetv2`, on folders that its own code planned and wrote."""

import json
import pickle
import shutil
import zipfile

import nibabel
import numpy
import pytest
import torch
from nnunet_cases import ct_case, narrow
from support import on_kernels

import voxboost
from voxboost.bench import nnunet_folders as folders
from voxboost.cli import main
from voxboost.core import devices
from voxboost.integrations.nnunet import folder as results_folders
from voxboost.ops.gpu.contest import Verdict
from voxboost.windows import blending
from voxboost.windows.slab import OpenSlab

pytestmark = pytest.mark.filterwarnings("ignore")


def mri(size, seed):
    """Two channels, zero outside a box that has a hole in it."""
    inside = numpy.zeros(size, bool)
    inside[3:-4, 1:-1, 5:-2] = True
    inside[8:11, 3:5, 9:12] = inside[:6, :, :9] = False
    return [(numpy.abs(folders.phantom(size, seed + channel)) + 1) * inside for channel in (0, 50)]


def mri_case(number):
    channels = mri((30, 10, 32), number)
    return channels, numpy.digitize(channels[0], [100, 200, 300])


@pytest.fixture(scope="module")
def brain(tmp_path_factory):
    labels = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3}
    dataset = {"channel_names": {"0": "T1", "1": "T2"}, "labels": labels, "regions_class_order": [1, 2, 3]}
    return folders.write(
        tmp_path_factory.mktemp("brain"), mri_case, (1, 4, 1), dataset, "nnUNetPlannerResEncM", edit=narrow
    )


@pytest.fixture(params=["ct", "brain"])
def job(request, tmp_path):
    """A folder, and a scan that needs resampling and several windows."""
    (tmp_path / "in").mkdir()
    is_ct = request.param == "ct"
    channels, spacing = (
        ([folders.phantom((51, 22, 27), 9)], (1.3, 1.5, 1.7)) if is_ct else (mri((47, 12, 40), 9), (0.9, 5, 0.8))
    )
    paths = [
        folders.save(tmp_path / "in" / f"scan_{i:04}.nii.gz", voxels, spacing) for i, voxels in enumerate(channels)
    ]
    return request.getfixturevalue(request.param), list(map(str, paths))


def read(path):
    return numpy.asarray(nibabel.load(path).dataobj)


def assert_same_labels(ours, theirs):
    assert ours.shape == theirs.shape and len(numpy.unique(theirs)) > 2
    assert (ours == theirs).mean() >= 0.9999


def test_the_planner_chose_what_these_tests_are_for(brain):
    plans = json.loads((brain / "plans.json").read_text())
    configuration = plans["configurations"]["3d_fullres"]
    assert plans["transpose_forward"] != [0, 1, 2] and all(configuration["use_mask_for_norm"])
    assert configuration["architecture"]["network_class_name"].endswith("ResidualEncoderUNet")


@pytest.mark.parametrize("mirror", [False, True])
def test_command_matches_nnunet(job, mirror, tmp_path):
    folder, paths = job
    folders.predictor(folder, mirror, float32=True).predict_from_files_sequential(
        [paths], [str(tmp_path / "theirs")], True
    )
    flags = ["--probabilities"] if mirror else ["--no-mirror"]
    with on_kernels():
        assert main(["segment", str(tmp_path / "in"), "--model", str(folder), "-o", str(tmp_path / "out"), *flags]) == 0
    assert_same_labels(read(tmp_path / "out" / "scan.nii.gz"), read(tmp_path / "theirs.nii.gz"))
    if mirror:
        expected = numpy.load(tmp_path / "theirs.npz")["probabilities"].T
        numpy.testing.assert_allclose(read(tmp_path / "out" / "scan_probabilities.nii"), expected, atol=2e-4)


def test_predictor_matches_nnunet(job, tmp_path):
    folder, paths = job
    stock, ours = folders.predictor(folder, False, float32=True), voxboost.accelerate(folders.predictor(folder, False))
    image, properties = stock.plans_manager.image_reader_writer_class().read_images(paths)
    labels, probabilities = stock.predict_single_npy_array(image, dict(properties), save_or_return_probabilities=True)
    with on_kernels():
        mine, again = ours.predict_single_npy_array(image, properties, save_or_return_probabilities=True)
        ours.predict_from_files(str(tmp_path / "in"), str(tmp_path / "out"), save_probabilities=True)
        (listed,) = ours.predict_from_files_sequential([paths], None)
        data = torch.randn(len(paths), 9, 30, 26)
        logits = ours.predict_logits_from_preprocessed_data(data)
    for each in (mine, listed, read(tmp_path / "out" / "scan.nii.gz").T):
        assert_same_labels(each, labels)
    for each in (again, numpy.load(tmp_path / "out" / "scan.npz")["probabilities"]):
        numpy.testing.assert_allclose(each, probabilities, atol=2e-4)
    torch.testing.assert_close(logits.float(), stock.predict_logits_from_preprocessed_data(data), atol=1e-2, rtol=1e-2)
    ours.network = None  # nnU-Net's residual blocks do not pickle
    assert type(pickle.loads(pickle.dumps(ours))) is type(voxboost.restore(ours)) is type(stock).__base__


def test_recipe_for_a_trainer(tmp_path):
    losses = []

    def train(trainer):
        patch, scales = trainer.configuration_manager.patch_size, trainer._get_deep_supervision_scales()
        targets = [torch.zeros(2, 1, *(round(a * b) for a, b in zip(patch, each, strict=True))) for each in scales]
        batch, start = {"data": torch.randn(2, 1, *patch), "target": targets}, trainer.network.state_dict()
        start = {key: value.clone() for key, value in start.items()}
        for prepare in (lambda network: network, voxboost.accelerate):
            prepare(trainer.network).load_state_dict(start)
            trainer.optimizer, _ = trainer.configure_optimizers()
            losses.append([float(trainer.train_step(batch)["loss"]) for _ in range(3)])

    dataset = {"channel_names": {"0": "CT"}, "labels": {"background": 0, **{str(i): i for i in range(1, 40)}}}
    with on_kernels():
        folders.write(tmp_path, ct_case, (2, 2, 2), dataset, edit=narrow, train=train)
    assert losses[1] == pytest.approx(losses[0], rel=1e-3) and losses[0][2] < losses[0][0]


@pytest.fixture
def editable(ct, tmp_path):
    """A copy of the folder, and a function that segments one scan with it."""
    folder = shutil.copytree(ct, tmp_path / "model")
    scan = folders.save(tmp_path / "a.nii", ct_case(7)[0][0], (2, 2, 2))

    def segment(*flags):
        status = main(
            ["segment", str(scan), "--model", str(folder), "-o", str(tmp_path / "b.nii"), "--no-mirror", *flags]
        )
        return None if status else read(tmp_path / "b.nii").copy()

    return folder, segment


def edit_plans(folder, **changes):
    plans = json.loads((folder / "plans.json").read_text())
    configuration = plans["configurations"]["3d_fullres"]
    configuration.update(changes)
    plans["configurations"].update(base=configuration, **{"3d_fullres": {"inherits_from": "base"}})
    (folder / "plans.json").write_text(json.dumps(plans), encoding="utf-8-sig")


def edit_checkpoint(folder, **changes):
    path = folder / "fold_0" / "checkpoint_final.pth"
    torch.save({**torch.load(path, weights_only=False), **changes}, path)


def test_saved_postprocessing(editable, tmp_path):
    from nnunetv2.postprocessing import remove_connected_components as theirs

    folder, segment = editable
    raw = segment()
    common = numpy.bincount(raw.ravel()).argsort()[::-1]
    steps = [theirs.remove_all_but_largest_component_from_segmentation] * 2
    settings = [{"labels_or_regions": [common[0], tuple(common[1:3])]}, {"labels_or_regions": common[3]}]
    (folder / "crossval_results_folds_0_1").mkdir()
    (folder / "crossval_results_folds_0_1" / "postprocessing.pkl").write_bytes(pickle.dumps((steps, settings)))
    cleaned = segment()
    assert (cleaned != raw).any() and (cleaned == theirs.apply_postprocessing(raw, steps, settings)).all()
    assert (segment("--no-postprocessing") == raw).all()
    assert "1,'=2+2," in (tmp_path / "b.csv").read_text()


def test_old_plans_and_numpy_1_checkpoints(editable):
    folder, segment = editable
    expected = segment()
    old = json.loads((folder / "plans.json").read_text())["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"]
    edit_plans(
        folder, architecture=None, UNet_class_name="PlainConvUNet", UNet_base_num_features=8, unet_max_num_features=8,
        n_conv_per_stage_encoder=old["n_conv_per_stage"], n_conv_per_stage_decoder=old["n_conv_per_stage_decoder"],
        conv_kernel_sizes=old["kernel_sizes"], pool_op_kernel_sizes=old["strides"],
    )  # fmt: skip
    path = folder / "fold_0" / "checkpoint_final.pth"
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name).replace(b"numpy._core", b"numpy.core") for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    assert b"numpy.core.multiarray" in path.read_bytes() and (segment() == expected).all()


def test_a_checkpoint_in_the_format_before_zip_opens_wherever_torch_reads_that_safely(editable, capsys):
    folder, segment = editable
    expected, path = segment(), folder / "fold_0" / "checkpoint_final.pth"
    torch.save(torch.load(path, weights_only=False), path, _use_new_zipfile_serialization=False)
    torch.save(torch.ones(1), plain := folder / "plain.pt", _use_new_zipfile_serialization=False)
    try:
        torch.load(plain, weights_only=True)
    except pickle.UnpicklingError:
        assert segment() is None and "the format of torch before 1.6" in capsys.readouterr().err
    else:
        assert (segment() == expected).all()


def test_checkpoints_that_hold_numpy_arrays(editable):
    folder, segment = editable
    expected = segment()
    logged = [numpy.ones((2, 3), "f4").T, numpy.array([]), numpy.array(["a"]), numpy.array([None]), numpy.array(2.0)]
    edit_checkpoint(folder, logging=logged, inference_allowed_mirroring_axes=numpy.array([0, 2]))
    assert (segment() == expected).all()
    assert results_folders.load(folder, results_folders.Choices()).mirror == [0, 2]


@pytest.mark.parametrize(
    ("trainer", "is_known"),
    [
        ("nnUNetTrainer_2000_epochs_DA5NoMirroring", True),
        ("nnUNetTrainerSkeletonRecall", True),
        ("nnUNetTrainer_MOSAIC_1k_QuarterLR_NoMirroring", True),
        ("nnUNetTrainerDiceTopK10Loss_2000epochs", True),
        ("nnUNetTrainer_SomethingNew", False),
    ],
)
def test_only_familiar_trainers_are_taken_on_trust(trainer, is_known, editable, capsys):
    folder, segment = editable
    edit_checkpoint(folder, trainer_name=trainer)
    assert (segment() is not None) == is_known
    assert (trainer in capsys.readouterr().err) != is_known
    assert is_known or segment("--any-trainer") is not None


def test_a_forbidden_mirror_is_not_ignored_in_silence(editable, capsys):
    folder, segment = editable
    edit_checkpoint(folder, inference_allowed_mirroring_axes=None)
    assert (segment("--mirror") == segment()).all()
    assert capsys.readouterr().err.count("--mirror is not used") == 1


def test_new_postprocessing_redoes_a_scan_and_new_hints_of_orientation_do_not(editable, tmp_path, capsys):
    folder, _ = editable

    def said():
        scan = str(tmp_path / "a.nii")
        assert main(["segment", scan, "--model", str(folder), "--no-mirror", "-o", str(tmp_path / "out")]) == 0
        return "".join(capsys.readouterr())

    assert "Wrote" in said() and "Wrote" not in said()
    (folder / "fold_0" / "validation").mkdir()
    folders.save(folder / "fold_0" / "validation" / "case.nii.gz", numpy.zeros((2, 2, 2), "u1"), (-2, -2, 2))
    assert "kept a, though today's version would take LPS for the orientation" in said()
    (folder / "postprocessing.pkl").write_bytes(pickle.dumps(([], [])))
    assert "Wrote" in said()


def test_training_orientation_is_read_from_validation_results(editable, capsys):
    folder, segment = editable
    in_ras, in_lps = segment(), segment("--orientation", "LPS")
    assert capsys.readouterr().err.count("pass --orientation") == 1
    (folder / "fold_0" / "validation").mkdir()
    folders.save(folder / "fold_0" / "validation" / "case.nii.gz", in_ras, (-2, -2, 2))
    assert (in_ras != in_lps).any() and (segment() == in_lps).all()
    assert "orientation" not in capsys.readouterr().err


class RunsCode:
    def __reduce__(self):
        return print, ("ran",)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: edit_plans(f, previous_stage="3d_lowres"), "needs its 3d_lowres stage"),
        (lambda f: edit_plans(f, normalization_schemes=["Mine"]), "normalisation Mine"),
        (lambda f: edit_plans(f, resampling_fn_data="mine"), "resampling mine"),
        (lambda f: edit_plans(f, architecture={"network_class_name": "os.system"}), "architecture os.system"),
        (lambda f: edit_checkpoint(f, trainer_name="MyTrainer"), "trainer MyTrainer"),
        (lambda f: edit_checkpoint(f, trainer_name="nnUNetTrainer_GELU"), "trainer nnUNetTrainer_GELU"),
        (lambda f: edit_checkpoint(f, network_weights={}), "do not fit together"),
        (lambda f: edit_checkpoint(f, logging=RunsCode()), "could run code"),
        (lambda f: (f / "postprocessing.pkl").write_bytes(pickle.dumps(RunsCode())), "post-processing print"),
        (lambda f: (f / "fold_1" / "checkpoint_final.pth").write_bytes(b"PK\3\4"), "fold_1"),
        (lambda f: (f / "dataset.json").write_text("{"), "dataset.json is not JSON"),
        (lambda f: (f / "plans.json").unlink(), "has no plans.json"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(editable, damage, cause, capsys):
    folder, segment = editable
    damage(folder)
    assert segment() is None
    printed = capsys.readouterr()
    assert cause in printed.err and "ran" not in printed.out.split()


@pytest.fixture
def as_on_cuda(monkeypatch):
    """With stock's operators, which keeps Triton's interpreter out of it."""
    monkeypatch.setitem(devices.BACK_ENDS, "cpu", "cuda")
    monkeypatch.setattr("voxboost.ops.gpu.trial._first_verdict", lambda *_: Verdict(None, "no trial"))
    monkeypatch.setattr("voxboost.ops.gpu.trial.verdicts", {})


@pytest.mark.parametrize(("options", "dtype"), [([], torch.float16), (["--precision", "float32"], torch.float32)])
def test_on_cuda_the_command_defaults_to_half(options, dtype, ct, as_on_cuda, tmp_path, monkeypatch):
    seen, add = set(), OpenSlab.add
    monkeypatch.setattr(OpenSlab, "add", lambda *args: seen.add(args[4].dtype) or add(*args))
    scan = folders.save(tmp_path / "scan.nii.gz", folders.phantom((20, 20, 20)), (2, 2, 2))
    assert (
        main(["segment", str(scan), "--model", str(ct), "--no-mirror", "-o", str(tmp_path / "out.nii"), *options]) == 0
    )
    assert seen == {dtype}


@pytest.mark.parametrize("on_device", [True, False])
def test_the_predictor_says_where_to_blend(on_device, ct, as_on_cuda, monkeypatch):
    seen, add_window = set(), blending._Workspace.add_window
    monkeypatch.setattr(
        blending._Workspace, "add_window", lambda *args: seen.add(args[0]._is_on_device) or add_window(*args)
    )
    predictor = voxboost.accelerate(folders.predictor(ct, mirror=False))
    predictor.perform_everything_on_device = on_device
    predictor.predict_sliding_window_return_logits(torch.randn(1, 20, 20, 20))
    assert seen == {on_device}
