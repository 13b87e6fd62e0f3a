import copy
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
import torchscript
from monai.data import MetaTensor
from monai.inferers import SlidingWindowInferer
from monai.networks import nets
from skimage.transform import resize as reference_resize
from support import distance, on_kernels
from torch import nn

import voxboost
from voxboost.bench import networks
from voxboost.core.geometry import Samples
from voxboost.ops import labels as label_operators
from voxboost.windows import blending, resizing
from voxboost.windows.tiling import Tiling


def network(classes=21):
    layers = nn.Conv3d(2, 8, 3, padding=1), nn.InstanceNorm3d(8), nn.ReLU(), nn.Dropout3d(), nn.Conv3d(8, classes, 1)
    return nn.Sequential(*layers)


@torch.no_grad()
def plain_logits(models, volume, patch, overlap, reflections=((),)):
    """Holds everything, in float64."""
    tiling = Tiling.even(volume.shape[1:], patch, overlap)
    padded, sums, weights = F.pad(volume.double(), [20] * 6), 0, 0
    for corner in torch.cartesian_prod(*map(torch.tensor, tiling.starts)).tolist():
        x = padded[(slice(None), *(slice(at + 20, at + 20 + side) for at, side in zip(corner, patch, strict=True)))][
            None
        ]
        ends = zip(corner, patch, volume.shape[1:], strict=True)
        margins = [margin for at, side, size in reversed(list(ends)) for margin in (at, size - at - side)]
        for model in models:
            for axes in reflections:
                sums += F.pad(copy.deepcopy(model).double().eval()(x.flip(axes)).flip(axes) * tiling.weights, margins)
                weights += F.pad(tiling.weights.double(), margins)
    return sums / weights


def agreement(labels, expected):
    assert labels.shape == expected.shape
    return float((labels == expected).double().mean())


@pytest.mark.parametrize("seed", range(5))
def test_labels_and_probabilities_match_the_plain_way(seed, tmp_path):
    rng = random.Random(seed)
    shape, patch, size = ([rng.randint(low, high) for _ in range(3)] for low, high in [(3, 24), (6, 12), (2, 30)])
    models = [network() for _ in range(1 + seed % 3)]
    volume = torch.randn(2, *shape)
    overlap = rng.choice([0, 0.3, 0.5])
    mirror, reflections = ((0, 2), [(), (2,), (4,), (2, 4)]) if seed == 1 else ((), [()])
    logits = F.interpolate(plain_logits(models, volume, patch, overlap, reflections), size, mode="trilinear")[0]
    calls, options = [], {"overlap": overlap, "mirror": mirror, "size": size}
    with on_kernels():
        labels = voxboost.segment(models, volume, patch, **options, progress=lambda *both: calls.append(both))
    assert labels.dtype == torch.uint8 and agreement(labels, logits.argmax(0)) > 0.999
    assert calls == [(done + 1, len(calls)) for done in range(len(calls))]
    voxboost.segment(models, volume.numpy(), patch, **options, probabilities=tmp_path / "p.npy")
    assert distance(torch.from_numpy(numpy.load(tmp_path / "p.npy")), logits.softmax(0)) < 1e-5
    assert all(model.training and type(model[0]) is nn.Conv3d for model in models)


def test_regions_one_class_and_many_classes():
    volume = torch.randn(2, 9, 20, 9)
    for classes, regions in [(3, [1, 700, 2]), (1, None), (300, None)]:
        model = network(classes)
        logits = plain_logits([model], volume, (8, 8, 8), 0.5)[0]
        expected = logits.argmax(0) if classes == 300 else torch.zeros(9, 20, 9, dtype=torch.long)
        for logit, label in zip(logits, regions or [1] * (classes == 1), strict=False):
            expected[logit > 0] = label
        assert len(expected.unique()) > 1
        assert agreement(voxboost.segment(model, volume, 8, regions=regions and numpy.array(regions)), expected) > 0.999


def test_only_features_of_the_open_slab_are_held(monkeypatch):
    slabs, made = [], blending.OpenSlab
    monkeypatch.setattr(blending, "OpenSlab", lambda *arguments: slabs.append(made(*arguments)) or slabs[-1])
    model = networks.nnunet(118, (8, 16))
    model.decoder.deep_supervision = True
    voxboost.segment(model, torch.randn(10, 12, 200), 8)
    assert [slab.sums.shape for slab in slabs] == [(8, 10, 12, 8)]


def test_a_head_that_changes_between_windows():
    class Fickle(nn.Sequential):
        def forward(self, x):
            self.kept = features = self[2](self[1](self[0](x)))
            if x.mean() > 0.03:
                return self[4](features).tanh()
            return F.conv3d(features, self[4].weight * (2 if x.mean() < -0.03 else 1), self[4].bias)

    model, volume = Fickle(*network()), torch.randn(2, 8, 8, 60)
    volume[..., :8] -= volume[..., :8].mean()
    expected = plain_logits([model], volume, (8, 8, 8), 0.5)[0].argmax(0)
    assert agreement(voxboost.segment(model, volume, 8), expected) > 0.999 and model.kept.isfinite().all()


@pytest.mark.filterwarnings("ignore")
def test_every_kind_of_model():
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x.mul_(1 if x.sum().isfinite() else 2))

    model, volume = network().eval(), torch.randn(2, 12, 9, 8)
    expected, seen = voxboost.segment(model, volume, 8), []
    hooked = copy.deepcopy(model)
    hooked[-1].register_forward_hook(lambda *_: seen.append(1))
    for other in (
        torchscript.script(model),
        torch.export.export(model, (volume[None, :, :8, :8],)),
        torch.compile(model, backend="voxboost"),
        voxboost.accelerate(copy.deepcopy(model)),
        copy.deepcopy(model).double(),
        Branching(*model),
        hooked,
    ):
        assert agreement(voxboost.segment(other, volume, 8), expected) > 0.998
    assert len(seen) == 4


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"volume": torch.full((2, 8, 8, 8), torch.nan)}, "NaN"),
        ({"volume": torch.zeros(1, 2, 8, 8, 8)}, r"not \[1, 2, 8, 8, 8\]"),
        ({"volume": "scan.nii"}, "not str"),
        ({"volume": torch.zeros(3, 8, 8, 8)}, "channels"),
        ({"patch": (8, 8)}, "patch must"),
        ({"overlap": 1}, "overlap must"),
        ({"mirror": (3,)}, "mirror must"),
        ({"regions": [1, 2]}, "2 regions, but the model gives 21"),
        ({"regions": 3}, "regions must"),
        ({"regions": numpy.array([1, 2**31])}, "regions must"),
        ({"model": nn.Conv3d(2, 3, 2)}, r"gave \[1, 3, 7, 7, 7\]"),
        ({"model": nn.Threshold(0, torch.nan)}, "NaN or infinite logits"),
        ({"model": [network(3), network(4)]}, "different numbers of classes"),
    ],
)
def test_bad_input_is_named_and_leaves_no_file(change, cause, tmp_path):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=cause):
        voxboost.segment(
            **{"model": network(), "volume": torch.randn(2, 8, 8, 8), "patch": 8, **change},
            probabilities=tmp_path / "p.npy",
        )
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("classes", [1, 7, 8, 17, 118])
def test_label_kernel_breaks_ties_as_stock_does(classes, regions):
    logits = torch.randint(-3, 2, (3, 5, 6, classes)).float()
    samples = [Samples.between(3, 6), Samples.between(5, 17, nearest=True), Samples.between(6, 3)]
    with on_kernels():
        assert torch.equal(
            label_operators.choose(logits, samples, regions), label_operators.label.definition(logits, samples, regions)
        )


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize(("old", "new"), [((9, 150, 2), (20, 67, 3)), ((1, 8, 31), (2, 8, 70))])
def test_resizing_matches_scikit_image(old, new, order):
    x = torch.randn(old)
    expected = reference_resize(x.double().numpy(), new, order, mode="edge", anti_aliasing=False)
    assert distance(resizing.resize(x, new, order), torch.from_numpy(expected)) < 1e-6


@pytest.mark.parametrize(
    "options", [{}, {"mode": "gaussian", "overlap": 0.5}, {"overlap": (0, 0.6, 0.3), "cval": -1.0, "sw_batch_size": 3}]
)
@torch.no_grad()
def test_inferer_gives_monais_logits(options):
    model = nets.BasicUNet(out_channels=14, features=(8, 8, 8, 8, 8, 8)).eval()
    x = MetaTensor(torch.randn(2, 1, 41, 27, 50), affine=torch.diag(torch.tensor([2.0, 3, 4, 1])))
    with on_kernels():
        ours = voxboost.SlidingWindowInferer((32, 32, 32), **options)(x, model)
    theirs = SlidingWindowInferer((32, 32, 32), **options)(x, model)
    assert isinstance(ours, MetaTensor) and torch.equal(ours.affine, theirs.affine) and ours.is_contiguous()
    assert distance(ours, theirs) < 1e-4 and agreement(ours.argmax(1), theirs.argmax(1)) >= 0.9999


@torch.no_grad()
def test_inferer_keeps_monte_carlo_dropout():
    model, x = network().eval(), torch.randn(1, 2, 12, 12, 12)
    model[3].train()
    assert not torch.equal(*(voxboost.SlidingWindowInferer(8)(x, model) for _ in range(2)))


def test_inferer_accelerates_a_bound_method():
    model, x = network().eval(), torch.randn(1, 2, 12, 12, 12)
    with on_kernels():
        ours = voxboost.SlidingWindowInferer(8)(x, model.forward)
    assert distance(ours, SlidingWindowInferer(8)(x, model)) < 1e-5


def test_inferer_leaves_unusual_calls_to_monai():
    class Pair(nn.Module):
        def forward(self, x):
            return x * 2, x[..., ::2, ::2, ::2]

    x = torch.randn(1, 2, 12, 12, 12)
    for model in (Pair().eval(), nn.AvgPool3d(2).eval(), network().eval(), torch.sin):
        ours, theirs = (kind(8)(x, model) for kind in (voxboost.SlidingWindowInferer, SlidingWindowInferer))
        torch.testing.assert_close(ours, theirs)
