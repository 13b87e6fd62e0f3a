"""ONNX files: the standard's own node cases, ONNX Runtime, and bad files."""

import itertools
import random
import re
from collections import Counter
from pathlib import Path

import nibabel
import numpy
import onnx
import onnx_files
import pytest
import torch
from libraries import error
from monai.networks import nets
from onnx import helper
from onnx.backend.test.case.node import collect_testcases
from onnx_files import by_onnx_runtime, load, written
from support import ROOT, on_kernels

import voxboost
from voxboost.bench import nnunet_folders as folders
from voxboost.cli import main
from voxboost.integrations.onnx import operators, reading

pytestmark = pytest.mark.filterwarnings("ignore")

# Forms that are refused on purpose, and corners in which torch raises an error of its own.
REFUSALS = "not supported|only nearest and linear|only the first output|training mode|is not a tensor|oldest that is"
CORNERS = "gemm_high_rank|negative_pads|reduce_m.._empty_set"


def tensor(value):
    array = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else numpy.asarray(value)
    return (
        torch.from_numpy(array.astype("f4")).bfloat16()
        if array.dtype.name == "bfloat16"
        else torch.tensor(array.copy())
    )


def test_node_cases_of_the_standard_pass_or_are_refused():
    passed = Counter()
    for case in collect_testcases(None):
        graph, ((inputs, outputs), *_) = case.model.graph, case.data_sets
        if not (kinds := {node.op_type for node in reading._all_nodes(graph)}) <= set(operators.NAMES):
            continue
        if kinds == {"LayerNormalization"}:  # every case also asks for the statistics
            del graph.output[1:]
        try:
            results = reading.converted(case.model, Path("model.onnx"))(*map(tensor, inputs))
        except (ValueError, RuntimeError) as refusal:
            assert re.search(REFUSALS, str(refusal)) or re.search(CORNERS, case.name), case.name
            continue
        for y, expected in zip(results if isinstance(results, tuple) else [results], outputs, strict=False):
            rounding = 2 * torch.finfo(y.dtype).eps if y.dtype in (torch.float16, torch.bfloat16) else 1e-6
            tolerances = {"rtol": max(case.rtol, rounding), "atol": rounding}
            torch.testing.assert_close(y, tensor(expected), **tolerances, equal_nan=True, msg=case.name)
        passed.update(kinds)
    assert sorted(passed) == operators.NAMES


def test_the_manual_lists_the_operators():
    section = (ROOT / "docs" / "models.md").read_text("utf-8").split("### ONNX")[1].split("\n## ")[0]
    assert sorted(", ".join(re.findall(r"\| (\w+,[^|]+) \|\n", section)).split(", ")) == operators.NAMES


def random_window(rng, rank):
    def each(*choices):
        return [rng.choice(choices) for _ in range(rank)]

    kind, kernel = rng.choice(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]), each(2, 3)
    attributes = {"kernel_shape": kernel, "strides": each(1, 2)}
    attributes |= rng.choice(
        [{"pads": each(0, 1) + each(0, 1)}, {"auto_pad": rng.choice(["SAME_UPPER", "SAME_LOWER"])}]
    )
    if "Pool" in kind:
        attributes |= {"ceil_mode": rng.randint(0, 1)} if "pads" in attributes else {}
        attributes |= {"count_include_pad": rng.randint(0, 1)} if kind == "AveragePool" else {}
        return helper.make_node(kind, ["x"], ["y"], **attributes), {}
    if kind == "ConvTranspose" and "pads" in attributes:
        attributes["output_padding"] = [rng.randrange(stride) for stride in attributes["strides"]]
    return helper.make_node(kind, ["x", "w", "b"], ["y"], **attributes), {
        "w": torch.randn(2, 2, *kernel),
        "b": torch.randn(2),
    }


def random_resize(rng, rank):
    transform = rng.choice(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
    rounding = rng.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    attributes = {"mode": rng.choice(["nearest", "linear"]), "nearest_mode": rounding}
    node = helper.make_node("Resize", ["x", "", "s"], ["y"], coordinate_transformation_mode=transform, **attributes)
    if rng.random() < 0.5:
        node.input[2:] = "", "s"
        return node, {"s": [1, 2, *(rng.randint(2, 20) for _ in range(rank))]}
    return node, {"s": [1.0, 1.0, *(rng.choice([0.5, 1.0, 2.0, 2.0, 4.0]) for _ in range(rank))]}


def random_pad(rng, rank):
    node = helper.make_node("Pad", ["x", "p"], ["y"], mode=rng.choice(["constant", "edge", "reflect", "wrap"]))
    return node, {"p": [amount for _ in "ab" for amount in (0, 0, *(rng.randint(-1, 1) for _ in range(rank)))]}


@pytest.mark.parametrize("make", [random_window, random_resize, random_pad])
def test_random_nodes_match_onnx_runtime(make, tmp_path):
    for seed in range(150):
        rng = random.Random(seed)
        x = torch.randn(1, 2, *(rng.randint(4, 9) for _ in range(rng.choice([2, 3]))))
        node, constants = make(rng, x.dim() - 2)
        path = written(tmp_path / "node.onnx", [node], constants, x.shape, opset=19)
        torch.testing.assert_close(load(path)(x), by_onnx_runtime(path, x), atol=1e-5, rtol=1e-5, msg=str(node))


@pytest.mark.parametrize("opset", [9, 12, 13])
def test_operators_keep_the_meaning_of_their_opset(opset, tmp_path):
    x, path = (
        torch.randn(1, 3, 4, 5),
        written(tmp_path / "a.onnx", [helper.make_node("Softmax", ["x"], ["y"], axis=1)], {}, opset=opset),
    )
    torch.testing.assert_close(load(path)(x), by_onnx_runtime(path, x))


def test_nodes_that_only_look_like_a_group_norm(tmp_path):
    nodes = [
        helper.make_node(kind, inputs, [output])
        for kind, *inputs, output in (
            ("Reshape", "x", "grouped", "a"),
            ("InstanceNormalization", "a", "scale", "shift", "b"),
            ("Reshape", "b", "restored", "c"),
            ("Mul", "c", "weight", "d"),
            ("Add", "d", "bias", "y"),
        )
    ]
    x = torch.randn(2, 4, 4, 4)
    for grouped, restored, weight in itertools.product(
        ([0, 2, -1], [4, 2, -1]), (x.shape, [2, 4, -1, 4]), ((4, 1, 1), (4,))
    ):
        constants = {
            "scale": torch.randn(2),
            "shift": torch.randn(2),
            "weight": torch.randn(weight),
            "bias": torch.randn(4, 1, 1),
        }
        path = written(tmp_path / "a.onnx", nodes, {"grouped": grouped, "restored": restored, **constants})
        torch.testing.assert_close(load(path)(x), by_onnx_runtime(path, x), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("exporter", onnx_files.EXPORTERS)
def test_symbolic_sizes_through_segment_and_explain(exporter, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = nets.SegResNet(blocks_down=(1, 1), blocks_up=(1,), num_groups=2).eval()
    path = onnx_files.exported(model, torch.randn(2, 1, 8, 12, 16), Path("net.onnx"), exporter, is_dynamic=True)
    x = torch.randn(1, 1, 16, 16, 16)
    with on_kernels():
        assert error(voxboost.accelerate(load(path))(x), by_onnx_runtime(path, x)) < 1e-4
    voxels = folders.phantom((20, 18, 17))
    folders.save(Path("scan.nii.gz"), voxels, (1, 1, 1))
    assert main(["segment", "scan.nii.gz", "--model", "net.onnx", "--patch", "16", "-o", "labels.nii.gz"]) == 0
    assert (nibabel.load("labels.nii.gz").get_fdata() == voxboost.segment(model, voxels, 16).numpy()).mean() > 0.999
    assert main(["explain", "net.onnx", "--shape", "1,1,16,16,16"]) == 0
    assert "input's norm" in capsys.readouterr().out
    assert main(["export", "net.onnx", "-o", "library"]) == 1 and "needs --shape" in capsys.readouterr().err


def with_external_data(folder):
    folder.mkdir()
    node, weights = helper.make_node("Conv", ["x", "w"], ["y"]), {"w": torch.randn(2, 1, 1, 1, 1)}
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    return written(folder / "net.onnx", [node], weights, [1, 1, 4, 4, 4], **options)


def test_a_result_is_redone_when_only_the_external_data_changes(tmp_path, capsys):
    path, scan = (
        with_external_data(tmp_path / "model"),
        folders.save(tmp_path / "a.nii", folders.phantom((6, 6, 6)), (1, 1, 1)),
    )
    labels = []
    for weights in [1.0, -1.0], [-1.0, 1.0]:
        numpy.array(weights, "f4").tofile(path.with_name("weights.bin"))
        assert main(["segment", str(scan), "--model", str(path), "-o", str(tmp_path / "labels")]) == 0
        labels.append(nibabel.load(next((tmp_path / "labels").glob("a.nii*"))).get_fdata())
    assert (labels[0] != labels[1]).mean() > 0.9


def moved_out(location):
    def damage(path):
        model, outside = (
            onnx.load(path, load_external_data=False),
            path.with_name("weights.bin").rename(path.parents[1] / "weights.bin"),
        )
        path.with_name("link.bin").symlink_to(outside)
        model.graph.initializer[0].external_data[0].value = location.format(outside)
        path.write_bytes(model.SerializeToString())

    return damage


def with_node(*arguments, **attributes):
    return lambda path: written(path, [helper.make_node(*arguments, name="third", **attributes)], {})


DAMAGES = [
    (lambda path: path.write_bytes(path.read_bytes()[:70]), "damaged or cut short"),
    (lambda path: path.write_bytes(b""), "damaged or cut short"),
    (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "not an ONNX model"),
    (lambda path: path.with_name("weights.bin").unlink(), "weights.bin is missing"),
    (lambda path: path.with_name("weights.bin").write_bytes(bytes(5)), "values of w are damaged or cut short"),
    (lambda path: path.with_name("weights.bin").write_bytes(b"\xff" * 8), "w has NaN"),
    *((moved_out(location), "outside the model's folder") for location in ("../weights.bin", "{}", "link.bin")),
    (with_node("Det", ["x"], ["y"]), "operator Det (in the node third)"),
    (with_node("Relu", ["x"], ["y"], domain="com.example"), "com.example.Relu"),
    (with_node("Relu", ["x"], ["y"], ceiling=6), "ceiling"),
    (with_node("Relu", ["z"], ["y"]), "reads z"),
]


@pytest.mark.parametrize(("damage", "words"), DAMAGES)
def test_bad_files(damage, words, tmp_path, capsys):
    damage(path := with_external_data(tmp_path / "model"))
    assert main(["explain", str(path), "--shape", "1,1,4,4,4"]) == 1
    said = capsys.readouterr().err
    assert words in said and str(path) in said


def test_random_damage_gives_a_result_or_an_error(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv3d(1, 2, 1), torch.nn.GroupNorm(1, 2), torch.nn.Upsample(None, 2.0))
    path, rng = (
        onnx_files.exported(model, torch.ones(1, 1, 2, 2, 2), tmp_path / "a.onnx", "torchscript"),
        random.Random(0),
    )
    whole, refused = path.read_bytes(), 0
    for _ in range(500):
        at = rng.randrange(len(whole))
        path.write_bytes(whole[:at] + rng.randbytes(1) + whole[at + 1 :])
        try:
            load(path)
        except ValueError as refusal:
            refused += str(path) in str(refusal)
    assert refused > 250
