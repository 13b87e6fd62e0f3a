"""`torch.jit`'s functions, which torch 2.16 keeps only under private names. A test that needs a missing one skips.

`torch.jit` itself is left as it is, so that the package is tested on the torch that its users have.
"""

import pytest

from voxboost.core.torch_bindings import optional


def _function(module, name):
    def skip(*_, **__):
        pytest.skip(f"this torch has no torch.jit.{name}")

    return optional(f"jit.{name}") or optional(f"jit.{module}.{name}", skip)


script = _function("_script", "script")
trace = _function("_trace", "trace")
save = _function("_serialization", "save")
load = _function("_serialization", "load")
freeze = _function("_freeze", "freeze")
optimize_for_inference = _function("_freeze", "optimize_for_inference")
