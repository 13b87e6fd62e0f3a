"""Stands in for a bundle's evaluator, which would otherwise need Ignite and the bundle's own data."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from monai import data as monai_data
from monai.bundle import ConfigComponent

from voxboost.integrations.bundles.configuration import Configuration

_LEFT_OUT = (
    *("val_data_loader", "val_handlers", "epoch_length"),
    *("key_val_metric", "additional_metrics", "metric_cmp_fn", "amp", "amp_kwargs", "compile", "compile_kwargs"),
)
_PLAIN_ARGUMENTS = {"device", "network", "inferer", "postprocessing", "non_blocking", "decollate"}
_PLAIN = re.compile(r"(monai\.[\w.]*)?SupervisedEvaluator")


class Evaluator:
    def __init__(self, kind: Any = None, **arguments: Any) -> None:
        """`kind` is the real class, unless all that it does is call the inferer."""
        self.kind, self.arguments = kind, arguments
        vars(self).update(arguments)  # for expressions such as `@evaluator.network`

    def predict(self, data: dict[str, Any], key: str, inferer: Any, networks: Sequence[Any]) -> dict[str, Any]:
        """What the evaluator adds to the data before post-processing."""
        if self.kind is None:
            with torch.no_grad():
                result = inferer(monai_data.list_data_collate([data[key]]), networks[0])
            return {"pred": monai_data.decollate_batch(result)[0]}
        given = {"networks": networks} if "networks" in self.arguments else {"network": networks[0]}
        given |= dict.fromkeys(self.arguments.keys() & {"postprocessing"})
        batches = [monai_data.list_data_collate([data])]
        engine = self.kind(**{**self.arguments, **given, "val_data_loader": batches})
        with _quiet(engine.logger):
            engine.run()
        output = engine.state.output
        first = output[0] if isinstance(output, list) else monai_data.decollate_batch(output)[0]
        return {name: value for name, value in first.items() if name not in (key, "label")}


@contextlib.contextmanager
def _quiet(logger: Any) -> Iterator[None]:
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def replace(configuration: Configuration) -> Callable[[], Evaluator]:
    """Puts the stand-in into the config. Gives a function that builds it, for use once nothing else will change."""
    parser = configuration.parser
    settings = parser.get("evaluator")
    if not isinstance(settings, dict) or "_target_" not in settings:
        return Evaluator
    kept = {name: value for name, value in settings.items() if name not in _LEFT_OUT}
    if "train" in str(kept.get("mode")).lower():
        raise ValueError("its evaluator runs the network in training mode, so its labels would be unreliable")
    arguments = {name for name in kept if not name.startswith("_")}
    is_plain = _PLAIN.fullmatch(kept["_target_"]) and arguments <= _PLAIN_ARGUMENTS
    kind = None if is_plain else ConfigComponent({"_target_": kept["_target_"], "_mode_": "callable"}).instantiate()
    kept.pop("_requires_", None)  # `weights` runs those
    parser["evaluator"] = {**kept, "_target_": functools.partial(Evaluator, kind)}
    return functools.partial(parser.get_parsed_content, "evaluator")
