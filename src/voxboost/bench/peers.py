"""The contenders. Each turns a workload's model and inputs into a function to time."""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from voxboost.accelerate import accelerate
from voxboost.bench.workloads import COMPILED, EINSUMS, HALF, INT8, ONE_THREAD, OURS, Workload
from voxboost.core import torch_scripts
from voxboost.plan import allocation

NO_NNCF_TELEMETRY = (("NNCF_CI", "1"),)
NO_ONNX_RUNTIME_TELEMETRY = (("ORT_DISABLE_TELEMETRY", "1"),)


class Setting(NamedTuple):
    workload: Workload
    model: nn.Module
    inputs: list[torch.Tensor]
    folder: Path  # shared by the peers of one workload


class Peer(NamedTuple):
    prepare: Callable[[Setting], Callable[..., torch.Tensor]]
    channels_last: bool = False
    environment: tuple[tuple[str, str], ...] = ()


def _stock(setting: Setting) -> nn.Module:
    return setting.model


def _channels_last(setting: Setting) -> nn.Module:
    return setting.model.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]


def _float32(setting: Setting) -> Callable[..., torch.Tensor]:
    return torch.autocast("cpu", enabled=False)(setting.model)


def _inductor(setting: Setting) -> Callable[..., torch.Tensor]:
    return torch.compile(setting.model, options={"freezing": True})


def _memory_floor(setting: Setting) -> Callable[..., torch.Tensor]:
    """Reads the input twice and writes a new tensor once, on huge pages like ours."""

    def run(x: torch.Tensor) -> torch.Tensor:
        x.sum()
        return allocation.allocate(x.shape, x.stride(), x.dtype).copy_(x)

    return run


def _einsum(order: str, setting: Setting) -> Callable[..., torch.Tensor]:
    weight, bias = setting.model.parameters()

    def run(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        if order == "first":
            return torch.einsum("boj,bj->bo", torch.einsum("bi,oij->boj", x, weight), y) + bias
        if order == "second":
            return torch.einsum("boi,bi->bo", torch.einsum("bj,oij->boi", y, weight), x) + bias
        return torch.einsum("bij,oij->bo", torch.einsum("bi,bj->bij", x, y), weight) + bias

    return run


def onnx_file(model: nn.Module, inputs: Sequence[torch.Tensor], folder: Path) -> str:
    path = folder / "model.onnx"
    if not path.exists():
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            torch.onnx.export(model, tuple(inputs), path, input_names=["x"], dynamo=False)
    return str(path)


def onnxruntime_function(path: str) -> Callable[..., torch.Tensor]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def _openvino(setting: Setting, in_int8: bool = False) -> Callable[..., torch.Tensor]:
    """int8 is calibrated on the very input that it is timed on, which is the kindest case."""
    precision = "bf16" if setting.workload.autocast else "f32"
    return openvino_function(onnx_file(*setting[1:]), precision, setting.inputs if in_int8 else [])


def openvino_function(path: str, precision: str, calibration: Sequence[torch.Tensor]) -> Callable[..., torch.Tensor]:
    """With inputs for `calibration`, the model is quantised to int8."""
    modules: dict[str, Any] = sys.modules
    modules["openvino_telemetry"] = None  # OpenVINO then uses its stand-in, which sends nothing
    import openvino

    options = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    core = openvino.Core()
    model = core.read_model(path)
    if calibration:
        import nncf

        advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.DISABLE)
        samples = nncf.Dataset([x.numpy() for x in calibration])
        model = nncf.quantize(model, samples, subset_size=len(calibration), advanced_parameters=advanced)
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda x: torch.from_numpy(request.infer([x.numpy()], share_inputs=True, share_outputs=True)[0])


def _voxboost(setting: Setting) -> nn.Module:
    return accelerate(setting.model)


def _compiled(setting: Setting) -> Callable[..., torch.Tensor]:
    return torch.compile(setting.model, backend="voxboost")


def _on_one_thread(setting: Setting) -> Callable[..., torch.Tensor]:
    torch.set_num_threads(1)
    return _compiled(setting)


PEERS = {
    "stock": Peer(_stock),
    "stock-channels-last": Peer(_channels_last, channels_last=True),
    "stock-huge-pages": Peer(_stock, environment=(("THP_MEM_ALLOC_ENABLE", "1"),)),
    "stock-float32": Peer(_float32),
    "inductor": Peer(_inductor),
    "torchscript-optimised": Peer(lambda setting: torch_scripts.optimise_for_inference(setting.model)),
    "onnxruntime": Peer(
        lambda setting: onnxruntime_function(onnx_file(*setting[1:])), environment=NO_ONNX_RUNTIME_TELEMETRY
    ),
    "openvino": Peer(_openvino),
    INT8: Peer(partial(_openvino, in_int8=True), environment=NO_NNCF_TELEMETRY),
    **{name: Peer(partial(_einsum, name.removeprefix("einsum-"))) for name in EINSUMS},
    "memory-floor": Peer(_memory_floor, channels_last=True),
    OURS: Peer(_voxboost, channels_last=True),
    HALF: Peer(lambda setting: accelerate(setting.model, precision="half"), channels_last=True),
    COMPILED: Peer(_compiled),
    ONE_THREAD: Peer(_on_one_thread),
    "voxboost-float32": Peer(lambda setting: _float32(setting._replace(model=_voxboost(setting)))),
    "voxboost-channels-first": Peer(_voxboost),
}
