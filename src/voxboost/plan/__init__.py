"""A plan is a list of launches on buffers that have no memory yet. It is made once, and run on any tensors that fit."""
