"""Runs a list of launches in one native loop, on one team of threads. It imports no torch."""
