"""Each recipe in stock operators, for when its kernel cannot be built."""

import torch
import torch.nn.functional as F

from voxboost.pending.values import Activate, Add, Cat, Convolve, Pad, Value


def evaluate(value: Value) -> torch.Tensor:
    if value.tensor is not None:
        return value.tensor.to(value.dtype)
    recipe, (x, *others) = value.recipe, map(evaluate, value.inputs)
    if isinstance(recipe, Convolve):
        return _convolve(x, recipe).to(value.dtype)
    if isinstance(recipe, Activate):
        return recipe.activation.stock(x)
    if isinstance(recipe, Pad):
        return F.pad(x, list(recipe.amounts), recipe.mode)
    if isinstance(recipe, (Add, Cat)):
        return x + others[0] if isinstance(recipe, Add) else torch.cat([x, *others], 1)
    return recipe.definition(x, *others)


def _convolve(x: torch.Tensor, recipe: Convolve) -> torch.Tensor:
    geometry, bias = recipe.geometry, None if recipe.bias is None else recipe.bias.float()
    _, _, _, stride, padding, dilation = zip(*geometry.axes, strict=True)
    if geometry.transposed:
        reaches = [(axis.input - 1) * axis.stride + axis.dilation * (axis.kernel - 1) + 1 for axis in geometry.axes]
        extra = [axis.output + 2 * axis.padding - reach for axis, reach in zip(geometry.axes, reaches, strict=True)]
        return F.conv_transpose3d(
            x.float(), recipe.weight.float(), bias, stride, padding, extra, geometry.groups, dilation
        )
    spans = [(axis.span(range(axis.output), False), axis.input) for axis in reversed(geometry.axes)]
    amounts = [amount for span, size in spans for amount in (-span.start, max(span.stop - size, 0))]
    padded = F.pad(x.float(), amounts, geometry.padding_mode.replace("zeros", "constant"))
    return F.conv3d(padded, recipe.weight.float(), bias, stride, 0, dilation, geometry.groups)
