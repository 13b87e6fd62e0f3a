"""`shard`: a module that takes and returns DTensors."""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from voxboost.core import ledger, torch_graphs
from voxboost.core.geometry import dense_strides
from voxboost.core.stand_in import StandIn
from voxboost.core.trees import map_tensors, tensors_in
from voxboost.distributed import layers  # noqa: F401  # for its handlers
from voxboost.distributed.team import Team
from voxboost.distributed.volume import Sharded
from voxboost.eager import watching
from voxboost.modules import entrance as modules
from voxboost.ops import conversions
from voxboost.pending import borrowing


def shard(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    """A module to call in the model's place, on every rank, with volumes as DTensors.

    It shares the model's parameters and buffers, which all ranks take from the first. After a backward
    pass, every rank has the whole gradient of each parameter.

    Args:
        mesh: Its dimensions are named from "batch", "depth", "height" and "width". Unnamed ones are the last three.
    """
    if not isinstance(model, nn.Module) or isinstance(model, (torch.jit.ScriptModule, StandIn)):
        raise TypeError(f"shard takes a torch.nn.Module whose code is Python, not {type(model).__name__}")
    team, state = Team(mesh), [*model.parameters(), *model.buffers()]
    team.agree(
        "the model", f"{len(state)} tensors of {[(*each.shape, each.dtype, each.requires_grad) for each in state]}"
    )
    for tensor in state:
        tensor.data.copy_(team.from_first(tensor))
    settings = modules.settings_of(model)
    if settings.precision == "half":
        ledger.warn("computes a sharded model in float32, whatever precision it was accelerated with")
    modules.leave(model)  # sharded operators call the kernels themselves
    return _ShardedModule(model, team, settings.winograd)


def distributed(local: torch.Tensor, shape: torch.Size, team: Team) -> DTensor:
    placements = [Shard(dimension) for dimension in team.dimensions]
    return DTensor.from_local(
        local, team.mesh, placements, run_check=False, shape=shape, stride=dense_strides(shape, True)
    )


class _ShardedModule(StandIn):
    def __init__(self, model: nn.Module, team: Team, winograd: bool) -> None:
        super().__init__(model)
        self._team, self._winograd = team, winograd

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = torch_graphs.flatten((args, kwargs))
        given = tensors_in(leaves)
        facts = [(list(each.shape), each.dtype, each.requires_grad) for each in given]
        state = f"training={self.original.training} and gradients={torch.is_grad_enabled()}"
        self._team.agree("the input", f"{facts}, {state}", self._problem(given))
        self._team.pending, self._team.taken_over = None, []
        args, kwargs = torch_graphs.unflatten([self._enter(each) for each in leaves], structure)
        device = self._team.device
        seed = int(self._team.from_first(torch.randint(2**62, (1,)).to(device)))
        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # so that plain tensors stay alike
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.manual_seed(seed)
            try:
                return map_tensors(self._leave, self.original(*args, **kwargs))
            finally:
                borrowing.stop()

    def _problem(self, given: list[torch.Tensor]) -> str | None:
        volumes = [each for each in given if each.dim() == 5]
        if not volumes or not all(
            isinstance(each, DTensor) and each.device_mesh == self._team.mesh for each in volumes
        ):
            return "a sharded model takes [N, C, D, H, W] as a DTensor on its mesh: see voxboost.distributed.load"
        for volume in (each for each in volumes if isinstance(each, DTensor)):
            own, expected = list(volume.to_local().shape), list(map(len, self._team.box(volume.shape)))
            if list(volume.placements) == list(map(Shard, self._team.dimensions)) and own != expected:
                return f"this rank's part of {list(volume.shape)} must be {expected}, but is {own}"
        return None

    def _enter(self, value: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        if value.dim() != 5 or not watching.is_torch_supported():  # then every rank runs all of it, on stock
            return value.full_tensor()
        local = value.redistribute(self._team.mesh, list(map(Shard, self._team.dimensions))).to_local()
        return Sharded.make(local, value.shape, local, self._team, self._winograd and not self._team.reads_ties)

    def _leave(self, result: torch.Tensor) -> DTensor:
        if isinstance(result, Sharded):
            return distributed(conversions.contiguous(result.local), result.shape, self._team)
        mesh = self._team.mesh
        whole = DTensor.from_local(result, mesh, [Replicate()] * mesh.ndim, run_check=False)
        if result.dim() == 5 and not watching.is_torch_supported():
            return whole.redistribute(mesh, list(map(Shard, self._team.dimensions)))
        return whole
