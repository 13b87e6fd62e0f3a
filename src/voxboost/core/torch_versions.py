"""Private torch APIs for eager calls and autograd, and what differs between its versions."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch


def _private(path: str, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found or otherwise


def _has_saved_tensor_hooks(_: bool) -> bool | None:
    """Before 2.8, torch does not say which are in force. It does refuse to disable them while there are any."""
    autograd: Any = torch._C._autograd
    if not autograd._saved_tensors_hooks_is_enabled():
        return None
    try:
        autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        autograd._saved_tensors_hooks_enable()
    return None


# Where we cannot tell, we assume whatever leads to the stock path.
_dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 1)
_function_modes = _private("_C._is_torch_function_mode_enabled", lambda: True)
_func_transforms = _private("_C._are_functorch_transforms_active", lambda: True)
_saved_tensor_hooks = _private("_C._autograd._top_saved_tensors_default_hooks", _has_saved_tensor_hooks)
_engine_will_run = _private("_C._will_engine_execute_node", lambda _: True)
is_tracing = _private("_C._is_tracing", torch.jit.is_tracing)
dynamo_callback = _private("_C._dynamo.eval_frame.get_eval_frame_callback", lambda: None)  # set in compiled code
_has_storage = _private("_C._has_storage", lambda _: False)
_fp32_precision: Any = getattr(torch._C, "_get_fp32_precision_getter", None)
VERSION = tuple(map(int, torch.__version__.split(".")[:2]))

# A mode's own methods would also tell Dynamo about it, and cost as much as a small operator.
push_function_mode, pop_function_mode = torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack
push_dispatch_mode, _pop_dispatch_mode = torch._C._push_on_torch_dispatch_stack, torch._C._pop_torch_dispatch_stack
function_mode_count, dispatch_mode_count = torch._C._len_torch_function_stack, _dispatch_modes
TELLS_HOOKS_APART = hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
OPERATOR_NAMESPACES = "torch._ops."  # how the module of every registered operator begins
NATIVE_OPERATOR_MODULES = ("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special")


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo then runs it as it is, and compiles what it calls. The function must ask `dynamo_callback` first."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "get_eval_frame_callback") and hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)


def pop_dispatch_mode() -> Any:
    return _pop_dispatch_mode(None)


def without_function_modes() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes() if _dispatch_modes() else contextlib.nullcontext()


def is_outside_autograd_function() -> bool:
    """False in the `forward` of a custom function, and in inference mode."""
    return torch._C._is_fwd_grad_enabled()


def may_be_in_checkpoint() -> bool:
    """In the first or the second run of either kind."""
    if saved_tensors_are_hooked():
        return True
    is_in_function = not (is_outside_autograd_function() or torch.is_inference_mode_enabled())
    return is_in_function or torch._C._current_graph_task_id() != -1


def has_global_module_hooks() -> bool:
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def is_profiling() -> bool:
    return getattr(torch.autograd.profiler, "_is_profiler_enabled", False)


def suggests_channels_last(volume: torch.Tensor) -> bool:
    """Whether stock operators take these strides as a wish for a channels-last result.

    Python's copy of that rule, `suggest_memory_format`, would spend half a second importing SymPy.
    """
    sizes, strides = volume.shape, volume.stride()
    if len(sizes) != 5:
        return False
    least = strides[1]
    for axis in (1, 4, 3, 2, 0):
        is_ambiguous = axis == 0 and least == strides[1]  # one voxel with one channel's stride, which counts as first
        if strides[1] == 0 or sizes[axis] == 0 or strides[axis] < least or is_ambiguous:
            return False
        least = strides[axis] * sizes[axis]
    return True


def convolves_to_channels_last(x: torch.Tensor, weight: torch.Tensor, *window: Any) -> bool:
    """`window` is the stride, padding, dilation, whether it is transposed, the output padding and the groups."""
    back_end = torch._C._select_conv_backend(x, weight, None, *window)
    return torch._C._conv_determine_backend_memory_format(x, weight, back_end) != torch.contiguous_format


def count_a_write(tensor: torch.Tensor) -> None:
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


def saved_result(tensor: torch.Tensor) -> Any:
    """Autograd's record of this result, if the stock operator that made it keeps it for the backward pass."""
    return getattr(tensor.grad_fn, "_raw_saved_result", None)


def extension_path() -> str:
    """The shared library whose symbols resolve to the OpenMP runtime that torch loaded."""
    return torch._C.__file__


def is_intercepted() -> bool:
    """Whether a tracer, mode or transform needs to see stock operators."""
    return bool(
        torch.compiler.is_compiling() or is_tracing() or _dispatch_modes() or _function_modes() or is_transformed()
    )


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _func_transforms() or getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def is_exporting() -> bool:
    """Whether the graph being recorded may have to run without voxboost."""
    return torch.jit.is_tracing() or getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)()


def owns_memory(tensor: torch.Tensor) -> bool:
    """False for the batched gradients of `is_grads_batched`, and for sparse tensors."""
    return bool(_has_storage(tensor))


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def saved_tensor_hooks() -> Any:
    return _saved_tensor_hooks(True)


def saved_tensors_are_hooked() -> bool:
    """Whether checkpointing or offloading decides what autograd keeps."""
    return saved_tensor_hooks() is not None


def keeping_version(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    return torch.autograd._unsafe_preserve_version_counter(tensor)


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def wanted_gradients(ctx: Any) -> list[bool]:
    """`ctx.needs_input_grad`, less the inputs that this particular backward pass was not asked about."""
    if is_intercepted():
        return list(ctx.needs_input_grad)
    parents = (node for node, _ in ctx.next_functions if node is not None)
    return [needed and _will_run(next(parents)) for needed in ctx.needs_input_grad]


def _will_run(node: Any) -> bool:
    try:
        return _engine_will_run(node)
    except RuntimeError:  # torch refuses to say for the very leaves that `autograd.grad` is after
        return True


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def mps_folds_batch_norm() -> bool:
    """Whether torch itself runs a 5D batch norm, and so an instance norm, as a 4D one on MPS."""
    return VERSION >= (2, 13)


def allows_tf32(operation: str) -> bool:
    """For CUDA's "conv" or "matmul". The old flags raise an error once a program has set the new ones."""
    if _fp32_precision:
        return _fp32_precision("cuda", operation) == "tf32"
    return torch._C._get_cudnn_allow_tf32() if operation == "conv" else torch._C._get_cublas_allow_tf32()


def cuda_flags() -> tuple[bool, ...]:
    """Those that decide which of cuDNN's and cuBLAS's kernels run. Their public properties are slower to read."""
    return (
        torch._C._get_cudnn_benchmark(),
        torch._C._get_cudnn_deterministic(),
        allows_tf32("conv"),
        allows_tf32("matmul"),
    )


def tensor_without_data(kind: Any, shape: Sequence[int], like: torch.Tensor, requires_grad: bool) -> Any:
    return kind._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device, requires_grad=requires_grad)


def without_subclass_handling() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()
