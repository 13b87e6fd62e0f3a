"""Runs graphs from `torch.compile`, `torch.export` and TorchScript in a session."""
