"""Reads a bundle into a recipe. That evaluates its expressions and imports its scripts, as MONAI does."""

import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from monai.bundle import ConfigParser

from voxboost.core.messages import cause
from voxboost.integrations import checkpoints
from voxboost.integrations.bundles import postprocessing, reading
from voxboost.integrations.bundles.preprocessing import Preprocessing, Windows
from voxboost.scans.recipes import Recipe

# Where each part is, first as the evaluator really gets it, and then by its usual name.
_PLACES = {
    "network": ("evaluator::network", "network", "network_def"),
    "inferer": ("evaluator::inferer", "inferer"),
    "pre-processing": ("dataset::transform", "preprocessing"),
    "post-processing": ("evaluator::postprocessing", "postprocessing"),
}


class Choices(NamedTuple):
    weights: Path | None = None
    overlap: float | None = None
    regions: Sequence[int] | None = None
    postprocess: bool = True  # with False, the steps after labels are picked are left out
    orientation: str | None = None


def load(configuration: Path, choices: Choices) -> Recipe:
    root = configuration.absolute().parents[1]
    sys.path.insert(0, str(root))  # for its `scripts`
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _load(configuration, root, choices)
    except Exception as error:  # its own code may raise anything
        while error.__cause__ and not isinstance(error, ValueError):
            error = error.__cause__  # type: ignore[assignment]
        raise ValueError(f"cannot follow the bundle {root}: {cause(error)}") from None


def _load(configuration: Path, root: Path, choices: Choices) -> Recipe:
    parser = ConfigParser()
    parser.read_config(str(configuration))
    parser.update({"bundle_root": str(root), "device": "$torch.device('cpu')"})
    for place in list(_places_of("LoadImaged", parser.get())):
        reading.drop_plain_reader(parser[place.removesuffix("::")])
    ending = postprocessing.follow(_part(parser, "post-processing"), choices.postprocess)
    windows = Windows.of(_part(parser, "inferer"), choices.overlap)
    prepare = Preprocessing(_part(parser, "pre-processing"), windows, ending)
    if choices.orientation and prepare.turns_scans:
        raise ValueError("--orientation has no effect, since its Orientationd turns each scan")
    network, (weights, key) = _part(parser, "network"), _checkpoint(parser, root, choices.weights)
    checkpoints.load_into(network, weights, "its network", key)
    metadata = configuration.with_name("metadata.json")
    regions, names = _labels(_channel_names(metadata), ending.is_sigmoid, choices.regions)
    return Recipe(
        *([network.eval()], windows.patch, prepare, None, (), regions, names),
        files=[configuration, weights, *filter(Path.is_file, [metadata]), *sorted(root.glob("scripts/**/*.py"))],
        notes=[f"left out the bundle's {name}." for name in ending.left_out],
        title=root.name,
        checkpoint=weights.name,
        orientation=None if choices.orientation == "stored" else choices.orientation,
    )


def _part(parser: Any, name: str) -> Any:
    place = next((each for each in _PLACES[name] if each in parser), None)
    if place is None:
        raise ValueError(f"it has no {name} under {' or '.join(_PLACES[name][1:])}")
    return parser.get_parsed_content(place)


def _checkpoint(parser: Any, root: Path, given: Path | None) -> tuple[Path, str | None]:
    """The file, and the key in it. The loader itself would need Ignite."""
    places = list(_places_of("CheckpointLoader", parser.get()))
    if len(places) > 1 and not given:
        raise ValueError("it loads several checkpoints: name the network's with --weights")
    if not places:
        return given or root / "models" / "model.pt", None
    keys = parser[f"{places[0]}load_dict"]
    key = next(iter(keys)) if isinstance(keys, dict) and len(keys) == 1 else None
    return given or root / parser.get_parsed_content(f"{places[0]}load_path"), key


def _places_of(target: str, item: Any, place: str = "") -> Iterator[str]:
    if isinstance(item, dict) and str(item.get("_target_")).endswith(target):
        yield place
    elif isinstance(item, (dict, list)):
        for key, child in item.items() if isinstance(item, dict) else enumerate(item):
            yield from _places_of(target, child, f"{place}{key}::")


def _channel_names(metadata: Path) -> dict[int, str]:
    described: Any = json.loads(metadata.read_bytes()) if metadata.is_file() else {}
    outputs: dict[str, Any] = described.get("network_data_format", {}).get("outputs", {})
    first: dict[str, Any] = next(iter(outputs.values()), {})
    names = first.get("channel_def", {})
    return {int(channel): str(name) for channel, name in names.items() if str(channel).isdecimal()}


def _labels(
    names: dict[int, str], is_sigmoid: bool, regions: Sequence[int] | None
) -> tuple[Sequence[int] | None, dict[int, str]]:
    if not is_sigmoid:
        if regions:
            raise ValueError("--regions is for sigmoids, but it takes the largest class")
        return None, names
    structures = [name for _, name in sorted(names.items()) if name.lower() != "background"]
    if not regions and len(structures) > 1:
        raise ValueError(f"its {len(structures)} masks may overlap: give each a label with --regions, such as 1,2,3")
    regions = regions or [1]
    labels = [label for label in regions if label]
    return regions, dict(zip(labels, structures, strict=True)) if len(structures) == len(labels) else {}
