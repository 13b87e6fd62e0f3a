"""Bundles with steps, weights and code of their own, against MONAI's evaluator. Their networks are tiny."""

import copy
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import monai
import nibabel
import numpy
import pytest
import torch
import torchscript
from scipy import ndimage

from voxboost.core.settings import Settings
from voxboost.integrations import checkpoints
from voxboost.integrations.bundles import loading, sampling
from voxboost.scans import formats
from voxboost.scans.recipes import Inference
from voxboost.windows import labelling
from voxboost.windows.blending import Sweep
from voxboost.windows.confidence import Confidence
from voxboost.windows.crew import Crew
from voxboost.windows.ensemble import Ensemble
from voxboost.windows.probabilities import Probabilities

pytestmark = pytest.mark.filterwarnings("ignore")

# Under SPACING, every second plane of the first two lies halfway between two of the network's.
HALVES = numpy.array([[0, 0, -0.75, 3.3], [-0.75, 0, 0, 7.1], [0, 1.5, 0, -2], [0, 0, 0, 1]])
OBLIQUE = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.1, 0, 0.05)) @ HALVES
UNEVEN = numpy.diag([-1.13, 0.91, 2.07, 1])


@pytest.fixture(autouse=True, scope="module")
def one_search_of_monai():
    """Each parser would go through all of MONAI's modules again, for most of a test's time."""
    locator = monai.bundle.ComponentLocator()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(monai.bundle.config_parser, "ComponentLocator", lambda excludes: locator)
        yield


def image(name, **arguments):
    return {"_target_": name, "keys": "image", **arguments}


def pred(name, **arguments):
    return {"_target_": name, "keys": "pred", **arguments}


def convolution(classes=3, channels=1, kind="Conv3d"):
    sizes = {"in_channels": channels, "out_channels": classes, "kernel_size": 3, "padding": 1}
    return {"_target_": f"torch.nn.{kind}", **sizes}


def loader(name="model.pt", network="@network", **options):
    path = f"$@bundle_root + '/models/{name}'"
    return {"_target_": "CheckpointLoader", "load_path": path, "load_dict": {"model": network}, **options}


TURN, SPACING = image("Orientationd", axcodes="RAS"), image("Spacingd", pixdim=[1.5] * 3)
CROP = image("CropForegroundd", source_key="image", select_fn="$lambda x: x != 0")
SOFTMAX, ARGMAX = pred("Activationsd", softmax=True), pred("AsDiscreted", argmax=True)
SIGMOID, THRESHOLD = pred("Activationsd", sigmoid=True), pred("AsDiscreted", threshold=0.5)
NEAREST = pred("Invertd", transform="@preprocessing", orig_keys="image")
LINEAR, LARGEST = NEAREST | {"nearest_interp": False}, pred("KeepLargestConnectedComponentd")
PAINT = pred("Lambdad", func="$lambda x: torch.where(x[[2]] > 0, 4, torch.where(x[[0]] > 0, 1, 2 * x[[1]]))")
NESTED = {"channel_def": {"0": "core", "1": "whole", "2": "enhancing"}}
ORGANS = {"channel_def": {"0": "background", "1": "liver", "2": "spleen"}}


class Bundle:
    def __init__(self, root, before=(TURN, SPACING), after=(ARGMAX, NEAREST), output=ORGANS, saving=(), **parts):
        self.root, self.path, self.scan = root, root / "configs" / "inference.json", root / "scan.nii"
        save = pred("SaveImaged", output_dir=str(root / "theirs"), output_postfix="", separate_folder=False)
        evaluator = {name: f"@{name}" for name in ("device", "network", "inferer", "postprocessing")}
        self.content = {
            "bundle_root": str(root),
            "device": "$torch.device('cpu')",
            "network": convolution(),
            "preprocessing": {
                "_target_": "Compose",
                "transforms": [image("LoadImaged"), image("EnsureChannelFirstd"), *before],
            },
            "dataset": {"_target_": "Dataset", "data": [{"image": str(self.scan)}], "transform": "@preprocessing"},
            "dataloader": {"_target_": "DataLoader", "dataset": "@dataset"},
            "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [12] * 3},
            "postprocessing": {"_target_": "Compose", "transforms": [*after, save | dict(saving)]},
            "handlers": [loader()],
            "evaluator": {
                "_target_": "SupervisedEvaluator",
                "val_data_loader": "@dataloader",
                "val_handlers": "@handlers",
                **evaluator,
            },
            "run": ["$@evaluator.run()"],
            **parts,
        }
        self.write("configs/metadata.json", json.dumps({"network_data_format": {"outputs": {"pred": output}}}))
        self.write("configs/inference.json", json.dumps(self.content))
        self.save(weights())
        self.store(HALVES)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def change(self, **parts):
        self.content |= parts
        self.write("configs/inference.json", json.dumps(self.content))

    def save(self, content, name="model.pt"):
        (self.root / "models").mkdir(exist_ok=True)
        torch.save(content, self.root / "models" / name)

    def store(self, affine, seed=0):
        voxels = ndimage.gaussian_filter(numpy.random.default_rng(seed).normal(size=(21, 11, 24)), 1) * 8
        nibabel.Nifti1Image(numpy.pad(voxels, [(3, 2), (0, 3), (4, 1)]).astype("f4"), affine).to_filename(self.scan)

    def theirs(self):
        path = list(sys.path)
        sys.path.insert(0, str(self.root))
        try:
            monai.bundle.run(config_file=str(self.path))
        finally:
            sys.path[:] = path
            for name in [name for name in sys.modules if name.partition(".")[0] == "scripts"]:
                del sys.modules[name]
        labels = nibabel.load(self.root / "theirs" / "scan.nii.gz").get_fdata().round()
        assert len(numpy.unique(labels)) > 1
        return labels.T

    def load(self, **choices):
        return loading.load(self.path, loading.Choices(**choices))

    def ours(self, recipe=None, **options):
        return segment(recipe or self.load(), formats.read([self.scan], 10**7), **options)


def weights(seed=0, classes=3, channels=1, rank=3):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(classes, channels, *[3] * rank, generator=generator)
    return {"weight": weight, "bias": torch.randn(classes, generator=generator) / 4}


def segment(recipe, scan, probabilities=None, confidence=None, **options):
    prepared = recipe.prepare(scan, recipe.orientation_for(scan.grid), 10**7)
    sweep = Sweep(Ensemble(recipe.models, (len(prepared.volume), *recipe.patch)), prepared.tiling, **options)
    if prepared.infer:
        return prepared.infer(Inference(sweep, Settings(), confidence or Confidence(), probabilities))
    return labelling.label(sweep, prepared.volume, prepared.placement, recipe.regions, probabilities)


def assert_agree(ours, theirs):
    assert ours.dtype.kind in "iu" and (ours == theirs).mean() >= 0.9999


STEPS = {
    "ties": {},
    "oblique ties": {"affine": OBLIQUE},
    "ties before the argmax": {"before": [TURN, SPACING, CROP], "after": [SOFTMAX, NEAREST, ARGMAX]},
    "a crop that ends on a tie": {"before": [TURN, SPACING, CROP], "after": [SOFTMAX, LINEAR, ARGMAX]},
    "largest part last": {"after": [SOFTMAX, LINEAR, ARGMAX, LARGEST]},
    "largest part first": {"after": [ARGMAX, LARGEST, NEAREST], "affine": UNEVEN},
    "labels interpolated": {"after": [ARGMAX, LINEAR], "affine": UNEVEN},
    "labels interpolated and cut": {"after": [ARGMAX, LINEAR], "saving": {"output_dtype": "uint8"}},
    "scores changed": {"after": [pred("Lambdad", func="$lambda x: -x"), ARGMAX, NEAREST]},
    "resized": {"before": [TURN, image("Resized", spatial_size=[12] * 3)], "after": [SOFTMAX, LINEAR, ARGMAX]},
    "sheared": {"before": [SPACING | {"diagonal": True}], "after": [LINEAR, ARGMAX], "affine": OBLIQUE},
    "resampled by the writer": {"after": [ARGMAX], "saving": {"resample": True}},
    "masks painted": {"after": [SIGMOID, LINEAR, THRESHOLD, PAINT], "output": NESTED},
}


@pytest.mark.parametrize("way", STEPS)
def test_steps_give_monais_labels(way, tmp_path):
    changes = dict(STEPS[way])
    affine = changes.pop("affine", HALVES)
    bundle = Bundle(tmp_path, **changes)
    bundle.store(affine)
    assert_agree(bundle.ours(), bundle.theirs())


@pytest.mark.parametrize("affine", [HALVES, OBLIQUE])
def test_ties_are_monais_when_sampled_in_slabs(affine, tmp_path, monkeypatch):
    bundle, slabs, sample = Bundle(tmp_path), [], sampling._sample
    bundle.store(affine)
    monkeypatch.setattr(sampling, "_MOST_VOXELS", 1500)
    monkeypatch.setattr(sampling, "_sample", lambda *given: slabs.append(given[3].shape[1]) or sample(*given))
    assert (bundle.ours() == bundle.theirs()).all() and slabs == [1]  # labels, and not a channel for each class


def test_labels_come_back_without_an_inversion(tmp_path):
    assert_agree(Bundle(tmp_path / "a", after=[ARGMAX]).ours(), Bundle(tmp_path / "b").theirs())


def test_itks_affine_decides_where_the_bundle_names_its_reader(tmp_path):
    import SimpleITK

    bundle = Bundle(tmp_path)
    bundle.store(OBLIQUE)
    bundle.content["preprocessing"]["transforms"][0]["reader"] = "ITKReader"
    bundle.change()
    scan, image = formats.read([bundle.scan], 10**7), SimpleITK.ReadImage(bundle.scan)
    data, _ = bundle.load().prepare.__self__.preprocessing(scan, scan.grid.orientation, 10**7)
    axes = numpy.diag([-1, -1, 1]) @ numpy.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    assert (data["image"].meta["original_affine"][:3, :3] == axes).all() and (axes != scan.grid.affine[:3, :3]).any()


def test_lazy_steps(tmp_path):
    bundle = Bundle(tmp_path)
    bundle.change(preprocessing=bundle.content["preprocessing"] | {"lazy": True})
    assert_agree(bundle.ours(), bundle.theirs())


def test_slices(tmp_path):
    inferer = {"_target_": "SliceInferer", "roi_size": [12, 12], "spatial_dim": 2}
    bundle, steps = Bundle(tmp_path, network=convolution(kind="Conv2d"), inferer=inferer), []
    bundle.save(weights(rank=2))
    assert_agree(bundle.ours(progress=lambda *step: steps.append(step)), bundle.theirs())
    assert len(steps) > 10 and steps == [(done + 1, len(steps)) for done in range(len(steps))]


@pytest.mark.parametrize("after", [[THRESHOLD, NEAREST], [NEAREST]])
def test_probabilities_get_no_second_sigmoid(after, tmp_path):
    parts = {"network": "$torch.nn.Sequential(@first, torch.nn.Sigmoid())", "first": convolution(1)}
    bundle = Bundle(tmp_path, after=after, output={"channel_def": {"0": "liver"}}, **parts)
    bundle.save({f"0.{name}": each for name, each in weights(classes=1).items()})
    recipe, kept = bundle.load(), Probabilities()
    assert_agree(labels := bundle.ours(recipe, probabilities=kept), bundle.theirs())
    assert recipe.names == {1: "liver"} and ((kept.array[0] > 0.5) == labels).all()


@pytest.mark.parametrize("after", [[SOFTMAX, ARGMAX, NEAREST], [SOFTMAX, LINEAR, ARGMAX]])
def test_probabilities_fit_the_labels(after, tmp_path):
    kept, confidence = Probabilities(), Confidence()
    labels = Bundle(tmp_path, [TURN, SPACING, CROP], after).ours(probabilities=kept, confidence=confidence)
    inside = ndimage.binary_erosion(labels > 0)  # at a crop's edge, MONAI mixes in zeros
    assert (kept.array.argmax(0) == labels)[inside].all() and numpy.allclose(kept.array.sum(0), 1, atol=1e-5)
    assert LINEAR not in after or 0.3 < confidence.figure < 1


def test_monais_inferer_mirrors_as_ours_does_and_needs_no_other_rank(tmp_path):
    same = pred("Lambdad", func="$lambda x: x")
    streamed, by_monai = Bundle(tmp_path / "a"), Bundle(tmp_path / "b", after=[same, ARGMAX, NEAREST])
    expected = streamed.ours(mirror=(0, 2))
    assert_agree(by_monai.ours(mirror=(0, 2), crew=Crew(0, 2)), expected)
    assert (expected != streamed.ours()).mean() > 0.05
    with pytest.raises(ValueError, match="--probabilities is not possible"):
        by_monai.ours(probabilities=Probabilities())


def test_weights_as_the_bundle_loads_them(tmp_path):
    bundle = Bundle(tmp_path / "plain")
    bundle.save(weights(1))
    expected, state = bundle.theirs(), weights(1)
    bundle = Bundle(tmp_path / "other", handlers=[])  # its model.pt is not the one to use
    bundle.save({"best": state, "shape": numpy.array([3])}, "best.pt")
    bundle.save({"weight": state["weight"]}, "weight.pt")
    bundle.save({"model": {"bias": state["bias"]}}, "bias.pt")
    (network := torch.nn.Conv3d(1, 3, 3, padding=1)).load_state_dict(state)
    torchscript.save(torchscript.script(network), bundle.root / "models" / "model.ts")
    read = "torch.load(@bundle_root + '/models/best.pt', map_location='cuda:0')"
    ways = {
        "best.pt": {"initialize": [f"$@network.load_state_dict({read}['best'])"]},
        "weight.pt, bias.pt": {"handlers": [loader(name, strict=False) for name in ("weight.pt", "bias.pt")]},
        "model.ts": {"network": "$torch.jit.load(@bundle_root + '/models/model.ts')"},
    }
    original = copy.deepcopy(bundle.content)
    original["network"]["out_channels"] = f"$int(torch.from_numpy({read}['shape']))"
    for checkpoint, parts in ways.items():
        bundle.content = original | parts
        bundle.change()
        recipe = bundle.load()
        assert recipe.checkpoint == checkpoint and not recipe.notes
        assert_agree(bundle.ours(recipe), expected)
        given = bundle.load(weights=bundle.root / "models" / "model.pt")
        assert given.checkpoint == "model.pt" and given.models[0].weight.equal(weights()["weight"])


def test_no_weights_are_left_random_in_silence(tmp_path):
    bundle = Bundle(tmp_path, handlers=[loader("weight.pt", strict=False)])
    bundle.save({"weight": weights()["weight"]}, "weight.pt")
    assert "loads no weights" in bundle.load().notes[0]
    bundle.save({"other": weights()["weight"]}, "weight.pt")
    with pytest.raises(ValueError, match=r"weight\.pt does not fit"):
        bundle.load()
    bundle.change(handlers=[loader("gone.pt", _disabled_=True)])
    with pytest.raises(ValueError, match=r"no file .*gone\.pt"):
        bundle.load()
    bundle.change(handlers=[])
    assert bundle.load().models[0].weight.equal(weights()["weight"])


def test_set_up_may_fail_only_where_it_does_not_touch_the_model(tmp_path):
    bundle = Bundle(tmp_path, initialize=["$open(@bundle_root + '/datalist.json')"])
    assert "datalist.json" in bundle.load().notes[0]
    bundle.change(initialize=["$@network.no_such_method()"])
    with pytest.raises(ValueError, match=r"inference\.json: its initialize::0 failed"):
        bundle.load()


def test_an_ensemble(tmp_path):
    mean = {"_target_": "MeanEnsembled", "keys": ["a", "b"], "output_key": "pred"}
    handlers = [loader(), loader("second.pt", "@second")]
    bundle = Bundle(tmp_path, after=[mean, ARGMAX, NEAREST], second=convolution(), handlers=handlers)
    evaluator = {name: value for name, value in bundle.content["evaluator"].items() if name != "network"}
    members = {"_target_": "EnsembleEvaluator", "networks": ["@network", "@second"], "pred_keys": ["a", "b"]}
    bundle.change(evaluator=evaluator | members)
    bundle.save(weights(1), "second.pt")
    assert_agree(bundle.ours(recipe := bundle.load()), bundle.theirs())
    assert recipe.names == {1: "liver", 2: "spleen"}


def test_a_key_for_each_channel(tmp_path):
    bundle = Bundle(tmp_path, after=[ARGMAX, NEAREST | {"orig_keys": "early"}], network=convolution(channels=2))
    bundle.scan.rename(late := tmp_path / "late.nii")
    bundle.store(HALVES, seed=1)
    keys = {"keys": ["early", "late", "label"]}
    steps = [step | keys for step in bundle.content["preprocessing"]["transforms"]]
    steps.append({"_target_": "ConcatItemsd", "keys": ["early", "late"], "name": "image"})
    data = [{"early": str(bundle.scan), "late": str(late), "label": str(late)}]
    bundle.change(
        preprocessing={"_target_": "Compose", "transforms": steps}, dataset=bundle.content["dataset"] | {"data": data}
    )
    bundle.save(weights(channels=2))
    assert_agree(segment(bundle.load(), formats.read([bundle.scan, late], 10**7)), bundle.theirs())


OWN_INFERER = """
import monai

class Own(monai.inferers.Inferer):
    def __call__(self, x, network):
        from scripts.late import SIGN
        return SIGN * network(x)
"""


def test_bundles_keep_their_code_apart_and_leave_no_trace(tmp_path):
    set_up = ["$monai.utils.set_determinism(5)", "$os.makedirs(@bundle_root + '/eval')"]
    bundles = [Bundle(tmp_path / name, inferer={"_target_": "scripts.own.Own"}) for name in "ab"]
    for bundle, sign in zip(bundles, (1, -1), strict=True):
        bundle.write("scripts/own.py", OWN_INFERER)
        bundle.write("scripts/late.py", f"SIGN = {sign}")
    expected = [bundle.theirs() for bundle in bundles]
    bundles[0].change(initialize=set_up, imports=["$import os"])

    def state():
        flags = torch.backends.cudnn.deterministic, monai.utils.get_seed(), torch.get_rng_state().tolist()
        return list(sys.path), len(sys.meta_path), "scripts" in sys.modules, os.getcwd(), flags, {*tmp_path.rglob("*")}

    before = state()
    recipes = [bundle.load() for bundle in bundles]
    scan = formats.read([bundles[0].scan], 10**7)._replace(sources=())
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda recipe: segment(recipe, scan), recipes * 2))
    for ours, theirs in zip(found, expected * 2, strict=True):
        assert_agree(ours, theirs)
    assert state() == before
    with pytest.raises(ValueError, match="--overlap cannot be given"):
        bundles[0].load(overlap=0.5)


def test_names_say_what_each_number_means(tmp_path):
    def names(after, output, **choices):
        return dict(Bundle(tmp_path, after=after, output=output).load(**choices).names)

    swap = pred("MapLabelValued", orig_labels=[1, 2], target_labels=[2, 7])
    written = {"label_def": {"2": "liver", "7": "spleen"}}
    assert names([ARGMAX], {"label_def": ORGANS["channel_def"]})[2] == "spleen"
    assert names([ARGMAX, swap], ORGANS) == names([ARGMAX, swap], written) == {2: "liver", 7: "spleen"}
    assert names([ARGMAX, swap], written, postprocess=False) == {}
    assert names([pred("Lambdad", func="$lambda x: -x"), ARGMAX], ORGANS) == {}
    painted = {1: "core without enhancing", 2: "whole without core or enhancing", 4: "enhancing"}
    assert names([SIGMOID, THRESHOLD, PAINT], NESTED) == painted
    assert names([SIGMOID, THRESHOLD, PAINT], NESTED, regions=[1, 2, 4], postprocess=False) == painted
    assert names([SIGMOID, THRESHOLD], NESTED, regions=[1, 2, 4])[1] == "core without whole or enhancing"
    with pytest.raises(ValueError, match="also pass --no-postprocessing"):
        names([SIGMOID, THRESHOLD, PAINT], NESTED, regions=[1, 2, 4])


def test_overlapping_masks_lose_nothing(tmp_path):
    bundle = Bundle(tmp_path / "masks", after=[SIGMOID, LINEAR, THRESHOLD], output=NESTED)
    recipe, masks = bundle.load(), bundle.theirs()
    assert_agree(bundle.ours(recipe), masks[0] + 2 * masks[1] + 4 * masks[2])
    assert recipe.names[3] == "core and whole without enhancing" and len(recipe.names) == 7
    bundle = Bundle(tmp_path / "painted", after=[SIGMOID, LINEAR, THRESHOLD, PAINT], output=NESTED)
    assert_agree(bundle.ours(bundle.load(regions=[1, 2, 4], postprocess=False)), bundle.theirs())


@pytest.mark.parametrize("name", ["configs/inference.json", "configs/metadata.json", "models/model.pt"])
def test_a_broken_file_is_named(name, tmp_path):
    bundle = Bundle(tmp_path)
    bundle.write(name, '{"cut": ')
    with pytest.raises(ValueError) as raised:
        bundle.load()
    assert str(tmp_path / name) in str(raised.value) and str(raised.value).count(str(tmp_path)) == 1


@pytest.mark.parametrize(
    ("parts", "described", "cause"),
    [
        ({"inferer": {"_target_": "scripts.Vista3dInferer"}}, {}, "needs prompts"),
        ({"detector": {"_target_": "RetinaNetDetector"}}, {}, "detects boxes"),
        ({}, {"outputs": {"pred": {"format": "classes"}}}, "classifies"),
        ({}, {"inputs": {"latent": {"type": "noise"}}}, "generates"),
        ({}, {"inputs": {"image": {"spatial_shape": [64, 64]}}}, "2D pictures"),
    ],
)
def test_other_purposes_are_refused(parts, described, cause, tmp_path):
    bundle = Bundle(tmp_path, **{"inferer": {"_target_": "SimpleInferer"}, **parts})
    bundle.write("configs/metadata.json", json.dumps({"network_data_format": described}))
    with pytest.raises(ValueError, match=cause):
        bundle.load()


def test_weights_that_are_not_finite_are_blamed_on_their_file(tmp_path):
    bundle, bad = Bundle(tmp_path), weights() | {"bias": torch.tensor([0, torch.nan, 0])}
    bundle.save(bad, "given.pt")
    given = tmp_path / "models" / "given.pt"
    with pytest.raises(ValueError, match=r"given\.pt: bias has NaN"):
        bundle.load(weights=given)
    with pytest.raises(ValueError, match=r"given\.pt: bias has NaN"):
        checkpoints.load_into(torch.nn.Conv3d(1, 3, 3), given, "a factory")
    bundle.save(bad)
    with pytest.raises(ValueError, match=r"model\.pt: bias has NaN"):
        bundle.load()


@pytest.mark.parametrize("length", [1e-4, 1e4])
def test_a_spacing_that_fits_no_scan_names_the_config(length, tmp_path):
    with pytest.raises(ValueError, match=r"Spacingd's .* in .*inference\.json"):
        Bundle(tmp_path, before=[image("Spacingd", pixdim=[length] * 3)]).ours()
