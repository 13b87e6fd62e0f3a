"""The few changes to a model that would save the most time."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from voxboost.core.recorder import Step
from voxboost.eager import watching
from voxboost.ops import handover

_MOST = 5
_LEAST_SHARE = 0.01
_OUTSIDE_GRAPHS = "Some code ran outside voxboost's graphs. Compile with fullgraph=True to see where they break."
_OUTSIDE_OPERATORS = (
    "Time went on Python, or on code that voxboost cannot watch. Larger inputs would make it count less."
)


class Advice(NamedTuple):
    text: str
    seconds: float  # spent in the steps that it concerns, and so the most that it could save


def advise(model: nn.Module, entrance: str, steps: Sequence[Step], seconds: float) -> list[Advice]:
    if failure := watching.torch_failure():
        return [Advice(f"PyTorch ran all of it: {failure}. Upgrade voxboost, or use an older torch.", seconds)]
    totals: dict[str, float] = defaultdict(float)
    modules = dict(model.named_modules())
    for step in steps:
        if text := _remedy(step, modules.get(step.origin.layer), is_last=step is steps[-1]):
            totals[text] += step.seconds
    if (unseen := seconds - sum(step.seconds for step in steps)) > seconds / 10:
        totals[_OUTSIDE_GRAPHS if entrance == "compiled" else _OUTSIDE_OPERATORS] = unseen
    ranked = sorted(map(Advice._make, totals.items()), key=lambda advice: -advice.seconds)
    return [advice for advice in ranked if advice.seconds >= _LEAST_SHARE * seconds][:_MOST]


def _remedy(step: Step, module: nn.Module | None, is_last: bool) -> str | None:
    place = f"{step.origin.file}:{step.origin.line}" if step.origin.file else step.origin.layer or "the model"
    if step.fallback == handover.REASON:
        return f"PyTorch runs {step.operator}, which is faster at this size and layout. A larger input may gain."
    if step.fallback:
        return f"Get {step.operator} onto a kernel. PyTorch ran it, for this reason: {step.fallback}."
    if step.is_uncovered:
        return f"voxboost has no kernel for {step.operator}, so only using less of it would help."
    if step.operator == "convert" and not is_last:
        return (
            f"Avoid the view, hook, graph break or other step at {place} that could notice a layout: it needs a copy."
        )
    if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)) and module.training:
        return "Call model.eval() for inference, so that batch norm folds into the convolution before it."
    return None
