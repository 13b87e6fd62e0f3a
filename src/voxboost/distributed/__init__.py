"""One volume across several processes, with the answer that one process would give."""

from voxboost.distributed.entrance import shard
from voxboost.distributed.loading import load

__all__ = ["load", "shard"]
