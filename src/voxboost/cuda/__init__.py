"""Triton kernels over dense channels-last volumes, and cuDNN's operands.

None uses atomics, so all are deterministic. Half precision is float32 from load to store.
"""
