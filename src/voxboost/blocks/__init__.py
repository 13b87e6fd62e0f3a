"""Volumes larger than memory: the sliding window a block at a time, here or on a Dask cluster."""
