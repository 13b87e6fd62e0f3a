"""Finds the orientation that a model was trained in, by how sure it is in each."""
