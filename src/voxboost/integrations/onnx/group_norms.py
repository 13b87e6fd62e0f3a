"""Puts back together the group norms that torch's exporters spell as five nodes, so that they can be fused."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxboost.integrations.onnx import shapes
from voxboost.integrations.onnx.graphs import Step

_CHAIN = "Reshape", "InstanceNormalization", "Reshape", "Mul", "Add"
_LEAST_LENGTH = 3  # of a norm without weights


def joined(steps: Sequence[Step], outputs: Sequence[str]) -> list[Step]:
    readers: dict[str, list[int]] = defaultdict(list)
    for number, step in enumerate(steps):
        for name in step.inputs:
            readers[name].append(number)
    result: dict[int, Step] = dict(enumerate(steps))
    for first in range(len(steps)):
        chain: list[int] = []
        following = [first] if first in result else []
        while len(chain) < len(_CHAIN) and len(following) == 1 and steps[following[0]].kind == _CHAIN[len(chain)]:
            chain += following
            (name,) = steps[chain[-1]].outputs
            is_first_input = all(steps[each].inputs[0] == name and each in result for each in readers[name])
            following = readers[name] if is_first_input and name not in outputs else []
        chain = chain if len(chain) == len(_CHAIN) else chain[:_LEAST_LENGTH]
        if len(chain) >= _LEAST_LENGTH and all(result[number] is steps[number] for number in chain):
            parts = [result.pop(number) for number in chain]
            inputs = [parts[0].inputs[0], *(name for part in parts for name in part.inputs[1:])]
            run = functools.partial(_group_norm, parts)
            result[chain[-1]] = Step("GroupNormalization", parts[1].name, run, inputs, parts[-1].outputs)
    return [result[number] for number in sorted(result)]


def _group_norm(
    parts: Sequence[Any], x: Tensor, grouped: Tensor, scale: Tensor, shift: Tensor, *rest: Tensor
) -> Tensor:
    """Only the values show whether the nodes really are one. If not, they run in turn."""
    restored, *affine = rest
    sizes, groups, per_channel = shapes.reshaped(x, grouped), len(scale), (*x.shape[1:2], *[1] * (x.dim() - 2))
    is_grouping = x.dim() > 2 and len(sizes) == 3 and sizes[:2] == [len(x), groups] and x.shape[1] % groups == 0
    is_affine = all(each.shape in (per_channel, (1, *per_channel)) for each in affine)
    if not (
        is_grouping and is_affine and shapes.numbers(restored) == list(x.shape) and math.prod(x.shape[1:]) > groups
    ):
        for part, others in zip(parts, ([grouped], [scale, shift], [restored], *zip(affine)), strict=True):
            x = part.run(x, *others)
        return x
    weight, bias = (torch.repeat_interleave(each, x.shape[1] // groups) for each in (scale, shift))
    if affine:
        factor, offset = (each.flatten() for each in affine)
        weight, bias = weight * factor, bias * factor + offset
    return F.group_norm(x, groups, weight, bias, parts[1].run.keywords.get("epsilon", 1e-5))
