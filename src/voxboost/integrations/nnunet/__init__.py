"""nnU-Net v2: its results folders, read without it, and its predictor."""
