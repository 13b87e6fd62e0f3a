"""The rules of fusion, which watched calls, graphs and shards all share.

A value is computed only when something outside needs it. By then it is known who else reads its inputs, and so which
of them need never be written, and whose memory is spent.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from voxboost.core import devices, ledger, recorder
from voxboost.core.fusion import DEFERRED_ACTIVATIONS, IDENTITY, Activation, Epilogue, Source
from voxboost.cpu import convolution as convolutions
from voxboost.cpu import formulas as formula_kernels
from voxboost.cpu import layout, self_test
from voxboost.cpu import sources as combinations
from voxboost.cpu.convolution import bottleneck, slabs
from voxboost.jit.machine import KernelUnavailable
from voxboost.pending import definitions, formulas
from voxboost.pending.values import Activate, Add, Cat, Convolve, Head, Map, Normalize, Pad, Scores, Value

_MOST_PARTS = 5  # of a `cat` that a convolution reads; each adds a copy of the input transform to its code
_LEAST_COMBINED = 1 << 16  # elements; below this, stock finishes before a kernel starts
_LEAST_CHANNELS = 4  # fewer would leave most of a vector idle


class Reading(NamedTuple):
    """A way to read a value: a volume that must be written, and what is applied to it on the fly."""

    base: Value
    is_spent: bool  # nothing else will read the base
    norm: Value | None = None
    activation: Activation = IDENTITY

    def source(self) -> Source:
        """Once the base is computed."""
        if self.norm is None:
            return Source(self.base.tensor)
        measure(self.norm)
        return self.norm.recipe.source(self.base.tensor, self.activation)


def measure(norm: Value) -> None:
    """Takes a pending norm's statistics, once its input is computed."""
    if not norm.recipe.statistics:
        with recorder.step(norm.recipe.label, norm.origin):
            norm.recipe.measure(norm.inputs[0])


class _Plan(NamedTuple):
    needs: Sequence[Value]
    run: Callable[[], torch.Tensor]
    takes_narrow: Sequence[Value] = ()  # those of its needs that it can read in float16


def compute(target: Value) -> torch.Tensor:
    """Its inputs are computed first, in the order in which they were asked for."""
    if target.tensor is not None:
        return _widened(target)
    with torch.no_grad(), devices.without_autocast(target.device):
        stack = [target]  # in place of recursion, since networks are deep
        while stack:
            value = stack[-1]
            needs, run, takes_narrow = _plan(value)
            if missing := [each for each in needs if each.tensor is None]:
                stack.append(first := min(missing, key=lambda each: each.serial))
                first.may_be_narrow = first in takes_narrow
                del first, missing
                continue
            try:
                _widen_all(set(needs).difference(takes_narrow))
                value.tensor = run()
            except KernelUnavailable as reason:
                value.tensor, value.sums = definitions.evaluate(value), None
                ledger.warn_of_stock(str(reason))
            except BaseException:
                if not devices.is_gpu(value.device):  # a CPU kernel may have half spent its inputs
                    value.forget_recipe()
                raise
            value.forget_recipe()
            del needs, run, takes_narrow, stack[-1]
    return _widened(target)


def _widen_all(values: set[Value]) -> None:
    for value in values:
        _widened(value)


def _widened(value: Value) -> torch.Tensor:
    if value.may_be_narrow and value.tensor.dtype != value.dtype:
        with recorder.step("convert"):
            value.tensor = layout.empty(value.shape, value.dtype).copy_(value.tensor)
    return value.tensor


def readings(value: Value, is_sole: bool = True, any_activation: bool = False, parts: int = 1) -> list[Reading]:
    """For a kernel that takes up to `parts` sources side by side. `is_sole` says that its reader is the last."""
    is_sole = is_sole and value.has_one_reader
    if isinstance(value.recipe, Cat) and parts > 1:
        found = [each for part in value.inputs for each in readings(part, is_sole, any_activation, parts)]
        return found if len(found) <= parts else [Reading(value, is_sole)]
    norm, activation, is_norm_sole = value, IDENTITY, is_sole
    if isinstance(value.recipe, Activate):
        (norm,), activation = value.inputs, value.recipe.activation
        is_norm_sole = is_sole and norm.has_one_reader
    is_cheap = any_activation or activation.kind in DEFERRED_ACTIVATIONS
    if not (isinstance(norm.recipe, Normalize) and norm.recipe.is_readable and is_cheap) or _folds(norm):
        return [Reading(value, is_sole)]
    return [Reading(norm.inputs[0], is_norm_sole and norm.inputs[0].has_one_reader, norm, activation)]


def convolution_readings(x: Value, groups: int, any_activation: bool = False) -> list[Reading]:
    return readings(x, True, any_activation, _MOST_PARTS) if groups == 1 else [Reading(x, x.has_one_reader)]


def _is_own(value: Value, kind: type) -> bool:
    """Whether its one reader may take over its recipe."""
    return isinstance(value.recipe, kind) and value.has_one_reader


def _folds(value: Value) -> bool:
    is_frozen = isinstance(value.recipe, Normalize) and value.recipe.is_frozen
    return is_frozen and _is_own(value.inputs[0], Convolve)


def _takes_residual(value: Value) -> bool:
    if value.has_one_reader and _folds(value):
        (value,) = value.inputs
    return _is_own(value, Convolve) and value.recipe.geometry.groups == 1


def _plan(value: Value) -> _Plan:
    """Peels off what one kernel can do as it writes: activation(norm(convolution) + residual), or a part of that."""
    if value.recipe is None:
        raise RuntimeError("voxboost was interrupted while it computed this tensor")
    if (
        formulas.is_member(value)
        and value.shape[1] > 1
        and not any(map(_takes_residual, value.inputs if isinstance(value.recipe, Add) else ()))
    ):
        return _formula(value)
    if isinstance(value.recipe, (Head, Map, Scores)):  # a map of one channel would fill no vector
        return _Plan(value.inputs, functools.partial(definitions.evaluate, value))
    rest, activation, residual = value, IDENTITY, None
    if isinstance(value.recipe, Activate):
        (rest,), activation = value.inputs, value.recipe.activation
        is_unfolded_norm = isinstance(rest.recipe, Normalize) and not _folds(rest)
        if not (is_unfolded_norm or _is_own(rest, Convolve) or _is_own(rest, Add) or _is_own(rest, Normalize)):
            return _Plan([rest], functools.partial(_activate, value, Reading(rest, rest.has_one_reader)))
    if isinstance(rest.recipe, Add):
        terms = sorted(rest.inputs, key=lambda each: -each.serial)
        if not any(map(_takes_residual, terms)):
            return _sum(rest, activation)
        rest, residual = terms if _takes_residual(terms[0]) else terms[::-1]
    if isinstance(rest.recipe, Convolve) or _folds(rest):
        return _convolution(value, rest, residual, activation)
    if isinstance(rest.recipe, Normalize):
        is_spent = rest.inputs[0].has_one_reader and (rest is value or rest.has_one_reader)
        return _Plan(rest.inputs, functools.partial(_normalize, rest, activation, is_spent))
    if isinstance(rest.recipe, Pad):
        return _Plan(rest.inputs, functools.partial(_pad, rest))
    return _join(rest)


def _sources(read: Sequence[Reading]) -> tuple[list[Source], list[str]]:
    """And the names of what they bring with them."""
    applied = [(f"input's {each.activation.kind}", each.activation.kind) for each in read if each.norm]
    fused = ["input's norm"] if applied else []
    return [each.source() for each in read], [*fused, *(name for name, kind in applied if kind != "identity")]


def _convolution(result: Value, top: Value, residual: Value | None, activation: Activation) -> _Plan:
    """`top` is the convolution, or the frozen norm after it."""
    norm, value = (None, top) if isinstance(top.recipe, Convolve) else (top.recipe, top.inputs[0])
    recipe, geometry = value.recipe, value.recipe.geometry
    read = convolution_readings(value.inputs[0], geometry.groups)
    if _is_expansion(read, value):
        return _bottleneck(value, read[0].base, norm, residual, activation)
    is_spent = all(each.is_spent for each in read)
    streams = is_spent and geometry.groups == 1 and slabs.suits(geometry)
    upsampled = next((each for each in read if streams and _is_upsampling(each)), None)
    before = convolution_readings(upsampled.base.inputs[0], 1) if upsampled else []
    written = [each for each in read if each is not upsampled]

    def run() -> torch.Tensor:
        sources, fused = _sources(written)
        operands: list[Source | slabs.Unwritten] = list(sources)
        if upsampled:
            first = upsampled.base.recipe
            operands.insert(
                read.index(upsampled),
                convolutions.Upsampled(_sources(before)[0], first.weight, first.bias, first.geometry),
            )
            fused.append("input's transposed convolution")
        scale, shift = norm.folded(recipe.bias) if norm else (None, recipe.bias)
        # Half precision rounds after the sums are taken.
        if value.dtype == torch.float32 and geometry.groups == 1 and any(map(_needs_statistics, result.readers)):
            result.sums = torch.zeros(value.shape[0], 2, value.shape[1], dtype=torch.float64)
        epilogue = Epilogue(scale, shift, activation, residual.tensor if residual else None, result.sums)
        with recorder.step(recipe.label, value.origin) as step:
            if step:
                step.products = geometry.products + (upsampled.base.recipe.geometry.products if upsampled else 0)
                parts = {"bias": recipe.bias, "batch norm": norm, "residual add": residual, activation.kind: True}
                parts |= {**dict.fromkeys(fused, True), "cat": read[1:] or None, "norm statistics": result.sums}
                step.fused = [name for name, part in parts.items() if part is not None and name != "identity"]
            return convolutions.convolve(
                *(operands, recipe.weight, geometry, epilogue, value.dtype, recipe.winograd, is_spent),
                half=recipe.is_half,
                may_narrow=recipe.is_half and result.may_be_narrow,
                may_be_planar=result.may_be_planar,
                is_only_normalised=result.has_one_reader and result.sums is not None,
            )

    bases = [each.base for each in (*written, *before)]
    takes_narrow = [each for each in bases if each is not residual and geometry.groups == 1]
    return _Plan([*bases, *([residual] if residual else [])], run, takes_narrow)


def _is_expansion(read: Sequence[Reading], projection: Value) -> bool:
    (base, is_spent, norm, _), *others = read
    if others or norm or not (is_spent and isinstance(base.recipe, Activate) and _is_own(base.inputs[0], Convolve)):
        return False
    is_float32 = base.dtype == projection.dtype == base.inputs[0].inputs[0].dtype == torch.float32
    return is_float32 and bottleneck.suits(base.inputs[0].recipe.geometry, projection.recipe.geometry)


def _bottleneck(
    projection: Value, hidden: Value, norm: Normalize | None, residual: Value | None, activation: Activation
) -> _Plan:
    (expansion,) = hidden.inputs
    first, second, read = expansion.recipe, projection.recipe, readings(expansion.inputs[0], any_activation=True)

    def run() -> torch.Tensor:
        (source,), fused = _sources(read)
        scale, shift = norm.folded(second.bias) if norm else (None, second.bias)
        epilogue = Epilogue(scale, shift, activation, residual.tensor if residual else None)
        with recorder.step(second.label, projection.origin) as step:
            if step:
                step.method, step.products = "bottleneck", first.geometry.products + second.geometry.products
                parts = {"batch norm": norm, "residual add": residual, activation.kind: activation.kind != "identity"}
                step.fused = [*fused, f"input's {first.label}", *(name for name, part in parts.items() if part)]
            inner = hidden.recipe.activation
            return bottleneck.convolve(source, first.weight, first.bias, inner, second.weight, epilogue)

    return _Plan([read[0].base, *([residual] if residual else [])], run)


def _is_upsampling(reading: Reading) -> bool:
    """Whether its reader can compute it slab by slab. In half precision it is small enough to be written."""
    value, recipe = reading.base, reading.base.recipe
    is_plain = reading.norm is None and isinstance(recipe, Convolve) and value.dtype == torch.float32
    return is_plain and not recipe.is_half and convolutions.Upsampled.suits(recipe.geometry)


def _needs_statistics(reader: object) -> bool:
    recipe = getattr(reader, "recipe", None)
    return isinstance(recipe, Normalize) and not recipe.is_frozen


def _normalize(norm: Value, activation: Activation, is_spent: bool) -> torch.Tensor:
    with recorder.step(norm.recipe.label, norm.origin):
        recorder.note_fused(activation.kind)
        measure(norm)
        return norm.recipe.apply(norm.inputs[0].tensor, activation, is_spent)


def _activate(value: Value, x: Reading) -> torch.Tensor:
    return _combine("activate", value, [x], False, value.recipe.activation)


def _sum(value: Value, activation: Activation) -> _Plan:
    read = [each for term in value.inputs for each in readings(term, any_activation=True)]
    read.sort(key=lambda each: not each.is_spent)  # the first is overwritten, if it may be
    return _Plan([each.base for each in read], functools.partial(_combine, "add", value, read, False, activation))


def _join(value: Value) -> _Plan:
    read = [each for part in value.inputs for each in readings(part, any_activation=True)]
    return _Plan([each.base for each in read], functools.partial(_combine, "cat", value, read, True, IDENTITY))


def _combine(label: str, value: Value, read: Sequence[Reading], joined: bool, activation: Activation) -> torch.Tensor:
    sources, fused = _sources(read)
    with recorder.step(label, value.origin):
        suits_kernel = math.prod(value.shape) >= _LEAST_COMBINED and value.shape[1] >= _LEAST_CHANNELS
        if not fused and not (suits_kernel and self_test.has_kernels_for(sources[0].volume)):
            first, *others = (source.volume for source in sources)
            return torch.cat([first, *others], 1) if joined else activation.stock(sum(others, first))
        for name in fused if label == "activate" else (*fused, activation.kind):
            recorder.note_fused(name)
        return combinations.combine(sources, joined, activation, in_place=read[0].is_spent)


def _formula(value: Value) -> _Plan:
    formula = formulas.Formula(value)
    read = [readings(leaf, any_activation=True)[0] for leaf in formula.leaves]
    spent = next((i for i, each in enumerate(read) if each.is_spent and each.base.shape == value.shape), None)

    def run() -> torch.Tensor:
        sources, fused = _sources(read)
        with recorder.step("element-wise", value.origin):
            for name in (*fused, *formula.names):
                recorder.note_fused(name)
            return formula_kernels.evaluate(formula.steps, sources, formula.constants, value.shape, spent)

    return _Plan([each.base for each in read], run)


def _pad(value: Value) -> torch.Tensor:
    with recorder.step("pad", value.origin) as step:
        if step:
            step.is_uncovered = True
        return definitions.evaluate(value)
