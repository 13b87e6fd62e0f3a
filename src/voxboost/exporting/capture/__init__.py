"""Turns one forward pass into a graph in which every node has a kernel."""
