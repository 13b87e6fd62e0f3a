"""From models to a library's files: trace, plan, compile, check, write."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from voxboost.core import kinds
from voxboost.core.messages import cause, counted
from voxboost.core.settings import Settings
from voxboost.eager import watching
from voxboost.exporting import checking, sources
from voxboost.exporting.capture import tracing
from voxboost.exporting.library import objects
from voxboost.exporting.library.contents import Contents, Tables, Window
from voxboost.exporting.networks import Network
from voxboost.exporting.sources import Description
from voxboost.exporting.targets import Target
from voxboost.exporting.writing import Paths
from voxboost.graph import entrance as graphs
from voxboost.windows import ensemble, labelling
from voxboost.windows.evaluation import evaluating

_LARGEST_LABEL = 2**16 - 1


class Request(NamedTuple):
    models: Sequence[nn.Module]  # whose results are averaged
    example: torch.Tensor  # contiguous float32
    paths: Paths
    target: Target
    settings: Settings
    description: Description
    label_names: Mapping[int, str]
    overlap: float
    mirror: Sequence[int]  # among a volume's three axes
    regions: Sequence[int] | None
    needs_window: bool  # an option has been given that only the sliding window uses
    may_give_probabilities: bool = True


class Exported(NamedTuple):
    """What `export` has written."""

    header: Path
    archive: Path
    example: Path
    error: float  # the largest difference from the model's result, as a share of that result's largest value
    has_run: bool  # the library itself gave that figure. For another target, this machine's kernels did.
    weight_bytes: int


def make(request: Request, warn: Callable[[str], None], tell: Callable[[str], None] = lambda stage: None) -> Exported:
    x = request.example
    with _as_for_inference(request.models):
        tell("Tracing the model")
        contents, description, expected = _contents(request, warn)
        tell("Compiling")
        tables = Tables(contents)
        members = objects.compile_all(contents, tables)
        tell("Checking the result")
        error = checking.error_of(contents, members, x, expected, each_set=True)
        # The example may be blank, and then shows little.
        with _blaming_the_model(x):
            expected = checking.stock_result(request.models, noise := _noise(x, seed=2))
        if expected.isfinite().all():
            error = max(error, checking.error_of(contents, members, noise, expected, each_set=False))
    request.paths.write(sources.header(contents, description), members, sources.example(contents))
    return Exported(*request.paths, error, contents.target.is_here, tables.weight_bytes)


def _noise(like: torch.Tensor, seed: int) -> torch.Tensor:
    return torch.randn(like.shape, dtype=like.dtype, generator=torch.Generator().manual_seed(seed))


@contextlib.contextmanager
def _as_for_inference(models: Sequence[nn.Module]) -> Iterator[None]:
    if failure := watching.torch_failure():
        raise ValueError(f"cannot export with this torch: {failure}")
    for weight in (each for model in models for each in kinds.weights(graphs.leave(model))):
        if nn.parameter.is_lazy(weight):
            raise ValueError("the model has lazy layers that have not run yet")
        if not weight.is_cpu or (weight.is_floating_point() and weight.dtype != torch.float32):
            raise ValueError(f"the model has weights in {weight.dtype} on {weight.device}: call .cpu().float() first")
    with watching.unwatched(), torch.autocast("cpu", enabled=False), evaluating(list(map(graphs.leave, models))):
        yield


@contextlib.contextmanager
def _blaming_the_model(x: torch.Tensor) -> Iterator[None]:
    try:
        yield
    except tracing.Unsupported:
        raise
    except Exception as error:
        raise ValueError(f"the model fails on {list(x.shape)}: {cause(error)}") from error


def _contents(request: Request, warn: Callable[[str], None]) -> tuple[Contents, Description, torch.Tensor]:
    """With stock's result for the example."""
    x, description = request.example, request.description
    noise = _noise(x, seed=1)  # not what is checked, so that a value that has wrongly become a constant shows
    with _blaming_the_model(x):
        traces = [tracing.trace(model, noise, request.settings) for model in request.models]
        expected = checking.stock_result(request.models, x)
    if not expected.isfinite().all():
        raise ValueError("the model gives NaN or infinite values for the example, so the library could not be checked")
    if others := traces[0].other_results:
        note = f"The library gives only the model's first result, and leaves out {counted(others, 'other')}."
        warn(note)
        description = description._replace(notes=[*description.notes, note])
    why_not = description.why_no_window or _why_no_window(x.shape, expected.shape)
    if why_not and request.needs_window:
        raise ValueError(f"overlap, mirror and regions are for whole volumes, which it cannot label: {why_not}")
    contents = Contents(
        request.paths.header.stem,
        request.target,
        request.settings.precision,
        tuple(x.shape),
        tuple(expected.shape),
        list(map(Network.of, traces)),
        None if why_not else _window(request, expected.shape[1]),
        request.label_names,
    )
    return contents, description._replace(why_no_window=why_not), expected


def _why_no_window(given: Sequence[int], result: Sequence[int]) -> str:
    if len(given) not in (4, 5) or (given[:1], given[2:]) != (result[:1], result[2:]):
        return "the model does not give classes for each voxel of its input"
    if len(given) == 5 and given[0] > 1:
        return "it was exported for a batch of several volumes"
    return f"labels end at {_LARGEST_LABEL}" if result[1] > _LARGEST_LABEL + 1 else ""


def _window(request: Request, classes: int) -> Window:
    regions, x = labelling.checked_regions(request.regions, classes), request.example
    if regions and max(regions) > _LARGEST_LABEL:
        raise ValueError(f"the library's labels end at {_LARGEST_LABEL}, so a region cannot be {max(regions)}")
    if x.dim() == 4 and 0 in request.mirror:
        raise ValueError("a 2D network can be mirrored only along the axes 1 and 2")
    gives_probabilities = False
    if regions and request.may_give_probabilities:  # the largest class is the same either way
        networks = ensemble.Ensemble(request.models, x.shape[1:], may_give_probabilities=True, has_regions=True)
        for member in range(len(request.models)):
            networks.features((x[0] if x.dim() == 5 else x.transpose(0, 1)).clone(), ensemble.Pass(member, ()))
        gives_probabilities = networks.gives_probabilities
    return Window(request.overlap, request.mirror, regions, gives_probabilities)
