"""Watches the calls that a model makes, and runs those of the operator table on our kernels."""
