"""What stock rejects, we reject alike, and no kernel sees it."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from support import volume

from voxboost import functional
from voxboost.cpu import self_test
from voxboost.plan.kernel import Kernel

X, W, ONES = volume(2, 4, 5, 5, 5), torch.randn(6, 4, 3, 3, 3), torch.ones(4)
BAD_CALLS = [
    ("conv3d", X[..., :2], W),
    ("conv3d", X[:, :3], W),
    ("conv3d", X[0, 0], W),
    ("conv3d", X, W[0]),
    ("conv3d", X, W.double()),
    ("conv3d", X, W.bfloat16()),
    ("conv3d", X, W, ONES),
    ("conv3d", X, W, torch.ones(6).double()),
    ("conv3d", X, W, None, 0),
    ("conv3d", X, W, None, 1.0),
    ("conv3d", X, W, None, (1, 1)),
    ("conv3d", X, W, None, 1, -1),
    ("conv3d", X, W, None, 2, "same"),
    ("conv3d", X, W, None, 1, "full"),
    ("conv3d", X, W, None, 1, 0, 3),
    ("conv3d", X, W, None, 1, 0, 1, 0),
    ("conv3d", X, W, None, 1, 0, 1, 4),
    ("conv3d", X, None),
    ("conv3d", X.numpy(), W),
    ("conv3d", None, W),
    ("conv_transpose3d", X, W),
    ("conv_transpose3d", X, W[:4], None, 2, 0, 2),
    ("conv_transpose3d", X, W[:4], None, 1, 4),
    ("conv_transpose3d", X, W[:4], None, 1, "valid"),
    ("max_pool3d", X, 2, 2, 2),
    ("max_pool3d", X, 2, 2**40),
    ("max_pool3d", X, 6),
    ("max_pool3d", X, 0),
    ("max_pool3d", X, (2, 2)),
    ("max_pool3d", X, 2, 0),
    ("max_pool3d", X, 2, 1, 0, 0),
    ("max_pool3d", X[:, :0], 2),
    ("avg_pool3d", X, 2, 2, 2),
    ("avg_pool3d", X, 6, 1, 1),
    ("avg_pool3d", X, 2, 2**40),
    ("avg_pool3d", X, 2, 2, 0, False, True, 0),
    ("adaptive_avg_pool3d", X, (2, 2)),
    ("adaptive_avg_pool3d", X, -1),
    ("adaptive_max_pool3d", X, (2, 2)),
    ("batch_norm", X, None, None),
    ("batch_norm", X, ONES[:3], ONES[:3]),
    ("batch_norm", X, ONES, None, None, None, True),
    ("batch_norm", X, ONES, ONES, ONES.double()),
    ("batch_norm", X[:1, :, :1, :1, :1], None, None, None, None, True),
    ("instance_norm", X, None, None, ONES[:3]),
    ("instance_norm", X, None, None, None, None, False),
    ("group_norm", X, 3),
    ("group_norm", X, 2, ONES[:3]),
    ("group_norm", X, 2, ONES.bfloat16()),
    ("interpolate", X),
    ("interpolate", X, 4, 2.0),
    ("interpolate", X, (4, 4)),
    ("interpolate", X, 0),
    ("interpolate", X, None, 0.1),
    ("interpolate", X, 4, None, "nearest", True),
    ("interpolate", X, 4, None, "bilinear"),
    ("interpolate", X, 4, None, "trilinear", None, True),
    ("interpolate", X, 4, None, "trilinear", None, None, True),
]


@pytest.mark.parametrize("call", BAD_CALLS, ids=[f"{i}-{call[0]}" for i, call in enumerate(BAD_CALLS)])
def test_bad_arguments(call, monkeypatch):
    name, *arguments = call
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError)) as stock:
        getattr(F, name)(*arguments)
    assert self_test.failure() is None
    monkeypatch.setattr(Kernel, "__call__", lambda *_, **__: pytest.fail("a kernel ran"))
    with pytest.raises(stock.type):
        getattr(functional, name)(*arguments)


def test_small_input_error_gives_both_sizes():
    with pytest.raises(RuntimeError, match=r"5 x 5 x 2.*3 x 3 x 3"):
        functional.conv3d(X[..., :2], W)


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm", "group_norm", "interpolate", "adaptive_avg_pool3d"])
def test_signatures_match(name):
    def parameters(module):
        return [(p.name, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]

    assert parameters(functional) == parameters(F)
