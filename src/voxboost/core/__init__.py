"""Definitions that every other layer shares."""
