"""Layers and networks, timed beside their peers."""
