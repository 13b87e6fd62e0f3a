"""Reads how a bundle goes from logits to labels, so that the streaming pass can do the same."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from monai import transforms

_WITHOUT_EFFECT = ("SaveImaged", "EnsureTyped", "ToDeviced", "ToTensord", "ToNumpyd", "FromMetaTensord", "DeleteItemsd")
_PREDICTION = "pred"


class Ending(NamedTuple):
    is_sigmoid: bool = False
    takes_nearest: bool = True  # on the way back to the scan's grid
    mixes_probabilities: bool = False
    has_picked_first: bool = False  # labels, before the way back
    left_out: tuple[str, ...] = ()


def steps_of(transform: Any) -> Iterator[Any]:
    if type(transform) is transforms.Compose:
        for step in transform.transforms:
            yield from steps_of(step)
    elif transform is not None:
        yield transform


def stock_name(step: Any) -> str | None:
    """If it is MONAI's own, and not a bundle's class of that name."""
    name = type(step).__name__
    return name if getattr(transforms, name, None) is type(step) else None


def follow(transform: Any, is_whole: bool) -> Ending:
    """Unless it `is_whole`, what we cannot follow after the labels are picked is left out."""
    ending, activation, is_picked, is_inverted = Ending(), None, False, False
    for step in steps_of(transform):
        name, keys = stock_name(step), list(getattr(step, "keys", ()))
        if name in _WITHOUT_EFFECT:
            continue
        index = keys.index(_PREDICTION) if _PREDICTION in keys else None
        if index is None:
            name = None
        if name == "Activationsd" and not (activation or is_picked) and (activation := _activation(step, index)):
            continue
        if name == "AsDiscreted" and not is_picked and _picks(step, index, activation):
            ending, is_picked = ending._replace(is_sigmoid=not step.argmax[index]), True
        elif name == "Invertd" and not is_inverted and not step.post_func[index]:
            ending = ending._replace(
                takes_nearest=step.nearest_interp[index],
                mixes_probabilities=bool(activation),
                has_picked_first=is_picked,
            )
            is_inverted = True
        elif is_picked and not is_whole:
            ending = ending._replace(left_out=(*ending.left_out, type(step).__name__))
        else:
            advice = "; --no-postprocessing leaves it out" if is_picked else ""
            raise ValueError(f"the post-processing {type(step).__name__} is not supported as it is used here{advice}")
    return ending if is_picked else ending._replace(is_sigmoid=activation == "sigmoid")


def _activation(step: Any, index: Any) -> str | None:
    if step.other[index] or step.converter.kwargs.get("dim", 0) or step.softmax[index] == step.sigmoid[index]:
        return None
    return "softmax" if step.softmax[index] else "sigmoid"


def _picks(step: Any, index: Any, activation: str | None) -> bool:
    if step.to_onehot[index] or step.rounding[index] or step.converter.kwargs.get("dim", 0):
        return False
    if step.argmax[index]:
        return step.threshold[index] is None and activation != "sigmoid"  # sigmoids saturate, and then tie
    return (activation, step.threshold[index]) in (("sigmoid", 0.5), (None, 0))
