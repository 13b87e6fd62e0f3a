"""A replayed graph runs no Python, so a model with a hook of any kind must not be replayed."""

import pytest
from torch import nn

from voxboost.windows import replay

REGISTRARS = {
    "own": lambda model: model[0].register_forward_hook,
    "own, before": lambda model: model[0].register_forward_pre_hook,
    "global": lambda _: nn.modules.module.register_module_forward_hook,
    "global, before": lambda _: nn.modules.module.register_module_forward_pre_hook,
}


@pytest.mark.parametrize("kind", REGISTRARS)
def test_a_hook_forbids_replays(kind):
    model = nn.Sequential(nn.Conv3d(1, 2, 1)).eval()
    with REGISTRARS[kind](model)(lambda *_: None):
        assert not replay.is_fixed(model)
    assert replay.is_fixed(model) and not replay.is_fixed(model.train())
