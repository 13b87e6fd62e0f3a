"""What a bundle's `metadata.json` says about its network."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from voxboost.integrations.bundles.errors import blaming


class Metadata(NamedTuple):
    content: dict[str, Any]
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    channel_names: dict[int, str]  # of the network's output
    label_names: dict[int, str]  # of the numbers that the bundle writes


def read(path: Path) -> Metadata:
    with blaming(path, "cannot read it"):
        content = _table(json.loads(path.read_bytes()) if path.is_file() else {}, "its content")
        described = _table(content.get("network_data_format"), "network_data_format")
        inputs, outputs = (_table(described.get(side), side) for side in ("inputs", "outputs"))
        first = _table(outputs.get("pred") or next(iter(outputs.values()), None), "its first output")
        tables = ([each for each in side.values() if isinstance(each, dict)] for side in (inputs, outputs))
        return Metadata(content, next(tables), next(tables), _names(first, "channel_def"), _names(first, "label_def"))


def _table(value: Any, name: str) -> dict[str, Any]:
    if value and not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object")
    return value or {}


def _names(output: dict[str, Any], key: str) -> dict[int, str]:
    value = output.get(key)
    pairs = enumerate(value) if isinstance(value, list) else _table(value, key).items()
    return {int(number): str(name) for number, name in pairs if str(number).isdecimal()}
