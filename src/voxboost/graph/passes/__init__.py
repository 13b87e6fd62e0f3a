"""Rewrites of a graph, one in each file. `graph/optimiser.py` gives their order."""
