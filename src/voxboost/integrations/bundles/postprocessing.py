"""Reads how a bundle goes from logits to labels, and how much of that the streaming pass can do."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from voxboost.integrations.bundles.steps import TRUTH, excuse_truth, keys_of, steps_of, stock_name, writes_files

PREDICTION = "pred"
_WITHOUT_EFFECT = ("EnsureTyped", "ToDeviced", "ToTensord", "ToNumpyd", "FromMetaTensord", "DeleteItemsd")


class Head(NamedTuple):
    """The first steps, where they are an activation, an inversion and a choice of labels that we can stream."""

    inversion: Any  # the `Invertd` among them, if any
    before_inversion: tuple[str, ...]  # the names of the others that come first
    rest: tuple[Any, ...]


class Ending(NamedTuple):
    steps: tuple[Any, ...]  # all that shape the result
    key: str  # of the result
    saving: Any  # the `SaveImaged` that would write it, if any
    activation: str | None  # "softmax" or "sigmoid"
    pick: str | None  # "argmax" or "threshold"
    after_pick: tuple[Any, ...]  # those that go on to change the labels or masks
    head: Head | None
    left_out: tuple[str, ...]

    @property
    def gives_masks(self) -> bool:
        """One for each channel, which may overlap."""
        return self.pick == "threshold" or (self.pick is None and self.activation == "sigmoid")

    @property
    def is_direct(self) -> bool:
        """Whether the labels are picked from the network's own probabilities."""
        picks = [number for number, step in enumerate(self.steps) if _pick(step, self.key)]
        earlier = self.steps[: picks[0]] if picks else self.steps
        return all(is_inversion(each) or _activation(each, PREDICTION) or has_no_effect(each) for each in earlier)

    @property
    def inversion(self) -> Any:
        return next((step for step in self.steps if is_inversion(step, self.key)), None)


def is_inversion(step: Any, key: str = PREDICTION) -> bool:
    return stock_name(step) == "Invertd" and key in step.keys


def follow(transform: Any, is_whole: bool) -> Ending:
    """Unless it `is_whole`, the steps after the labels are picked are left out, apart from the inversion."""
    steps, key, saving = _up_to_saving(list(steps_of(transform)))
    left_out = [step for step in steps_of(transform) if writes_files(step) and not stock_name(step)]
    steps = [step for step in steps if not writes_files(step) and keys_of(step) != [TRUTH]]
    for step in steps:
        excuse_truth(step)
    picking = next((step for step in steps if _pick(step, key)), None)
    later = steps[steps.index(picking) + 1 :] if picking else []
    after_pick = [step for step in later if not is_inversion(step, key) and not has_no_effect(step)]
    if not is_whole:
        steps, left_out = [step for step in steps if step not in after_pick], [*after_pick, *left_out]
    activation = next(filter(None, (_activation(step, key) for step in steps)), None)
    return Ending(
        steps=tuple(steps),
        key=key,
        saving=saving,
        activation=activation,
        pick=_pick(picking, key),
        after_pick=tuple(after_pick) if is_whole else (),
        head=_head(steps) if key == PREDICTION else None,
        left_out=tuple(type(step).__name__ for step in left_out),
    )


def _up_to_saving(steps: list[Any]) -> tuple[list[Any], str, Any]:
    """The steps before the result is saved, its key, and the step that saves it."""
    saved = [(key, step) for step in steps if stock_name(step) == "SaveImaged" for key in reversed(step.keys)]
    saved = [(key, step) for key, step in saved if key not in ("image", TRUTH)]
    if not saved:
        return steps, PREDICTION, None
    picked = [(key, step) for key, step in saved if any(_pick(each, key) for each in steps[: steps.index(step)])]
    key, saving = next((each for each in reversed(picked) if each[0] == PREDICTION), (picked or saved)[-1])
    return steps[: steps.index(saving)], key, saving


def _head(steps: Sequence[Any]) -> Head | None:
    done: list[str] = []
    activation, inversion = None, None
    rest = [step for step in steps if not has_no_effect(step)]
    while rest:
        step = rest[0]
        if is_inversion(step) and not inversion and step.keys == (PREDICTION,) and not step.post_func[0]:
            inversion = step
        elif "AsDiscreted" in done or keys_of(step) not in ([PREDICTION], [PREDICTION, TRUTH]):
            break
        elif not activation and _activation(step, PREDICTION):
            activation = _activation(step, PREDICTION)
        elif not _is_plain_pick(step, activation):
            break
        done.append(type(rest.pop(0)).__name__)
    # With neither, only the values can tell whether the network gives logits or probabilities.
    if "AsDiscreted" not in done and (rest or not activation):
        return None
    return Head(inversion, tuple(done[: done.index("Invertd")] if inversion else done), tuple(rest))


def has_no_effect(step: Any) -> bool:
    if stock_name(step) not in _WITHOUT_EFFECT:
        return False
    dtypes = getattr(step, "dtype", getattr(getattr(step, "converter", None), "dtype", None))
    return all(each in (None, torch.float32) for each in (dtypes if isinstance(dtypes, tuple) else [dtypes]))


def _activation(step: Any, key: str) -> str | None:
    if stock_name(step) != "Activationsd" or key not in step.keys:
        return None
    index = step.keys.index(key)
    if step.other[index] or step.converter.kwargs.get("dim", 0) or step.softmax[index] == step.sigmoid[index]:
        return None
    return "softmax" if step.softmax[index] else "sigmoid"


def _pick(step: Any, key: str) -> str | None:
    if stock_name(step) != "AsDiscreted" or key not in step.keys:
        return None
    index = step.keys.index(key)
    if step.argmax[index]:
        return "argmax"
    return "threshold" if step.threshold[index] is not None or step.rounding[index] else None


def _is_plain_pick(step: Any, activation: str | None) -> bool:
    if not _pick(step, PREDICTION) or step.to_onehot[0] or step.rounding[0] or step.converter.kwargs.get("dim", 0):
        return False
    if step.argmax[0]:
        return step.threshold[0] is None and activation != "sigmoid"  # sigmoids saturate, and then tie
    return (activation, step.threshold[0]) in (("sigmoid", 0.5), (None, 0))
