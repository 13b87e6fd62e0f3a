"""Values that are not computed yet, the rules that fuse them, and the tensors that stand for them meanwhile."""
