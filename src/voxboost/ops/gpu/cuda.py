"""Importing it enters every CUDA kernel in the table."""

from voxboost.ops.gpu import convolution, labels, norms, pooling  # noqa: F401
