"""Turns LLVM IR into an object file, and an object file into a function that can be called."""

import ctypes
import functools
import os
import threading
from typing import Any

from voxboost.jit import symbols
from voxboost.jit.frame import ENTRY_POINT
from voxboost.jit.machine import KernelUnavailable, Machine

lock = threading.Lock()  # for whoever compiles or loads

if hasattr(os, "register_at_fork"):
    # A child forked during another thread's compilation would inherit LLVM's locks held.
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm


@functools.cache
def version() -> str:
    return ".".join(map(str, _llvm().llvm_version_info))


def _target_machine(machine: Machine) -> Any:
    triple, features = machine.triple, machine.features
    if "windows" in triple:
        triple += "-elf"  # the JIT loads no COFF
    if triple.startswith("x86_64"):  # or else LLVM splits VNNI's multiply-add in two, to shorten a chain that we hide
        features = ",".join(filter(None, [features, "+fast-dpwssd"]))
    if triple.startswith("aarch64"):
        features = ",".join(filter(None, [features, "-outline-atomics"]))  # those live in libgcc
    return (
        _llvm()
        .Target.from_triple(triple)
        .create_target_machine(cpu=machine.cpu, features=features, opt=2, codemodel="jitdefault", jit=True)
    )


def _optimised(ir: str, target: Any) -> Any:
    llvm = _llvm()
    module = llvm.parse_assembly(ir)
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    # Kernels arrive vectorised and unrolled. LLVM's full pipeline doubles the wait and gains nothing.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return module


def assembly(ir: str, machine: Machine) -> str:
    """For reading, and so for any processor."""
    _llvm().initialize_all_targets()
    _llvm().initialize_all_asmprinters()
    target = _target_machine(machine)
    return target.emit_assembly(_optimised(ir, target))


def compile_object(ir: str, machine: Machine) -> bytes:
    try:
        target = _target_machine(machine)
        image: bytes = target.emit_object(_optimised(ir, target))
    except RuntimeError as error:
        raise KernelUnavailable(f"LLVM rejected a kernel: {error}") from error
    if missing := symbols.unresolved(image):
        raise KernelUnavailable(f"a kernel needs {', '.join(missing)}, which the JIT cannot provide")
    return image


class Function:
    """Loaded machine code, which lives as long as this object."""

    def __init__(self, image: bytes, machine: Machine) -> None:
        llvm = _llvm()
        try:
            llvm.check_jit_execution()
            empty = llvm.parse_assembly("")
            self._engine = llvm.create_mcjit_compiler(empty, _target_machine(machine))
            self._engine.remove_module(empty)  # compiling it would take longer than all the rest
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(image))
            self._engine.finalize_object()
        except (OSError, RuntimeError) as error:
            raise KernelUnavailable(f"compiled code cannot be loaded: {error}") from error
        self.address: int = self._engine.get_function_address(ENTRY_POINT)
        if not self.address:
            raise KernelUnavailable("compiled code was loaded without its entry point")
        self.call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)
