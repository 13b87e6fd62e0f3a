"""Other people's commands as whole processes, plain and under `voxboost run`."""

import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from voxboost.bench import nnunet_folders as folders
from voxboost.bench import stand_ins
from voxboost.bench.studies import scans
from voxboost.bench.studies.findings import Findings, Inputs
from voxboost.bench.studies.processes import FIGURE, measure, temporary_folder

RUN = sys.executable, "-m", "voxboost", "run"
_LEAST_EQUAL = 0.9995  # of the labels, on trained weights
_SHORT_TRAINING = f"""
import statistics, time
from nnunetv2.run.run_training import run_training_entry
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
start, step, seconds = nnUNetTrainer.on_train_start, nnUNetTrainer.train_step, []
def start_briefly(self):
    self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 1, 6, 1
    start(self)
def timed_step(self, batch):
    before, result = time.perf_counter(), step(self, batch)
    seconds.append(time.perf_counter() - before)
    return result
nnUNetTrainer.on_train_start, nnUNetTrainer.train_step = start_briefly, timed_step
run_training_entry()
print("{FIGURE}step seconds=", statistics.median(seconds))
"""


def _program(name: str) -> str:
    if not (found := shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)):
        raise ValueError(f"this suite needs the command {name}")
    return found


def _compare(root: Path, command: Callable[[Path], Sequence[object]], **variables: object) -> Findings:
    """`command` writes into the folder that it is given. The first accelerated run fills the kernel cache."""
    found = Findings()
    for name, prefix in (("empty cache", RUN), ("stock", ()), ("voxboost run", RUN)):
        (output := root / name).mkdir()
        found.rows[name] = measure(*prefix, *command(output), VOXBOOST_CACHE_DIR=root / "kernels", **variables)
    theirs, ours = (
        sorted(path.relative_to(root / name) for path in (root / name).rglob("*")) for name in ("stock", "voxboost run")
    )
    found.at_most("files that only one side wrote", len(set(theirs) ^ set(ours)), 0)
    volumes = [path for path in theirs if path.name.endswith(".nii.gz") and path in ours]
    equal = [
        scans.read_labels(root / "stock" / path) == scans.read_labels(root / "voxboost run" / path) for path in volumes
    ]
    found.rows["voxboost run"]["labels equal"] = sum(int(each.sum()) for each in equal) / sum(x.size for x in equal)
    return found


def _ratio(found: Findings, figure: str = "seconds") -> float:
    return found.rows["stock"][figure] / found.rows["voxboost run"][figure]


def _must_agree(found: Findings) -> Findings:
    found.at_least("labels equal, on trained weights", found.rows["voxboost run"]["labels equal"], _LEAST_EQUAL)
    return found


def _totalsegmentator(inputs: Inputs, *flags: str) -> Findings:
    command = _program("TotalSegmentator"), "-i", inputs.file("ct/abdomen.nii.gz"), "--ml", "--device", "cpu", *flags
    with temporary_folder() as root:
        home = stand_ins.totalsegmentator_home(root, "--fast" in flags)
        return _compare(root, lambda output: [*command, "-o", output / "labels.nii.gz"], TOTALSEG_HOME_DIR=home)


def totalsegmentator_fast(inputs: Inputs) -> Findings:
    found = _totalsegmentator(inputs, "--fast")
    found.at_least("speed-up", _ratio(found), 3)
    return found


def totalsegmentator_full(inputs: Inputs) -> Findings:
    found = _totalsegmentator(inputs)
    found.at_least("speed-up", _ratio(found), 7)
    found.at_most("peak memory, as a share of stock's", 1 / _ratio(found, "peak GB"), 0.5)
    return found


def nnunet_prediction(inputs: Inputs) -> Findings:
    with temporary_folder() as root, folders.environment(root):
        stand_ins.ct_model(root)
        command = (
            _program("nnUNetv2_predict"),
            "-i",
            scans.write_scan(root, (256, 256, 200)).parent,
            *scans.NNUNET_FLAGS,
        )
        found = _compare(root, lambda output: [*command, "-o", output])
    found.at_least("speed-up", _ratio(found), 10)
    return found


def nnunet_trained(inputs: Inputs) -> Findings:
    """With mirroring, on twenty small scans."""
    model, images = inputs.file("hippocampus/model"), inputs.file("hippocampus/imagesTs")
    command = _program("nnUNetv2_predict_from_modelfolder"), "-m", model, "-i", images, "-f", 0, "-device", "cpu"
    with temporary_folder() as root:
        return _must_agree(_compare(root, lambda output: [*command, "-o", output]))


def hd_bet(inputs: Inputs) -> Findings:
    """The hippocampus model stands in for its own."""
    command = _program("hd-bet"), "-i", inputs.file("hippocampus/imagesTs"), "-device", "cpu", "--disable_tta"
    with temporary_folder() as root:
        home = stand_ins.hd_bet_home(root, inputs.file("hippocampus/model"))
        return _must_agree(
            _compare(root, lambda output: [*command, "--save_bet_mask", "-o", output], HOME=home, USERPROFILE=home)
        )


def deepbet(inputs: Inputs) -> Findings:
    with temporary_folder() as root:
        (root / "scans").mkdir()
        shutil.copy(inputs.file("head_t1.nii.gz"), root / "scans")
        command = _program("deepbet-cli"), "-i", root / "scans", "--no_gpu"
        return _must_agree(_compare(root, lambda output: [*command, "-o", output]))


def monai_bundle(inputs: Inputs) -> Findings:
    with temporary_folder() as root:
        bundle = stand_ins.monai_bundle(root, f"{FIGURE}inferer seconds=")
        command = sys.executable, "-m", "monai.bundle", "run", "--config_file", bundle
        found = _compare(
            root, lambda output: [*command, "--scan", inputs.file("ct/abdomen.nii.gz"), "--labels", output]
        )
    found.at_least("speed-up in the inferer", _ratio(found, "inferer seconds"), 5)
    return found


def nnunet_training(inputs: Inputs) -> Findings:
    """Six steps, and then nnU-Net's own validation. Augmentation runs between the steps, outside their time."""
    found = Findings()
    with temporary_folder() as root, folders.environment(root):
        shutil.copytree(inputs.file("hippocampus"), root / "raw" / "Dataset001_Hippocampus")
        measure(_program("nnUNetv2_plan_and_preprocess"), "-d", 1, "-c", "3d_fullres", "-np", 1, "-npfp", 1)
        command = sys.executable, "-c", _SHORT_TRAINING, 1, "3d_fullres", 0, "-device", "cpu"
        for name, prefix in (("stock", ()), ("voxboost run", RUN)):
            found.rows[name] = measure(*prefix, *command, nnUNet_results=root / name, nnUNet_n_proc_DA=0)
        (checkpoint,) = (root / "voxboost run").rglob("checkpoint_final.pth")
        folders.predictor(checkpoint.parents[1], mirror=False)  # which raises unless it loads
        mentions = checkpoint.read_bytes().count(b"voxboost.")
    found.at_least("speed-up of a step", _ratio(found, "step seconds"), 4)
    found.at_most("names of voxboost in a checkpoint that plain nnU-Net loaded", mentions, 0)
    return found
