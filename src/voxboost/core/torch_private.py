"""Every private name of torch that voxboost uses, and the only module that may spell one. A test holds their number.

Before adding one, look for a public way. Behaviour that we rely on also needs a probe in `torch_probes.py`.
"""

from typing import Any

import torch

from voxboost.core.torch_bindings import (
    needed,
    needed_attribute,
    needed_name,
    needed_variable,
    optional,
    optional_variable,
    unchecked_name,
)

# Modes. A dispatch mode's own methods would also tell Dynamo about it, and cost as much as a small operator.
push_function_mode = needed("_C._push_on_torch_function_stack")
pop_function_mode = needed("_C._pop_torch_function_stack")
function_mode_count = needed("_C._len_torch_function_stack")
push_dispatch_mode = needed("_C._push_on_torch_dispatch_stack")
pop_dispatch_mode = needed("_C._pop_torch_dispatch_stack")
dispatch_mode_count = needed("_C._len_torch_dispatch_stack", tried_with=())
include_key = needed("_C._dispatch_tls_set_dispatch_key_included")
parse_key = needed("_C._dispatch_key_parse")
SPARE_KEY = unchecked_name("TESTING_ONLY_GenericMode")  # a dispatch key that nothing outside torch's own tests uses
DisableFunctions = needed("_C.DisableTorchFunction")
DisableSubclasses = needed("_C.DisableTorchFunctionSubclass")

# Autograd
has_func_transforms = needed("_C._are_functorch_transforms_active", tried_with=())
dual_level = needed_variable("autograd.forward_ad._current_level")
is_forward_mode_on = needed("_C._is_fwd_grad_enabled")
engine_will_run = optional("_C._will_engine_execute_node", lambda _: True)
saved_tensor_hooks = optional("_C._autograd._top_saved_tensors_default_hooks", tried_with=(True,))  # from torch 2.8
PUSHES_SAVED_TENSOR_HOOKS = needed_name("_C._autograd._push_saved_tensors_default_hooks")
SAVED_RESULT = unchecked_name("_raw_saved_result")  # of a node

# Tensors and storage
VERSION_COUNTER = needed_name("Tensor._version")
VIEW_BASE = needed_name("Tensor._base")
MAKE_SUBCLASS = needed_name("Tensor._make_subclass")
MAKE_WRAPPER_SUBCLASS = needed_name("Tensor._make_wrapper_subclass")
FIX_WEAK_REFERENCE = unchecked_name("_fix_weakref")  # of a tensor or a storage, in older torch
STORAGE_ADDRESS = needed_name("UntypedStorage._cdata")
has_storage = needed("_C._has_storage")
is_zero_tensor = needed("Tensor._is_zerotensor")
storage_at = needed("_C._construct_storage_from_data_pointer")
forbid_writing = needed("_C._set_throw_on_mutable_data_ptr")
swap_memory = optional("UntypedStorage._swap_data_ptr_")
count_storage_owners = optional("_C._storage_Use_Count")  # torch 2.6 for the CPU alone lacks it

# Back ends
select_convolution = needed("_C._select_conv_backend")
convolution_format = needed("_C._conv_determine_backend_memory_format")
fp32_precision = optional("_C._get_fp32_precision_getter", tried_with=("cuda", "conv"))  # its properties take 1 µs each
softmax_gradient = needed("ops.aten._softmax_backward_data")  # public operators take more passes
is_profiling = optional_variable("autograd.profiler._is_profiler_enabled", False)
EXTENSION_PATH = optional("_C.__file__", "")

# Modules
_module = torch.nn.Module()
PARAMETERS = needed_attribute(_module, "_parameters")
BUFFERS = needed_attribute(_module, "_buffers")
UNSAVED_BUFFERS = needed_attribute(_module, "_non_persistent_buffers_set")
CHILDREN = needed_attribute(_module, "_modules")
FORWARD_HOOKS = needed_attribute(_module, "_forward_hooks")
PRE_HOOKS = needed_attribute(_module, "_forward_pre_hooks")
PRE_HOOKS_WITH_KEYWORDS = needed_attribute(_module, "_forward_pre_hooks_with_kwargs")
CALL = needed_name("nn.Module._call_impl")
COMPILED_CALL = needed_name("nn.Module._compiled_call_impl")
backward_hooks = needed("nn.Module._get_backward_hooks")
global_hooks = optional_variable("nn.modules.module._global_forward_hooks", True)
global_pre_hooks = optional_variable("nn.modules.module._global_forward_pre_hooks", True)

# Nested arguments and graphs. An operator that this torch lacks is in none of its graphs.
flatten = needed("utils._pytree.tree_flatten")
unflatten = needed("utils._pytree.tree_unflatten")
flatten_like = needed("fx._pytree.tree_flatten_spec")
SCHEMA = needed_attribute(torch.ops.aten.relu.default, "_schema")
INPUT_STRUCTURE = unchecked_name("_in_spec")  # of an exported module
CHECKPOINT_POLICY = unchecked_name("_checkpoint_context_fn")  # in a subgraph's `meta`
CONVOLUTION = unchecked_name("_convolution")  # this and the next six are aten's operators
FROZEN_BATCH_NORM = unchecked_name("_native_batch_norm_legit_no_training")
BATCH_NORM = unchecked_name("_native_batch_norm_legit")
SOFTMAX = unchecked_name("_softmax")
TO_COPY = unchecked_name("_to_copy")
ASSERT_METADATA = unchecked_name("_assert_tensor_metadata")
SET_ITEM = unchecked_name("_set_item")
NEAREST_EXACT = {
    1: optional("ops.aten._upsample_nearest_exact1d.vec", object()),
    2: optional("ops.aten._upsample_nearest_exact2d.vec", object()),
    3: optional("ops.aten._upsample_nearest_exact3d.vec", object()),
}

# TorchScript, which torch 2.16 keeps only under these names
load_script = optional("jit._serialization.load")
script = optional("jit._script.script")
script_isinstance = optional("_jit_internal._isinstance")

# Dynamo
frame_callback = optional("_C._dynamo.eval_frame.get_eval_frame_callback", tried_with=())
set_frame_strategy = optional("_C._dynamo.eval_frame.set_code_exec_strategy")
FrameStrategy = optional("_C._dynamo.eval_frame._FrameExecStrategy")
FrameAction = optional("_C._dynamo.eval_frame._FrameAction")
STARTS_DYNAMO = unchecked_name("set_eval_frame")
MAY_START_DYNAMO = unchecked_name("_maybe_set_eval_frame")  # the Python function that calls it
UNCOMPILED = unchecked_name("_orig_mod")  # the child of a compiled module
INNER_COMPILERS = unchecked_name("_torchdynamo_orig_backend"), unchecked_name("_torchdynamo_orig_callable")

# How the names of some bindings begin, less their underscores. They read no tensor's memory.
HARMLESS_BINDINGS = (
    unchecked_name("log_api"),
    unchecked_name("fx_map"),
    unchecked_name("unwrap_if_dead"),
    unchecked_name("saved_tensors_hooks_"),
    *(getattr(each, "__name__", "?").lstrip("_") for each in (push_function_mode, pop_function_mode, include_key)),
)


def compile_context() -> Any:
    """The class whose call compiles a function. This and the next lookup import Dynamo, which takes seconds."""
    return optional("_dynamo.eval_frame.OptimizeContext")


def tracing_rules() -> tuple[Any, Any]:
    """The function that gives Dynamo's table of rules, and the rule that breaks the graph."""
    return optional("_dynamo.trace_rules.get_torch_obj_rule_map"), optional("_dynamo.trace_rules.SkipFunctionVariable")
