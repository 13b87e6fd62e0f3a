"""Reads a bundle's config, and adapts it to run on our scans, on the CPU, and without writing files."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import monai
from monai.bundle import ConfigParser

from voxboost.integrations.bundles import reading
from voxboost.integrations.bundles.errors import blaming
from voxboost.integrations.bundles.metadata import Metadata

# Where each part is, first as the evaluator really gets it, and then by its usual name.
_PLACES = {
    "network": ("evaluator::network", "evaluator::networks", "network", "network_def"),
    "inferer": ("evaluator::inferer", "inferer"),
    "pre-processing": ("dataset::transform", "preprocessing"),
    "post-processing": ("evaluator::postprocessing", "postprocessing"),
}
_GPU = r"cuda(:\d+)?"
_REFERENCE = re.compile(r"@(\w+(?:::\w+)*)")


class Configuration:
    def __init__(self, path: Path, metadata: Metadata) -> None:
        self.path, self.root = path, path.absolute().parents[1]
        self.parser = ConfigParser()
        with blaming(path, "cannot read it"):
            try:
                content = ConfigParser.load_config_file(path)
            except Exception as error:  # YAML's take several lines to say where
                raise ValueError(" ".join(str(error).split())) from None
            if not isinstance(content, dict):
                raise ValueError("it holds no named parts")
        self.parser.read_config({"_meta_": metadata.content, **self._with_macro_files(content)})
        self.parser.update({"bundle_root": str(self.root), "device": "$torch.device('cpu')"})
        self.parser.resolve_macro_and_relative_ids()
        self.parser.set(_on_cpu(self.parser.get()))
        self.reads_with_itk = any(reading.names_itk(settings) for _, settings in self.components("LoadImaged"))
        for _, settings in self.components("LoadImaged"):
            reading.drop_plain_reader(settings)
        for _, settings in self.components("SwinUNETR"):
            _drop_unused_size(settings)

    def _with_macro_files(self, item: Any) -> Any:
        """A macro may name another file, counting from the bundle's folder."""
        if isinstance(item, dict):
            return {key: self._with_macro_files(child) for key, child in item.items()}
        if isinstance(item, list):
            return list(map(self._with_macro_files, item))
        name, place = ConfigParser.split_path_id(item[1:]) if str(item).startswith("%") else ("", "")
        if not name:
            return item
        path = next(filter(Path.is_file, [self.root / name, self.path.parent / name]), Path(name))
        with blaming(path, "cannot read it"):
            return self._with_macro_files(ConfigParser(ConfigParser.load_config_file(path))[place])

    def items(self, place: str = "") -> Iterator[tuple[str, Any]]:
        """Everything at and under a place, apart from the metadata."""

        def walk(place: str, item: Any) -> Iterator[tuple[str, Any]]:
            yield place, item
            if isinstance(item, (dict, list)):
                for key, child in list(item.items() if isinstance(item, dict) else enumerate(item)):
                    yield from walk(f"{place}::{key}" if place else str(key), child) if key != "_meta_" else ()

        return walk(place, self.parser.get(place))

    def components(self, ending: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
        """Those whose class's name ends so, with their places."""
        for place, item in self.items():
            if isinstance(item, dict) and "_target_" in item and str(item["_target_"]).endswith(ending):
                yield place, item

    def needs(self, place: str) -> set[str]:
        """The places that must be evaluated for this one, itself included."""
        found, waiting = set[str](), [place]
        while waiting:
            for each, item in self.items(waiting.pop()):
                if each not in found and isinstance(item, str) and item.startswith(("$", "@")):
                    waiting += _REFERENCE.findall(item.replace("#", "::"))
                found.add(each)
        return found

    def place_of(self, name: str) -> str | None:
        handlers = [f"{place}::transform" for place, _ in self.components("PostProcessing")]
        places = (*_PLACES[name], *(handlers if name == "post-processing" else ()))
        return next((each for each in places if self.parser.get(each) is not None), None)

    def part(self, name: str, is_needed: bool = True) -> Any:
        place = self.place_of(name)
        if place is None and is_needed:
            usual = [each for each in _PLACES[name] if "::" not in each]
            raise ValueError(f"it has no {name} under {' or '.join(usual)}")
        with blaming(self.path, f"cannot build its {name}"):
            return place and self.parser.get_parsed_content(place)


def _on_cpu(item: Any, key: str = "") -> Any:
    """Some bundles insist on a GPU. Their networks go to the chosen device later, and the rest stays here."""
    if isinstance(item, dict):
        return {name: _on_cpu(child, str(name)) for name, child in item.items()}
    if isinstance(item, list):
        return list(map(_on_cpu, item))
    if isinstance(item, str) and item.startswith("$"):
        return re.sub(rf"""(['"]){_GPU}\1""", "'cpu'", item).replace(".cuda()", ".cpu()")
    is_device = key.endswith(("device", "map_location")) and re.fullmatch(_GPU, str(item))
    return "cpu" if is_device else item


def _drop_unused_size(settings: dict[str, Any]) -> None:
    """Published configs give SwinUNETR an `img_size`, which MONAI only checked and then removed."""
    network = monai.networks.nets.SwinUNETR
    is_stock = settings["_target_"] == "SwinUNETR" or settings["_target_"].startswith("monai.")
    if is_stock and "img_size" not in inspect.signature(network).parameters:
        settings.pop("img_size", None)
