"""Lets a bundle load its weights in its own way, from files that cannot run code, and checks that it did."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from voxboost.core import torch_scripts, torch_versions
from voxboost.integrations import checkpoints, model_files
from voxboost.integrations.bundles.configuration import Configuration
from voxboost.integrations.bundles.errors import BadBundle, blaming

# Set-up that concerns only the process or the bundle's own output, and would outlast our run.
_HOUSEKEEPING = re.compile(
    r"set_determinism|seed\w*\(|torch\.(backends|cuda|distributed|multiprocessing|set_|use_)|\bdist\.|logging"
    r"|makedirs|mkdir|chdir|environ|^\$print\(|torch\.save|add_event_handler|\.attach\("
)
_STARTS = re.compile(r"@\w+\.run\(")
_LOADS = re.compile(r"load_state_dict|copy_model_state|_read_checkpoint")


class Weights:
    """Make it before anything in the config is built or replaced."""

    def __init__(self, configuration: Configuration, given: Path | None) -> None:
        self._configuration, self._given = configuration, given
        self.files: list[Path] = []
        self.notes: list[str] = []
        self._loaders = [place for place, _ in configuration.components("CheckpointLoader")]
        parser, has_handlers = configuration.parser, "evaluator::val_handlers" in configuration.parser
        handlers = configuration.needs("evaluator::val_handlers" if has_handlers else "handlers")
        for place, item in configuration.items():
            if isinstance(item, str) and re.search(r"add_event_handler|\.attach\(", item):
                handlers |= configuration.needs(place)
        self._handlers = [place for place in self._loaders if place in handlers]
        for place in self._loaders:
            parser[place]["_target_"] = self._loader
        parser.globals.update(_read_checkpoint=self._read, _read_script=self._read_script)
        for place, item in configuration.items():
            if isinstance(item, str) and item.startswith("$"):
                parser[place] = item.replace("torch.load(", "_read_checkpoint(").replace(
                    "torch.jit.load(", "_read_script("
                )
            elif isinstance(item, dict) and item.get("_target_") in ("torch.load", "torch.jit.load"):
                item["_target_"] = self._read if item["_target_"] == "torch.load" else self._read_script
        if required := parser.get("evaluator::_requires_"):
            parser["_evaluator_requires"] = required

    def load(self, rebuild: Callable[[], Sequence[nn.Module]]) -> list[nn.Module]:
        """Gives the networks. `rebuild` makes them anew, which shows the weights that are left to chance."""
        networks, configuration = networks_of(self._configuration), self._configuration
        built_from, self.files = self.files, []
        before = {
            name: (each, torch_versions.version_of(each), each.detach().clone()) for name, each in _parameters(networks)
        }
        if self._given:
            if len(networks) > 1:
                raise ValueError(f"--weights is one file, but it has {len(networks)} networks")
            self._load_into(networks[0], self._given, self._key())
        for place in (*self._set_up(), *self._handlers):
            self._evaluate(place)
        untouched = {
            name: each
            for name, each in _parameters(networks)
            if name in before and (each is before[name][0] and torch_versions.version_of(each) == before[name][1])
            if each.equal(before[name][2])
        }
        again = dict(_parameters(rebuild())) if untouched else {}
        random = [name for name, each in untouched.items() if not each.equal(again[name])]
        if len(untouched) == len(before) and (random or self._loaders) and not self._given:
            self._load_usual(networks)
        elif random:
            self.notes.append(f"the bundle loads no weights for {len(random)} parameters, such as {random[0]}.")
        unknown = sorted(filter(Path.is_file, configuration.root.glob("models/*")))  # its own code read them
        self.files = list(dict.fromkeys(self.files or built_from or unknown))
        if fault := next(filter(None, map(checkpoints.fault_in, networks)), None):
            raise BadBundle(f"{' or '.join(map(str, self.files or [configuration.path]))}: {fault}")
        return [network.eval() for network in networks]

    def _evaluate(self, place: str) -> None:
        configuration = self._configuration
        try:
            with blaming(configuration.path, f"its {place} failed"):
                result = configuration.parser.get_parsed_content(place)
                if place in self._handlers and result:
                    result()
        except BadBundle as error:
            parts = configuration.needs(configuration.place_of("network") or "") | {*self._loaders}
            models = {each for each, _ in configuration.components() if each in parts}
            models |= {"evaluator", "network", "inferer", "preprocessing", "postprocessing"}
            if not configuration.needs(place).isdisjoint(models):
                raise
            self.notes.append(f"went on, though {error}")  # it may have looked for the bundle's own data

    def _set_up(self) -> Iterator[str]:
        """The expressions that MONAI evaluates before the evaluator starts."""
        configuration, parser = self._configuration, self._configuration.parser
        starts = [place for place, item in configuration.items() if isinstance(item, str) and _STARTS.search(item)]
        run = "run" if "run" in parser else next((each.partition("::")[0] for each in starts), "run")
        for name in ("initialize", "_evaluator_requires", run):
            entries = parser.get(name, [])
            for place in [f"{name}::{i}" for i in range(len(entries))] if isinstance(entries, list) else [name]:
                text = str(parser[place])
                needed = configuration.needs(place) - configuration.needs(configuration.place_of("network") or "")
                loads = any(_LOADS.search(str(parser.get(each))) for each in needed)
                if _STARTS.search(text):
                    break
                if name == run and not starts and not loads and needed.isdisjoint(self._loaders):
                    continue  # it may be the whole inference
                if not (self._given if loads else _HOUSEKEEPING.search(text)):
                    yield place

    def _loader(self, load_path: Any, load_dict: Mapping[str, Any], **options: Any) -> Callable[..., None]:
        """In place of `CheckpointLoader`."""

        def load(engine: Any = None) -> None:
            is_strict = options.get("strict", True) and options.get("strict_shape", True)
            for key, part in load_dict.items():
                if isinstance(part, nn.Module) and not self._given:
                    self._load_into(part, self._path(load_path), key, is_strict)

        return load

    def _load_usual(self, networks: Sequence[nn.Module]) -> None:
        """For a config that leaves the loading to its caller."""
        if len(self._loaders) > 1 or len(networks) > 1:
            raise ValueError("it loads none of its several checkpoints: name the network's with --weights")
        usual = [self._configuration.root / "models" / name for name in ("model.pt", "model.ts")]
        named = [self._configuration.parser.get_parsed_content(f"{each}::load_path") for each in self._loaders]
        path = self._path(named[0]) if named else next(filter(Path.is_file, usual), usual[0])
        self._load_into(networks[0], path, self._key())

    def _key(self) -> str | None:
        keys = self._configuration.parser.get(f"{self._loaders[0]}::load_dict") if self._loaders else None
        return next(iter(keys)) if isinstance(keys, dict) and len(keys) == 1 else None

    def _load_into(self, network: nn.Module, path: Path, key: str | None, is_strict: bool = True) -> None:
        own = network.state_dict()
        try:
            is_script = path.is_file() and model_files.holds_network(path)
            state = self._read_script(path.absolute()).state_dict() if is_script else None
            state = state or checkpoints.state_dict(path, own.keys(), key)
            if not is_strict:
                fitting = {name: each for name, each in state.items() if name in own and each.shape == own[name].shape}
                state = fitting or state
                is_strict = not fitting
            checkpoints.fit(network, state, path, "its network", is_strict)
        except ValueError as error:
            raise BadBundle(str(error)) from None
        self.files = [*(each for each in self.files if each != path.absolute()), path]

    def _path(self, name: Any) -> Path:
        return self._configuration.root / name

    def _read(self, f: Any, *_: Any, **__: Any) -> Any:
        """In place of `torch.load`."""
        self.files.append(path := self._path(f))
        try:
            return checkpoints.with_arrays(checkpoints.read(path))
        except ValueError as error:
            raise BadBundle(str(error)) from None

    def _read_script(self, f: Any, *_: Any, **__: Any) -> Any:
        """In place of `torch.jit.load`."""
        self.files.append(path := self._path(f))
        with blaming(path, "cannot load it"), open(path, "rb") as file:
            return torch_scripts.load(file)


def networks_of(configuration: Configuration) -> list[nn.Module]:
    found = configuration.part("network")
    networks = list(found) if isinstance(found, (list, tuple)) else [found]
    for network in networks:
        if not isinstance(network, nn.Module):
            raise ValueError(f"its network is a {type(network).__name__}, not a torch.nn.Module")
    return networks


def _parameters(networks: Sequence[nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
    for number, network in enumerate(networks):
        named = network.named_parameters(f"network {number + 1}" if len(networks) > 1 else "")
        yield from ((name, each) for name, each in named if not nn.parameter.is_lazy(each))
