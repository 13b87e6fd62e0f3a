"""Gives a model's modules their way into a session."""
