"""Sets of weights that take turns in one network, so that a GPU holds only one of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn


class Folds:
    def __init__(self, network: nn.Module, states: Sequence[Mapping[str, Any]]) -> None:
        own = network.state_dict(keep_vars=True)
        # A state that was taken from this very network would be overwritten by the others.
        places = {each.data_ptr() for each in own.values() if isinstance(each, torch.Tensor)}
        self._network, self._states = network, [_apart_from(places, state) for state in states]
        self._names = {id(tensor): name for name, tensor in own.items()}.values()  # nnU-Net's have several each
        self._loaded: int | None = None
        self._checked: set[int] = set()

    def __len__(self) -> int:
        return len(self._states)

    def load(self, number: int) -> bool:
        """Gives whether that fold was not loaded already."""
        if number == self._loaded:
            return False
        self._loaded, state = None, self._states[number]
        if number in self._checked and all(name in state for name in self._names):
            self._network.load_state_dict({name: state[name] for name in self._names}, strict=False)
        else:
            self._network.load_state_dict(state)
        self._checked.add(number)
        self._loaded = number
        return True


def _apart_from(places: set[int], state: Mapping[str, Any]) -> Mapping[str, Any]:
    shared = [name for name, each in state.items() if isinstance(each, torch.Tensor) and each.data_ptr() in places]
    return {**state, **{name: state[name].to("cpu", copy=True) for name in shared}} if shared else state
