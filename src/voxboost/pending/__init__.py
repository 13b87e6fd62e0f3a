"""Values that are not computed yet, the tensors that stand for them meanwhile, and their autograd."""
