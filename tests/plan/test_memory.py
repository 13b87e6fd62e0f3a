"""The memory planner, and the cache of plans."""

import itertools
import random

import pytest
import torch
from support import distance, on_kernels, twins, volume
from torch import nn

from voxboost import functional
from voxboost.cpu import warping
from voxboost.cpu.convolution import slabs
from voxboost.plan import allocation, cache, placement, plans, releasing
from voxboost.plan.buffers import Slot
from voxboost.plan.placement import Use

UNIT = 1 << 14


def random_uses(rng):
    """Each slot is written a part at a time and read likewise, or is used whole."""
    uses = {}
    for _ in range(rng.randint(1, 25)):
        parts, size, first = rng.choice([1, 1, 4, 7]), rng.choice([100, UNIT + 4, 3 * UNIT]), rng.randrange(40)
        length = rng.randrange(12)
        own = [Use(i * size, (i + 1) * size, first + i, first + i + length) for i in range(parts)]
        uses[Slot(parts * size)] = own
    return uses


@pytest.mark.parametrize("seed", range(40))
def test_no_byte_is_shared_while_it_is_needed_or_released_before_its_last_use(seed):
    uses = random_uses(random.Random(seed))
    offsets, size = placement.place(uses)
    placed = [use.moved(offsets[slot]) for slot in uses for use in uses[slot]]
    assert all(offset % 64 == 0 for offset in offsets.values())
    assert min(use.start for use in placed) >= 0 and max(use.stop for use in placed) <= size
    for a, b in itertools.combinations(placed, 2):
        assert a.stop <= b.start or b.stop <= a.start or a.last < b.first or b.last < a.first
    released = list(placement.finished_runs(placed, 1))
    for (number, start, stop), use in itertools.product(released, placed):
        assert use.last <= number or use.stop <= start or stop <= use.start
    assert all(any(start <= use.start < stop for _, start, stop in released) for use in placed)


def test_a_chain_of_slabs_takes_little_more_than_one_volume():
    def layer(number):
        return [Use(i * UNIT, (i + 1) * UNIT, 10 * number + i, 10 * number + 10 + min(i + 1, 9)) for i in range(10)]

    assert placement.place({Slot(10 * UNIT): layer(number) for number in range(3)})[1] == 14 * UNIT


@pytest.mark.skipif(not releasing.IS_POSSIBLE, reason="only Linux takes pages back")
@torch.no_grad()
def test_pages_that_are_handed_back_are_never_read_again(monkeypatch):
    for owner, name, value in [
        *[(plans, "LARGEST_KEPT_ARENA", 0), (releasing, "LEAST_BYTES", 1), (releasing, "LEAST_SLOT_BYTES", 1)],
        *[(allocation, "HUGE_PAGE", 4096), (slabs, "SLAB_BYTES", 40_000)],
    ]:
        monkeypatch.setattr(owner, name, value)
    block = nn.Conv3d(8, 8, 3, padding=1), nn.InstanceNorm3d(8), nn.ReLU()
    (ours, exact), x = twins(nn.Sequential(*block, nn.Tanh(), *block, *block)), torch.randn(2, 8, 60, 16, 18)
    with on_kernels() as steps:
        assert distance(ours(x), exact(x.double())) < 1e-5
    assert sum("release" in name for step in steps for name, _ in step.kernels) > 20


def test_the_oldest_plans_are_dropped(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_LAUNCHES", 20)
    for size in range(2, 60):
        x = volume(1, 8, 2, 2, size)
        assert torch.equal(functional.max_pool3d(x, 2), torch.max_pool3d(x, 2))
    assert 0 < len(cache._plans) <= 10


def test_a_lone_launch_is_planned_once_and_sets_each_runs_own_flag(monkeypatch):
    def sample(grid):
        return warping.sample(x, grid, warping.Spec(clamps=False, aligns_corners=True))

    x, (first, second, spoilt) = torch.randn(1, 2, 5, 5, 5), torch.rand(3, 1, 4, 4, 4, 3)
    spoilt[0, 1, 1, 1, 1] = torch.nan
    sample(first)
    monkeypatch.setattr(plans.Plan, "__init__", lambda *_: pytest.fail("it planned afresh"))
    assert sample(spoilt) is None
    assert distance(sample(second), nn.functional.grid_sample(x, second, align_corners=True)) < 1e-5
