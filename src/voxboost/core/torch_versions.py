"""Torch's state in eager calls and autograd, and what differs between its versions."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import has_torch_function_unary
from torch.utils.module_tracker import ModuleTracker

from voxboost.core import torch_private
from voxboost.core.torch_bindings import faults

VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
OPERATOR_NAMESPACES = torch.ops.aten.relu.__module__.removesuffix("aten")  # how every operator's module begins
NATIVE_OPERATOR_MODULES = tuple(
    each.__module__ for each in (torch.nn.functional.linear, torch.linalg.norm, torch.fft.fft, torch.special.erf)
)
TELLS_HOOKS_APART = torch_private.saved_tensor_hooks is not None
# A module runs this code only if it has backward hooks.
BEFORE_BACKWARD_HOOKS = getattr(torch_private.backward_hooks, "__code__", None)

push_function_mode = torch_private.push_function_mode
pop_function_mode = torch_private.pop_function_mode
function_mode_count = torch_private.function_mode_count
push_dispatch_mode = torch_private.push_dispatch_mode
dispatch_mode_count = torch_private.dispatch_mode_count
is_profiling = torch_private.is_profiling
softmax_gradient = torch_private.softmax_gradient
dynamo_callback = torch_private.frame_callback or (lambda: None)  # set in compiled code

_tracker = ModuleTracker()  # never entered, so it installs no hooks


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo then runs it as it is, and compiles what it calls. The function must ask `dynamo_callback` first."""
    strategy, action = torch_private.FrameStrategy, torch_private.FrameAction
    if torch_private.frame_callback:
        with contextlib.suppress(AttributeError, TypeError):  # Dynamo then traces it, which is only slower
            torch_private.set_frame_strategy(function.__code__, strategy(action.SKIP, action.DEFAULT))


def pop_dispatch_mode() -> Any:
    return torch_private.pop_dispatch_mode(None)


def without_function_modes() -> contextlib.AbstractContextManager[Any]:
    return torch_private.DisableFunctions()


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    return _dispatch_modes_popped() if dispatch_mode_count() else contextlib.nullcontext()


@contextlib.contextmanager
def _dispatch_modes_popped() -> Iterator[None]:
    modes = [pop_dispatch_mode() for _ in range(dispatch_mode_count())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            push_dispatch_mode(mode)


def is_outside_autograd_function() -> bool:
    """False in the `forward` of a custom function, and in inference mode."""
    return torch_private.is_forward_mode_on()


def may_be_in_checkpoint() -> bool:
    """In the first or the second run of either kind."""
    if saved_tensors_are_hooked():
        return True
    is_in_function = not (is_outside_autograd_function() or torch.is_inference_mode_enabled())
    return is_in_function or is_in_backward_pass()


def is_in_backward_pass() -> bool:
    return _tracker.is_bw


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """Its own, for before and after `forward`."""
    return [*getattr(module, torch_private.PRE_HOOKS).values(), *getattr(module, torch_private.FORWARD_HOOKS).values()]


def has_children(module: torch.nn.Module) -> bool:
    """Faster than `children`, for every call of a layer. False on a torch that keeps them elsewhere."""
    return bool(getattr(module, torch_private.CHILDREN, None))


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
    back_end = torch_private.select_convolution(x, weight, None, *window)
    return torch_private.convolution_format(x, weight, back_end) != torch.contiguous_format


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
    return getattr(tensor.grad_fn, torch_private.SAVED_RESULT, None)


def extension_path() -> str:
    """The shared library whose symbols resolve to the OpenMP runtime that torch loaded."""
    return torch_private.EXTENSION_PATH


def is_intercepted() -> bool:
    """Whether stock operators must run: for a tracer, mode or transform to see, or because this torch has a fault."""
    return bool(
        torch.compiler.is_compiling()
        or faults
        or torch.jit.is_tracing()
        or dispatch_mode_count()
        or has_torch_function_unary(None)  # which is true of anything under a function mode
        or is_transformed()
    )


def are_all_threads_intercepted() -> bool:
    """Torch keeps one flag for compiling, and one level of forward-mode differentiation, for the whole process."""
    return torch.compiler.is_compiling() or torch_private.dual_level() >= 0


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch_private.has_func_transforms() or torch_private.dual_level() >= 0


def forbids_own_operators() -> bool:
    """Whether this torch has a fault, or the graph being recorded may have to run without voxboost."""
    is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)
    return bool(faults) or torch.jit.is_tracing() or is_exporting()


def owns_memory(tensor: torch.Tensor) -> bool:
    """False also for the zeros that autograd passes on after `sgn`, whose storage has no memory."""
    return has_storage(tensor) and not torch_private.is_zero_tensor(tensor)


def has_storage(tensor: torch.Tensor) -> bool:
    """False for the batched gradients of `is_grads_batched`, for sparse tensors, and on a torch with a fault."""
    return not faults and bool(torch_private.has_storage(tensor))


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    with torch_private.DisableFunctions():
        return tensor.untyped_storage()


def saved_tensor_hooks() -> Any:
    """Those in force, or None. Before 2.8, torch does not say which they are, and this gives True."""
    if TELLS_HOOKS_APART:
        return torch_private.saved_tensor_hooks(True)
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):  # which it refuses while there are any
            return None
    except RuntimeError:
        return True


def saved_tensors_are_hooked() -> bool:
    """Whether checkpointing or offloading decides what autograd keeps."""
    return saved_tensor_hooks() is not None


def version_of(tensor: torch.Tensor) -> int:
    return getattr(tensor, torch_private.VERSION_COUNTER, 0)  # a bundle asks on a torch with a fault too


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
        return torch_private.engine_will_run(node)
    except (RuntimeError, TypeError):  # torch refuses to say for the very leaves that `autograd.grad` is after
        return True


def is_view(tensor: torch.Tensor) -> bool:
    return getattr(tensor, torch_private.VIEW_BASE) is not None


def mps_folds_batch_norm() -> bool:
    """Whether torch itself runs a 5D batch norm, and so an instance norm, as a 4D one on MPS."""
    return VERSION >= (2, 13)


def allows_tf32(operation: str) -> bool:
    """For CUDA's "conv" or "matmul". The old flags raise an error once a program has set the new ones."""
    if torch_private.fp32_precision:
        return torch_private.fp32_precision("cuda", operation) == "tf32"
    return (torch.backends.cudnn if operation == "conv" else torch.backends.cuda.matmul).allow_tf32


def cuda_flags() -> tuple[bool, ...]:
    """Those that decide which of cuDNN's and cuBLAS's kernels run."""
    cudnn = torch.backends.cudnn
    return cudnn.benchmark, cudnn.deterministic, allows_tf32("conv"), allows_tf32("matmul")


def tensor_without_data(kind: Any, shape: Sequence[int], like: torch.Tensor, requires_grad: bool) -> Any:
    make = getattr(torch.Tensor, torch_private.MAKE_WRAPPER_SUBCLASS)
    return make(kind, shape, dtype=like.dtype, device=like.device, requires_grad=requires_grad)


def without_subclass_handling() -> contextlib.AbstractContextManager[Any]:
    return torch_private.DisableSubclasses()
