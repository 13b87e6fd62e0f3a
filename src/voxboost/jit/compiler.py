"""Turns LLVM IR into an object file, and an object file into a function that can be called."""

import ctypes
import functools
import os
import threading
from collections.abc import Iterable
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


def _load_all_targets() -> None:
    _llvm().initialize_all_targets()
    _llvm().initialize_all_asmprinters()


@functools.cache
def version() -> str:
    return ".".join(map(str, _llvm().llvm_version_info))


def _target_machine(machine: Machine) -> Any:
    triple, features = machine.triple, machine.features
    if "windows" in triple and not machine.for_linker:
        triple += "-elf"  # the JIT loads no COFF
    if triple.startswith("x86_64"):  # or else LLVM splits VNNI's multiply-add in two, to shorten a chain that we hide
        features = ",".join(filter(None, [features, "+fast-dpwssd"]))
    if triple.startswith("aarch64"):
        features = ",".join(filter(None, [features, "-outline-atomics"]))  # those live in libgcc
    options: dict[str, Any] = {"codemodel": "jitdefault", "jit": True}
    if machine.for_linker:
        _load_all_targets()
        options = {"codemodel": "small", "reloc": "pic"}
    target = _llvm().Target.from_triple(triple)
    return target.create_target_machine(cpu=machine.cpu, features=features, opt=2, **options)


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
    _load_all_targets()
    target = _target_machine(machine)
    return target.emit_assembly(_optimised(ir, target))


def compile_object(ir: str, machine: Machine) -> bytes:
    try:
        target = _target_machine(machine)
        image: bytes = target.emit_object(_optimised(ir, target))
    except RuntimeError as error:
        raise KernelUnavailable(f"LLVM rejected a kernel: {error}") from error
    if not machine.for_linker and (missing := symbols.unresolved(image)):
        raise KernelUnavailable(f"a kernel needs {', '.join(missing)}, which the JIT cannot provide")
    return image


class Program:
    """Loaded object files, which may refer to each other and to the C library. Their code lives as long as this."""

    def __init__(self, images: Iterable[bytes], machine: Machine, **options: bool) -> None:
        llvm = _llvm()
        try:
            llvm.check_jit_execution()
            empty = llvm.parse_assembly("")
            self._engine = llvm.create_mcjit_compiler(empty, _target_machine(machine), **options)
            self._engine.remove_module(empty)  # compiling it would take longer than all the rest
            for image in images:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(image))
            self._engine.finalize_object()
        except (OSError, RuntimeError) as error:
            raise KernelUnavailable(f"compiled code cannot be loaded: {error}") from error

    def address_of(self, symbol: str) -> int:
        if not (address := self._engine.get_function_address(symbol)):
            raise KernelUnavailable("compiled code was loaded without its entry point")
        return int(address)


class Function(Program):
    """One kernel."""

    def __init__(self, image: bytes, machine: Machine) -> None:
        super().__init__([image], machine)
        self.address = self.address_of(ENTRY_POINT)
        self.call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)
