"""What a results folder's files say: names, faults and trainers."""

import json
import math
import pickle
import re
import shutil
import sys
from pathlib import Path

import nnunetv2
import numpy
import pytest
import torch
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation

from voxboost.integrations.nnunet import folder as results_folders
from voxboost.integrations.nnunet import trainers
from voxboost.integrations.nnunet.labels import Labels
from voxboost.scans.formats import voxel_sizes
from voxboost.scans.scan import Scan

pytestmark = pytest.mark.filterwarnings("ignore")

CHECKPOINT = "fold_0/checkpoint_final.pth"
STAGE = "configurations/3d_fullres"
ARGUMENTS = f"{STAGE}/architecture/arch_kwargs"
STATISTICS = "foreground_intensity_properties_per_channel/0"


@pytest.mark.parametrize(
    ("labels", "order", "names"),
    [
        ({"whole": [1, 2, 3], "core": [2, 3], "tip": 3}, [1, 2, 3], {1: "rest of whole", 2: "rest of core", 3: "tip"}),
        ({"whole": [1, 2, 3], "core": [1, 2], "tip": 1}, [1, 2, 3], {1: "rest of whole", 2: "rest of core", 3: "tip"}),
        ({"all": [1, 2, 4], "core": [1, 4], "tip": [4]}, [2, 1, 4], {1: "rest of core", 2: "rest of all", 4: "tip"}),
        ({"all": [1, 2, 3], "mass": [2, 3], "tumor": 2}, [1, 3, 2], {1: "rest of all", 2: "tumor", 3: "rest of mass"}),
        ({"liver": [1, 2], "spleen": 3, "ignore": 4}, [3, 1], {1: "spleen", 3: "liver"}),
        ({"left": [1, 2], "right": [3, 4]}, [1, 1], {1: "left and right"}),
        ({"whole": [1, 2, 3], "core": [2, 3], "tip": 3}, [1, 1, 2], {1: "rest of whole", 2: "tip"}),
        ({"whole": [1, 2, 3], "core": [2, 3], "tip": 3}, [1, 2, 1], {1: "rest of whole", 2: "rest of core"}),
        ({"tip": 2, "whole": [1, 2]}, [2, 1], {1: "whole", 2: "rest of tip"}),
        ({"whole": [1, 2], "hole": 2}, [1, 0], {1: "rest of whole"}),
        ({"b": [2], "a": "1", "ignore": 3}, None, {1: "a", 2: "b"}),
        ({"a": 1, "b": 5}, None, {1: "a"}),
    ],
)
def test_names_say_what_each_written_number_means(labels, order, names):
    found = Labels.of({"labels": {"background": 0, **labels}, "regions_class_order": order})
    assert found.names == {0: "background", **names} and found.regions == order


@pytest.fixture
def folder(ct, tmp_path):
    return shutil.copytree(ct, tmp_path / "model", ignore=shutil.ignore_patterns("fold_1"))


def load(folder, **choices):
    return results_folders.load(folder, results_folders.Choices(**choices))


def edit(path, keys, value):
    is_json = path.suffix == ".json"
    holder = content = json.loads(path.read_bytes()) if is_json else torch.load(path, weights_only=False)
    *steps, last = keys.split("/")
    for step in steps:
        holder = holder[step]
    holder[last] = value(holder[last]) if callable(value) else value
    path.write_text(json.dumps(content), "utf-8-sig") if is_json else torch.save(content, path)


def fault_of(folder, **choices):
    with pytest.raises(ValueError) as caught:
        load(folder, **choices)
    return str(caught.value)


FAULTS = {
    "plans.json": {
        f"{STAGE}/spacing": [[0, 1, 1], [math.nan] * 3, [-2, 2, 2], [2], "2", [2e-3] * 3, [2e3] * 3, None],
        f"{STAGE}/patch_size": [[0, 16, 16], [17] * 3, [16.5] * 3, [2**20] * 3, [16, 16], None],
        f"{STAGE}/normalization_schemes": [[], "CTNormalization"],
        f"{STAGE}/use_mask_for_norm": [[], False],
        f"{STAGE}/previous_stage": ["3d_fullres", 3],
        f"{ARGUMENTS}/strides": [[[0, 0, 0]]],
        "transpose_forward": [[0, 0, 1], [0, 1], [1, 2, 3], None],
        "transpose_backward": [[2, 2, 2]],
        f"{STATISTICS}/mean": [math.nan, "1", None],
        f"{STATISTICS}/std": [-1, math.inf],
        f"{STATISTICS}/percentile_00_5": [math.nan, 1e6],
        "foreground_intensity_properties_per_channel": [{}],
        "image_reader_writer": [None],
    },
    "dataset.json": {
        "labels/organ 2": [math.inf, math.nan, 1.5, -1, 10**12, None, [], "two", [2, math.inf]],
        "labels": [[0, 1], {"background": 0}],
        "channel_names": [{}, 1],
    },
    CHECKPOINT: {
        "trainer_name": [None],
        "init_args/configuration": [None],
        "inference_allowed_mirroring_axes": [(3,), (0, 0), "xyz", 1],
        "network_weights": [None],
        "network_weights/decoder.seg_layers.0.bias": [lambda bias: bias * math.nan, torch.zeros(1), 3],
    },
}


@pytest.mark.parametrize(("name", "keys"), [(name, keys) for name in FAULTS for keys in FAULTS[name]])
def test_an_error_names_the_file_and_the_value_at_fault(name, keys, folder):
    sound = (folder / name).read_bytes()
    for value in FAULTS[name][keys]:
        (folder / name).write_bytes(sound)
        edit(folder / name, keys, value)
        said = fault_of(folder)
        assert said.startswith(str(folder / name)) and keys.rpartition("/")[2] in said, (value, said)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plans.json", b"[]"),
        ("plans.json", b"{}"),
        ("dataset.json", b"\xff\xff"),
        ("dataset.json", b'{"labels": {"background": 0, "a": [1, 2]}, "regions_class_order": [1, 2]}'),
        (CHECKPOINT, b""),
        ("postprocessing.pkl", b"\x80"),
        ("postprocessing.pkl", ([], [{"labels_or_regions": 1}])),
        ("postprocessing.pkl", ([remove_all_but_largest_component_from_segmentation], [{"labels_or_regions": 1.5}])),
        ("postprocessing.pkl", ([print], [{}])),
    ],
)
def test_a_damaged_file_is_named(name, content, folder):
    (folder / name).write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
    assert str(folder / name) in fault_of(folder)


def test_what_nnunet_can_follow_still_loads(folder):
    edit(folder / "plans.json", f"{STATISTICS}/percentile_99_5", math.inf)
    edit(folder / "dataset.json", "labels/organ 39", 50.0)
    recipe = load(folder)
    assert max(recipe.names) == 38 and "organ 39" in recipe.notes[0]


def test_no_familiar_trainer_builds_a_network_of_its_own():
    bases, builders = {}, set()
    for file in Path(nnunetv2.__path__[0], "training", "nnUNetTrainer").rglob("*.py"):
        for name, parents, body in re.findall(
            r"^class (\w+)\((.*?)\):(.*?)(?=^class |\Z)", file.read_text("utf-8"), re.S | re.M
        ):
            bases[name] = parents.replace(",", " ").split()
            builders |= {name} if "def build_network_architecture" in body else set()

    def changes_network(name):
        return name != "nnUNetTrainer" and (name in builders or any(map(changes_network, bases.get(name, ()))))

    assert set(filter(changes_network, bases)) & trainers.FAMILIAR == {"nnUNetTrainerBN"}


TRAINER = """
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

def network(name, arguments, imported, channels, classes):
    arguments = {**arguments, "nonlin": "torch.nn.%s", "nonlin_kwargs": {}}
    return get_network_from_plans(name, arguments, imported, channels, classes, deep_supervision=False)

class nnUNetTrainerDice_300epochs(nnUNetTrainer):
    @staticmethod
    def build_network_architecture(plans_manager, stage, channels, classes, enable_deep_supervision=True):
        described = stage.network_arch_class_name, stage.network_arch_init_kwargs
        return network(*described, stage.network_arch_init_kwargs_req_import, channels, classes)

class Older(nnUNetTrainer):
    @staticmethod
    def build_network_architecture(name, arguments, imported, channels, classes, enable_deep_supervision=True):
        return network(name, arguments, imported, channels, classes)

class Replanning(nnUNetTrainer):
    @staticmethod
    def build_network_architecture(plans_manager, stage, channels, classes, enable_deep_supervision=True):
        stage.configuration["spacing"] = [1, 1, 1]
        return nnUNetTrainer.build_network_architecture(plans_manager, stage, channels, classes, False)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(layer):
        (tmp_path / layer).mkdir()
        (tmp_path / layer / "own_trainers.py").write_text(TRAINER % layer)
        monkeypatch.setenv("nnUNet_extTrainer", str(tmp_path / layer))

    return install


def activations(recipe):
    return {type(each).__name__ for each in recipe.models[0].modules()} & {"LeakyReLU", "GELU", "SiLU"}


@pytest.mark.parametrize("trainer", ["nnUNetTrainerDice_300epochs", "Older"])
def test_an_unfamiliar_trainer_builds_its_own_network(trainer, folder, install):
    planned, paths = load(folder), list(sys.path)  # its weights must outlast the file's being overwritten
    edit(folder / CHECKPOINT, "trainer_name", trainer)
    assert all(each in fault_of(folder) for each in (trainer, "nnUNet_extTrainer", "--any-trainer"))
    for layer in ("GELU", "SiLU"):  # from two modules of one name
        install(layer)
        recipe = load(folder)
        assert activations(recipe) == {layer}
    assert recipe.files == planned.files and sys.path == paths and not recipe.models[0].training
    torch.testing.assert_close(recipe.models[0].state_dict(), planned.models[0].state_dict())
    assert activations(load(folder, any_trainer=True)) == {"LeakyReLU"}


def test_a_trainer_that_cannot_be_followed_is_refused(folder, install, monkeypatch):
    install("GELU")
    for trainer, cause in [("Replanning", "changes the plans' spacing"), ("network", "no such trainer")]:
        edit(folder / CHECKPOINT, "trainer_name", trainer)
        assert cause in fault_of(folder)
    edit(folder / CHECKPOINT, "trainer_name", "Older")
    monkeypatch.setitem(sys.modules, "nnunetv2.utilities.get_network_from_plans", None)
    assert "own_trainers.py cannot be imported" in fault_of(folder)
    monkeypatch.setitem(sys.modules, "nnunetv2", None)
    assert "nnU-Net is not installed" in fault_of(folder)


def test_a_model_cannot_run_code_through_a_trainer(folder, install, monkeypatch):
    edit(folder / CHECKPOINT, "trainer_name", "Older")
    (folder / "own_trainers.py").write_text(TRAINER % "GELU")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("nnUNet_extTrainer", "")
    assert "no such trainer" in fault_of(folder)
    install("GELU")
    edit(folder / "plans.json", f"{ARGUMENTS}/block", "builtins.print")
    assert "the layer builtins.print" in fault_of(folder)
    edit(folder / "plans.json", f"{STAGE}/architecture/network_class_name", "builtins.print")
    assert "the architecture builtins.print" in fault_of(folder)


@pytest.mark.parametrize("length", [1e-4, 1e4])
def test_a_spacing_that_fits_no_scan_names_the_plans(folder, length):
    edit(folder / "plans.json", f"{STAGE}/spacing", [length] * 3)
    edit(folder / "plans.json", "original_median_spacing_after_transp", [length] * 3)
    scan = Scan(numpy.ones((1, 8, 8, 8), "f4"), voxel_sizes.unplaced((8, 8, 8), (1, 1, 1)))
    with pytest.raises(ValueError, match=rf"×{length:g} in the model's plans\.json"):
        load(folder).prepare(scan, "LPS", 10**6)
