"""Makes ONNX files, and runs them on ONNX Runtime."""

import contextlib
import io

import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from voxboost.integrations import model_files

EXPORTERS = "dynamo", "torchscript"
onnxruntime.disable_telemetry_events()


def exported(model, x, path, exporter, is_dynamic=False):
    axes = dict(enumerate("ncdhw"))
    del axes[1]
    dynamic = {"dynamic_axes": {"x": axes}} if exporter == "torchscript" else {"dynamic_shapes": [axes]}
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(
            model, (x,), path, input_names=["x"], dynamo=exporter == "dynamo", **dynamic if is_dynamic else {}
        )
    return path


def written(path, nodes, constants, shape=None, opset=18, **options):
    """A graph from x to y."""
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, own) for name, own in (("x", shape), ("y", None))
    )
    stored = [numpy_helper.from_array(torch.as_tensor(values).numpy(), name) for name, values in constants.items()]
    graph = helper.make_graph(nodes, "graph", [x], [y], stored)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), path, **options)
    return path


def load(path):
    return model_files.load(str(path))


def by_onnx_runtime(path, x):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {"x": x.numpy()})[0])
