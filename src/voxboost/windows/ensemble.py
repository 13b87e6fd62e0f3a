"""Networks whose logits are averaged."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from voxboost.core import devices, kinds, torch_graphs
from voxboost.core.geometry import viewed
from voxboost.core.settings import Settings
from voxboost.eager import watching
from voxboost.graph import entrance as graphs
from voxboost.modules import entrance as modules
from voxboost.ops import autocast
from voxboost.ops.convolution import conv3d
from voxboost.ops.convolution_nodes import CONVOLVE
from voxboost.ops.gpu.heads import HEAD
from voxboost.ops.gpu.networks import Network
from voxboost.pending import computing, placeholders
from voxboost.pending.lazy import Lazy
from voxboost.windows import replay, tiling
from voxboost.windows.folds import Folds

_LOUD = 1000  # far beyond a normalised scan's values, and within float16's
_ROUNDING = 0.01  # by which probabilities in 16 bits, or their sum, may miss 1


class NotSegmentation(ValueError):
    """The model's result is not a value for each voxel."""

    def __init__(self, message: str, result: Any) -> None:
        super().__init__(message)
        self.result = result


class SavedInTraining(ValueError):
    pass


class _Head(NamedTuple):
    weight: torch.Tensor  # [classes, features]
    bias: torch.Tensor


class Pass(NamedTuple):
    """One member's run on one reflection of a patch."""

    member: int
    axes: tuple[int, ...]


class Ensemble:
    """Gives features to blend, from which `logits` makes logits.

    A final 1×1×1 convolution is linear, so its inputs are blended where they are fewer than the classes. It is still
    pending when the model returns, and then never runs.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        shape: Sequence[int],
        settings: Settings | None = None,
        strict_dtype: torch.dtype | None = None,
        *,
        folds: Folds | None = None,
        replays: replay.Replays | None = None,
        may_give_probabilities: bool = False,
        has_regions: bool = False,
    ) -> None:
        """The models are in evaluation mode. With `strict_dtype` they get just that, and may give only logits.

        `shape` is their input's, without the batch. If it is an image's, a patch is a batch of slices. With `folds`
        there is one model, and the members are those weights. `replays` may be an earlier ensemble's of these models.
        With `may_give_probabilities`, nothing says whether they end in an activation, so their first results decide.
        Probabilities add up to 1, unless there is one class or each is a region.
        """
        self._may_give_probabilities, self._has_regions = may_give_probabilities, has_regions
        self._gives_probabilities: dict[int, bool] = {}  # by member
        self._keeps_next, self._kept = False, deque[tuple[torch.Tensor, Pass, tuple[int, torch.Tensor]]](maxlen=2)
        self._only_logits, self._takes_slices = strict_dtype is not None, len(shape) == 3
        readied = [ready(model, settings) for model in models]
        self._models = [(model, settings_of(model, settings)) for model in readied]
        first = next(
            (each for each in kinds.weights(graphs.leave(models[0])) if each.is_floating_point()), torch.empty(0)
        )
        self.device, self._dtype = first.device, strict_dtype or first.dtype
        self.margin: Sequence[int] = (0, 0, 0)  # that valid padding takes off each side of a patch
        self.feature_count = self._classes = self._head_width = 0
        self._heads: dict[int, _Head] = {}
        if any(graphs.accepts(each) and each.was_saved_in_training() for each, _ in self._models):
            raise SavedInTraining(
                "the model was saved in training mode, so its labels would be unreliable: call .eval() first"
            )
        self._folds, self._replays = folds, replays or replay.Replays()
        self._size = len(folds or models)
        self._networks = [self._network_for(*each) for each in enumerate(readied)]

    def _network_for(self, number: int, model: nn.Module) -> Network | None:
        if not devices.is_cuda(self.device):
            return None
        return self._replays.network(number) if replay.is_fixed(model) else Network(in_window=True)

    def turns(self, mirror: Sequence[int], windows: int) -> list[list[Pass]]:
        """The passes of each window, for a sweep that is about to begin.

        Those in one list can run together. Between lists weights are loaded, so each should cover many windows.
        """
        reflections = tiling.reflections(mirror)
        self._replays.expect(windows * len(reflections) * self._size // len(self._models))
        turns = [[Pass(member, axes) for axes in reflections] for member in range(self._size)]
        return turns if self._folds else [list(itertools.chain(*turns))]

    def features(self, patch: torch.Tensor, one: Pass) -> tuple[int, torch.Tensor]:
        """The number of its first feature, and [D, H, W, features], which last until the next call."""
        for place, (known, its_pass, result) in enumerate(self._kept):
            if its_pass == one and torch.equal(known, patch):
                del self._kept[place]
                return result
        given, self._keeps_next = patch.clone() if self._keeps_next else None, False
        is_first = self._may_give_probabilities and one.member not in self._gives_probabilities
        first, y = (self._first_features if is_first else self._features)(patch, one)
        if given is not None:
            self._kept.append((given, one, (first, y.clone())))
        return first, y

    @torch.no_grad()
    def result_size(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Of the first model, for an input of another `shape`. Little is computed, since no value is read."""
        (model, settings), x = self._models[0], torch.zeros(1, *shape, dtype=self._dtype, device=self.device)
        if torch_graphs.is_compiled(model):
            return _size_of(model(x))
        return watching.call(model, (x,), {}, settings, _size_of, model=model)

    def keep_next(self) -> None:
        """For a pass that is likely to be asked for once more."""
        self._keeps_next = True

    @property
    def gives_probabilities(self) -> bool:
        """In place of logits. It is known once a patch has been run."""
        return any(self._gives_probabilities.values())

    def assume(self, gives_probabilities: bool) -> None:
        """What another ensemble of these models has found, so that all parts of one volume are read alike."""
        self._gives_probabilities = dict.fromkeys(range(self._size), gives_probabilities)

    def _first_features(self, patch: torch.Tensor, one: Pass) -> tuple[int, torch.Tensor]:
        """Logits may lie between 0 and 1 by chance, but not also for loud noise."""
        shape, device = patch.shape, patch.device
        first, y = self._features(patch.clone(), one)
        is_bounded = not self._head_width and self._are_probabilities(y)
        if is_bounded or _are_labels(y):
            noise = torch.randn(shape, generator=torch.Generator().manual_seed(0)).mul_(_LOUD).to(device)
            may_be_labels = y.shape[-1] == 1 and _are_whole(y)
            loud = self._features(noise, one)[1].nan_to_num(0)
            if may_be_labels and _are_whole(loud) and (not is_bounded or _are_labels(loud)):
                raise ValueError("the model gives labels, which cannot be blended: it must end before its argmax")
            is_bounded = is_bounded and is_within_unit(loud)
            first, y = self._features(patch, one)
        if any(other != is_bounded for other in self._gives_probabilities.values()):
            raise ValueError("some of the models give probabilities and others logits, so they cannot be averaged")
        self._gives_probabilities[one.member] = is_bounded
        return first, y

    def _are_probabilities(self, y: torch.Tensor) -> bool:
        if not is_within_unit(y):
            return False
        return self._has_regions or y.shape[-1] == 1 or bool((y.float().sum(-1) - 1).abs().max() < _ROUNDING)

    def _features(self, patch: torch.Tensor, one: Pass) -> tuple[int, torch.Tensor]:
        axes = [axis + self._takes_slices for axis in one.axes]
        x = (patch.flip([axis + 1 for axis in axes]) if axes else patch).to(self._dtype)
        x = (x.transpose(0, 1) if self._takes_slices else x[None]).contiguous()
        if self._folds and self._folds.load(one.member):
            self._replays.note_new_weights()
        model = 0 if self._folds else one.member
        run = functools.partial(self._run, model, one.member)
        if (network := self._networks[model]) and network.is_fixed:
            mode = torch.is_inference_mode_enabled(), autocast.dtype(self.device.type)
            result = self._replays.run(model, mode, run, x)
        else:
            result = run(x, None)
        first, y = self._placed(one.member, result)
        y = y.movedim(1, -1).squeeze(2 if self._takes_slices else 0)
        return first, y.flip(axes) if axes else y

    def _placed(self, member: int, result: replay.Result) -> tuple[int, torch.Tensor]:
        """Each member's head has features of its own, and logits come after them all."""
        y, width = result.values, self._head_width
        if result.is_headless:
            self.feature_count = max(self.feature_count, self._size * width)
            return member * width, y
        self.feature_count = self._size * width + y.shape[1]
        # Where a model has not ended in its usual head, its logits are blended beside the features, less that bias.
        return self._size * width, y - self._heads[member].bias[:, None, None, None] if width else y

    def drop_graphs(self) -> bool:
        """Gives whether that has freed any memory."""
        return self._replays.stop()

    @property
    def weight_bytes(self) -> int:
        """Of one member."""
        return sum(each.numel() * each.element_size() for each in kinds.weights(graphs.leave(self._models[0][0])))

    @property
    def is_half(self) -> bool:
        return any(settings.precision == "half" for _, settings in self._models)

    @torch.no_grad()
    def _run(self, number: int, member: int, x: torch.Tensor, is_headless: bool | None) -> replay.Result:
        (model, settings), network = self._models[number], self._networks[number]
        finish = functools.partial(self._to_blend, member, x.shape, is_headless)
        with self._as_on_cuda(settings) if network else contextlib.nullcontext():
            if torch_graphs.is_compiled(model):  # it is its compiler's
                with watching.unwatched():
                    return finish(model(x))
            return watching.call(model, (x,), {}, settings, finish, model=model, network=network)

    @contextlib.contextmanager
    def _as_on_cuda(self, settings: Settings) -> Iterator[None]:
        """A patch never changes its shape, so cuDNN's search pays. Under MONAI, both choices stay the user's."""
        with contextlib.ExitStack() as stack:
            if not self._only_logits:
                stack.enter_context(devices.cudnn_searching())
                if settings.precision == "half":
                    stack.enter_context(torch.autocast(self.device.type, torch.float16))
            stack.enter_context(autocast.without_cast_cache())
            yield

    def _to_blend(self, member: int, shape: Sequence[int], is_headless: bool | None, result: Any) -> replay.Result:
        """The logits, or the head's input. Deep supervision's other results die here, and are never computed."""
        size = [side - 2 * each for side, each in zip(shape[2:], self.margin[self._takes_slices :], strict=True)]
        y = _first_volume(result, (*shape[:2], *size), self._only_logits)
        y = y if y.dim() == 5 else viewed(y, 5)
        cell = placeholders.cell_of(y)
        if not (cell and cell.is_whole(y)):
            placeholders.reveal([y])
        value = cell.value if cell and placeholders.cell_of(y) else Lazy.of(y.as_subclass(torch.Tensor))
        head = _head_of(value)
        if is_headless is None:
            is_headless = self._has_its_head(member, head, y.shape[1])
        is_headless = is_headless and head is not None
        value = value.inputs[0] if is_headless else value
        value.is_pinned = True  # against whatever the model has kept
        return replay.Result(is_headless, computing.compute(value))

    def _has_its_head(self, member: int, head: _Head | None, classes: int) -> bool:
        if not self._classes:  # the first result decides
            pays = head is not None and self._size * head.weight.shape[1] < classes
            self._classes, self._head_width = classes, head.weight.shape[1] if head and pays else 0
        if classes != self._classes:
            raise ValueError(f"the models give different numbers of classes: {self._classes} and {classes}")
        if head is None or head.weight.shape[1] != self._head_width:
            zeros = torch.zeros(classes, self._head_width + 1, device=self.device)
            self._heads.setdefault(member, _Head(zeros[:, 1:], zeros[:, 0]))
            return False
        known = self._heads.setdefault(member, _Head(*map(torch.clone, head)))  # the next fold may overwrite it
        return all(map(torch.equal, head, known))

    @property
    def heads_summary(self) -> tuple[float, ...] | None:
        """Processes that add up their features must agree on it. None before the first window."""
        return tuple(float(part.double().sum()) for head in self._heads.values() for part in head) or None

    def logits(self, features: torch.Tensor) -> torch.Tensor:
        if not (width := self._size * self._head_width):
            return features
        weights, biases = zip(*self._heads.values(), strict=True)
        weight, bias = torch.cat(weights, 1).to(features.device), torch.stack(biases).mean(0).to(features.device)
        with devices.without_autocast(features.device):
            if not devices.is_gpu(features.device):
                volume = features[None, ..., :width].permute(0, 4, 1, 2, 3)
                logits = conv3d(volume, weight[..., None, None, None], bias)[0].permute(1, 2, 3, 0)
            else:  # where a convolution would round to TF32
                logits = nn.functional.linear(features[..., :width], weight, bias)
        return logits.add_(features[..., width:]) if features.shape[-1] > width else logits


def is_within_unit(values: torch.Tensor) -> bool:
    return bool(values.amin() >= -_ROUNDING and values.amax() <= 1 + _ROUNDING)


def _are_whole(values: torch.Tensor) -> bool:
    return bool(values.amin() >= 0 and not values.float().frac().any())


def _are_labels(values: torch.Tensor) -> bool:
    """Of more than one structure. A mask does as probabilities."""
    return values.shape[-1] == 1 and _are_whole(values) and bool(values.amax() > 1)


def ready(model: Any, settings: Settings | None = None) -> Any:
    """What to call in a session in the model's place."""
    is_raw = graphs.accepts(model) and not isinstance(model, graphs.OptimisedModule)
    return graphs.enter(model, settings or Settings()) if is_raw else model


def settings_of(model: nn.Module, otherwise: Settings | None = None) -> Settings:
    return model.settings if isinstance(model, graphs.OptimisedModule) else modules.settings_of(model, otherwise)


def _head_of(value: Lazy) -> _Head | None:
    """A copy, since the next fold's weights may replace these."""
    if not (value.primitive in (CONVOLVE, HEAD) and value.attributes.geometry.is_pointwise):
        return None
    weight, bias = (each and each.values().to(torch.float32, copy=True) for each in value.inputs[1:])
    return _Head(weight.flatten(1), weight.new_zeros(len(weight)) if bias is None else bias)


def _size_of(result: Any) -> tuple[int, ...]:
    return tuple(torch_graphs.first_leaf(result).shape[2:])


def _first_volume(result: Any, shape: Sequence[int], alone: bool) -> torch.Tensor:
    """Deep supervision puts the finest result first."""
    y = result if alone else torch_graphs.first_leaf(result)
    if (
        not isinstance(y, torch.Tensor)
        or (alone and not y.is_floating_point())
        or y.shape[2:] != shape[2:]
        or len(y) != shape[0]
    ):
        found = list(y.shape) if isinstance(y, torch.Tensor) else type(y).__name__
        raise NotSegmentation(
            f"the model must give logits [{shape[0]}, classes, {str(list(shape[2:]))[1:]}, but gave {found}", result
        )
    return y
