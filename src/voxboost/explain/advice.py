"""The few changes to a model that would save the most time."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from voxboost.core.timeline import Step
from voxboost.modules import inspection, swap
from voxboost.ops import handover

_MOST = 5
_LEAST_SHARE = 0.01
_GRAPH_FUSES = {
    *("cat", "concat", "add", "iadd", "relu", "leaky_relu", "silu", "gelu", "elu", "interpolate"),
    *("conv3d", "conv_transpose3d", "batch_norm", "instance_norm", "group_norm", "max_pool3d", "avg_pool3d"),
}
_COMPILE = 'Use torch.compile(model, backend="voxboost"), which also takes on cat, sums and functional calls.'


class Advice(NamedTuple):
    text: str
    seconds: float  # spent in the steps that it concerns, and so the most that it could save


def advise(model: nn.Module, entrance: str, steps: Sequence[Step], seconds: float) -> list[Advice]:
    totals: dict[str, float] = defaultdict(float)
    modules = dict(model.named_modules())
    for step in steps:
        if text := _remedy(step, modules.get(step.origin.layer), entrance, is_last=step is steps[-1]):
            totals[text] += step.seconds
    if entrance == "compiled" and (unseen := seconds - sum(step.seconds for step in steps)) > seconds / 10:
        totals["Some code ran outside voxboost's graphs. Compile with fullgraph=True to see where they break."] = unseen
    ranked = sorted(map(Advice._make, totals.items()), key=lambda advice: -advice.seconds)
    return [advice for advice in ranked if advice.seconds >= _LEAST_SHARE * seconds][:_MOST]


def _remedy(step: Step, module: nn.Module | None, entrance: str, is_last: bool) -> str | None:
    place = f"{step.origin.file}:{step.origin.line}" if step.origin.file else step.origin.layer or "the model"
    if step.fallback == handover.REASON:
        return None
    if step.fallback and not (step.kernels or step.method):
        return f"Get {step.operator} onto a kernel. PyTorch ran it, for this reason: {step.fallback}."
    if step.is_stock and entrance == "modules" and step.operator in _GRAPH_FUSES:
        return _COMPILE
    if step.is_stock and step.conversions:
        return f"Drop or replace {step.operator} at {place}: it converts to {step.conversions[0].to}."
    if step.operator == "restore_layout" and step.conversions and not is_last:
        return f"Avoid the view, graph break or other layout-dependent step at {place}: it needs a copy."
    if step.operator == "convert" and module is not None and not is_last:
        names = inspection.layout_dependent(inspection.names_used(module, swap.replaced_base(module)))
        cause = f"uses {', '.join(names)}" if names else "has a hook, or code that may depend on layout"
        return f"{type(module).__name__} {cause}, so it is given channels-first copies. Change that, or compile."
    if isinstance(module, nn.BatchNorm3d) and module.training:
        return "Call model.eval() for inference, so that batch norm folds into the convolution before it."
    return None
