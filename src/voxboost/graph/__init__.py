"""The entrance that rewrites graphs from `torch.compile`, `torch.export` and TorchScript."""
