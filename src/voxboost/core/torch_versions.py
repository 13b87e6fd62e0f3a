"""Private torch APIs for eager calls and autograd, and what differs between its versions."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from voxboost.core.torch_bindings import faults, needed, needed_variable, optional, optional_variable

VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
OPERATOR_NAMESPACES = "torch._ops."  # how the module of every registered operator begins
NATIVE_OPERATOR_MODULES = ("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special")

# A mode's own methods would also tell Dynamo about it, and cost as much as a small operator.
push_function_mode = needed("_C._push_on_torch_function_stack")
pop_function_mode = needed("_C._pop_torch_function_stack")
function_mode_count = needed("_C._len_torch_function_stack")
push_dispatch_mode = needed("_C._push_on_torch_dispatch_stack")
_pop_dispatch_mode = needed("_C._pop_torch_dispatch_stack")
dispatch_mode_count = needed("_C._len_torch_dispatch_stack", tried_with=())
_has_function_modes = needed("_C._is_torch_function_mode_enabled", tried_with=())
_DispatchMode: Any = needed("utils._python_dispatch.TorchDispatchMode")
_disable_dispatch_modes = needed("utils._python_dispatch._disable_current_modes")
_DisableFunctions = needed("_C.DisableTorchFunction")
_DisableSubclasses = needed("_C.DisableTorchFunctionSubclass")

_is_tracing = needed("_C._is_tracing", tried_with=())
_has_func_transforms = needed("_C._are_functorch_transforms_active", tried_with=())
_dual_level = needed_variable("autograd.forward_ad._current_level")
_is_forward_mode_on = needed("_C._is_fwd_grad_enabled")
_backward_pass_id = needed("_C._current_graph_task_id")
_engine_will_run = optional("_C._will_engine_execute_node", lambda _: True)
_preserve_version = needed("autograd._unsafe_preserve_version_counter")
_saved_tensor_hooks = optional("_C._autograd._top_saved_tensors_default_hooks", tried_with=(True,))
TELLS_HOOKS_APART = _saved_tensor_hooks is not None
if not TELLS_HOOKS_APART:
    _allows_hooks = needed("_C._autograd._saved_tensors_hooks_is_enabled")
    _forbid_hooks = needed("_C._autograd._saved_tensors_hooks_disable")
    _allow_hooks = needed("_C._autograd._saved_tensors_hooks_enable")

_has_storage = needed("_C._has_storage")
_make_wrapper_subclass = needed("Tensor._make_wrapper_subclass")
needed("Tensor._version")
needed("Tensor._base")
_select_convolution = needed("_C._select_conv_backend")
_convolution_format = needed("_C._conv_determine_backend_memory_format")
softmax_gradient = needed("ops.aten._softmax_backward_data")

_cudnn_searches = needed("_C._get_cudnn_benchmark")
_cudnn_repeats = needed("_C._get_cudnn_deterministic")
_fp32_precision = optional("_C._get_fp32_precision_getter", tried_with=("cuda", "conv"))
if _fp32_precision is None:
    _cudnn_allows_tf32 = needed("_C._get_cudnn_allow_tf32")
    _cublas_allows_tf32 = needed("_C._get_cublas_allow_tf32")

# A module runs this code only if it has backward hooks.
BEFORE_BACKWARD_HOOKS = getattr(needed("nn.Module._get_backward_hooks"), "__code__", None)
_global_hooks = optional_variable("nn.modules.module._global_forward_hooks", True)
_global_pre_hooks = optional_variable("nn.modules.module._global_forward_pre_hooks", True)
is_profiling = optional_variable("autograd.profiler._is_profiler_enabled", False)

_frame_callback = optional("_C._dynamo.eval_frame.get_eval_frame_callback", tried_with=())
dynamo_callback = _frame_callback or (lambda: None)  # set in compiled code


class DispatchWatcher(_DispatchMode):
    """Calls `notice` before each operator, even one from TorchScript or C++, which no torch function mode sees."""

    supports_higher_order_operators = True

    def __init__(self, notice: Callable[[], None]) -> None:
        super().__init__()
        self._notice = notice

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch would import it

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._notice()
        with without_function_modes():
            return function(*args, **kwargs or {})


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo then runs it as it is, and compiles what it calls. The function must ask `dynamo_callback` first."""
    set_strategy = optional("_C._dynamo.eval_frame.set_code_exec_strategy")
    strategy = optional("_C._dynamo.eval_frame._FrameExecStrategy")
    action = optional("_C._dynamo.eval_frame._FrameAction")
    if _frame_callback:
        with contextlib.suppress(AttributeError, TypeError):  # Dynamo then traces it, which is only slower
            set_strategy(function.__code__, strategy(action.SKIP, action.DEFAULT))


def pop_dispatch_mode() -> Any:
    return _pop_dispatch_mode(None)


def without_function_modes() -> contextlib.AbstractContextManager[Any]:
    return _DisableFunctions()


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    return _disable_dispatch_modes() if dispatch_mode_count() else contextlib.nullcontext()


def is_outside_autograd_function() -> bool:
    """False in the `forward` of a custom function, and in inference mode."""
    return _is_forward_mode_on()


def may_be_in_checkpoint() -> bool:
    """In the first or the second run of either kind."""
    if saved_tensors_are_hooked():
        return True
    is_in_function = not (is_outside_autograd_function() or torch.is_inference_mode_enabled())
    return is_in_function or is_in_backward_pass()


def is_in_backward_pass() -> bool:
    return bool(_backward_pass_id() != -1)


def has_global_module_hooks() -> bool:
    return bool(_global_hooks() or _global_pre_hooks())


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
    back_end = _select_convolution(x, weight, None, *window)
    return _convolution_format(x, weight, back_end) != torch.contiguous_format


@functools.cache
def group_norm_saves_a_copy() -> bool:
    """Of an input that is not dense. Newer torch saves the input itself."""
    saved: list[torch.Tensor] = []
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones(1, 2, 4, dtype=torch.float32, device="cpu", requires_grad=True)[..., ::2]
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
            torch.group_norm(x, 1)
    return all(each.data_ptr() != x.data_ptr() for each in saved)


def count_a_write(tensor: torch.Tensor) -> None:
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


def saved_result(tensor: torch.Tensor) -> Any:
    """Autograd's record of this result, if the stock operator that made it keeps it for the backward pass."""
    return getattr(tensor.grad_fn, "_raw_saved_result", None)


def extension_path() -> str:
    """The shared library whose symbols resolve to the OpenMP runtime that torch loaded."""
    return optional("_C.__file__", "")


def is_intercepted() -> bool:
    """Whether stock operators must run: for a tracer, mode or transform to see, or because this torch has a fault."""
    return bool(
        torch.compiler.is_compiling()
        or faults
        or _is_tracing()
        or dispatch_mode_count()
        or _has_function_modes()
        or is_transformed()
    )


def are_all_threads_intercepted() -> bool:
    """Torch keeps one flag for compiling, and one level of forward-mode differentiation, for the whole process."""
    return torch.compiler.is_compiling() or _dual_level() >= 0


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _has_func_transforms() or _dual_level() >= 0


def forbids_own_operators() -> bool:
    """Whether this torch has a fault, or the graph being recorded may have to run without voxboost."""
    is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)
    return bool(faults) or torch.jit.is_tracing() or is_exporting()


def owns_memory(tensor: torch.Tensor) -> bool:
    """False for the batched gradients of `is_grads_batched`, for sparse tensors, and on a torch with a fault."""
    return not faults and bool(_has_storage(tensor))


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    with _DisableFunctions():
        return tensor.untyped_storage()


def saved_tensor_hooks() -> Any:
    """Those in force, or None. Before 2.8, torch does not say which they are, and this gives True."""
    if TELLS_HOOKS_APART:
        return _saved_tensor_hooks(True)
    if not _allows_hooks():
        return None
    try:
        _forbid_hooks("")  # which it refuses while there are any
    except RuntimeError:
        return True
    finally:
        _allow_hooks()
    return None


def saved_tensors_are_hooked() -> bool:
    """Whether checkpointing or offloading decides what autograd keeps."""
    return saved_tensor_hooks() is not None


def keeping_version(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    return _preserve_version(tensor)


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def wanted_gradients(ctx: Any) -> list[bool]:
    """`ctx.needs_input_grad`, less the inputs that this particular backward pass was not asked about."""
    if is_intercepted():
        return list(ctx.needs_input_grad)
    parents = (node for node, _ in ctx.next_functions if node is not None)
    wanted = [is_needed and _will_run(next(parents)) for is_needed in ctx.needs_input_grad]
    # A node runs for some input's sake, so torch's answer is not believed if it names none.
    return wanted if any(wanted) else list(ctx.needs_input_grad)


def _will_run(node: Any) -> bool:
    try:
        return _engine_will_run(node)
    except (RuntimeError, TypeError):  # torch refuses to say for the very leaves that `autograd.grad` is after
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
    return _cudnn_allows_tf32() if operation == "conv" else _cublas_allows_tf32()


def cuda_flags() -> tuple[bool, ...]:
    """Those that decide which of cuDNN's and cuBLAS's kernels run. Their public properties are slower to read."""
    return _cudnn_searches(), _cudnn_repeats(), allows_tf32("conv"), allows_tf32("matmul")


def tensor_without_data(kind: Any, shape: Sequence[int], like: torch.Tensor, requires_grad: bool) -> Any:
    return _make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device, requires_grad=requires_grad)


def without_subclass_handling() -> contextlib.AbstractContextManager[Any]:
    return _DisableSubclasses()
