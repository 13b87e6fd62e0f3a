import pytest
import torch
from support import check, is_last, on_kernels, volume

from voxboost import functional
from voxboost.core import recorder

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("values", "maxima", "indices"),
    [
        ([0, 0, NAN, 0, 0, NAN, 0, 0], [NAN], [5]),
        ([-INF] * 16, [-INF, -INF], [0, 2]),
        ([1, 3, 3, 0, 3, 3, 0, 0], [3], [1]),
    ],
)
def test_ties_and_nans(values, maxima, indices):
    with on_kernels():
        y, where = functional.max_pool3d(torch.tensor(values).float().view(1, 1, 2, 2, -1), 2, return_indices=True)
    torch.testing.assert_close(y.flatten(), torch.tensor(maxima).float(), equal_nan=True)
    assert where.flatten().tolist() == indices


def test_only_tiny_poolings_take_the_stock_path(monkeypatch):
    monkeypatch.undo()
    with recorder.recording() as records:
        for side in (4, 32):
            x = volume(2, 16, side, side, side)
            y = functional.max_pool3d(x, 2)
            assert is_last(y) and torch.equal(y, torch.max_pool3d(x, 2))
    assert [record.fallback is None for record in records] == [False, True]


def test_integers_take_the_stock_path():
    assert functional.max_pool3d(-torch.arange(1, 9).view(1, 1, 2, 2, 2), 2).item() == -1


def test_ceil_mode():
    assert check("max_pool3d", volume(1, 2, 6, 7, 5), 1, 2, ceil_mode=True).shape[2:] == (3, 4, 3)
    with on_kernels():
        y = functional.avg_pool3d(torch.ones(1, 4, 4, 4), 3, 2, 1, ceil_mode=True)
    assert y[0, 1, 1].tolist() == pytest.approx([2 / 3, 1, 1 / 2])


def test_window_without_input():
    x = torch.ones(1, 1, 1, 1, 1, requires_grad=True)
    with on_kernels():
        y = functional.max_pool3d(x, 2, 1, 1, 2)
    assert y.item() == -INF
    assert torch.autograd.grad(y, x)[0].item() == 0


def test_channels_last_stays_so():
    assert is_last(check("avg_pool3d", volume(2, 8, 4, 4, 4), 2))
    assert is_last(check("instance_norm", volume(2, 8, 4, 4, 4)))


@pytest.mark.parametrize("name", ["max_pool3d", "avg_pool3d"])
@pytest.mark.parametrize(("kernel", "stride"), [(2, 2), (5, 1), (7, 2)])
def test_volumes_of_several_slabs(name, kernel, stride):
    check(name, volume(1, 24, 70, 33, 40), kernel, stride)


def test_long_averages_stay_accurate():
    x = volume(1, 4, 96, 96, 96) * 0.01 + 0.1
    check("adaptive_avg_pool3d", x, 1, tolerance=1e-6)
    check("adaptive_avg_pool3d", x, (1, 1, 2), tolerance=1e-6)
