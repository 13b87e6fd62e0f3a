"""Runs another row of the machine table on this processor's instructions."""

import dataclasses
import hashlib
import sys
from pathlib import Path

import emulated_matrix_unit

from voxboost.cpu.convolution import tile_products
from voxboost.jit import machine
from voxboost.jit.routine import Routine
from voxboost.jit.values import Value
from voxboost.plan import cache


def install(patch, isa):
    """Instructions that this processor lacks are emulated."""
    host = machine.host()
    lacks_unit = isa.uses_matrix_unit and not host.isa.uses_matrix_unit
    lacks_pairs = isa.pair_multiplier not in (None, host.isa.pair_multiplier)
    if lacks_unit:
        patch.setattr(tile_products, "MatrixUnit", emulated_matrix_unit.EmulatedMatrixUnit)
    if lacks_pairs:
        patch.setattr(Value, "pair_products", _pair_products)
    is_x86 = host.triple.startswith("x86")
    isa = dataclasses.replace(
        isa,
        name=_emulated(isa.name) if lacks_unit or lacks_pairs else isa.name,
        hoists_loads=isa.hoists_loads and not is_x86,
        slows_on_denormals=isa.slows_on_denormals and is_x86,
        streams_results=isa.streams_results and is_x86,
    )
    altered = dataclasses.replace(host, isa=isa)
    patch.setattr(machine, "host", lambda: altered)
    for routine in {value for value in _globals() if isinstance(value, Routine)}:
        patch.setattr(routine, "_functions", {})  # which are kept by their spec alone
    forget_plans()


def forget_plans():
    """They are cached for one machine, and must not leak to or from another."""
    cache.forget()
    for value in _globals():
        getattr(value, "cache_clear", lambda: None)()


def _emulated(name):
    """The name is in each key of the disk cache. It tells these kernels from real ones, and from older emulations."""
    sources = b"".join(Path(file).read_bytes() for file in (__file__, emulated_matrix_unit.__file__))
    return f"{name}, emulated by {hashlib.sha256(sources).hexdigest()}"


def _globals():
    names = [name for name in sys.modules if name.startswith("voxboost.cpu") and name != "voxboost.cpu.self_test"]
    return [value for name in names for value in vars(sys.modules[name]).values()]


def _pair_products(left, right, intrinsic):
    first, second = (
        [half.to("i16").to("i32") for half in (words, words >> 16)]
        for words in (left.reinterpret("i32"), right.reinterpret("i32"))
    )
    return first[0] * second[0] + first[1] * second[1]
