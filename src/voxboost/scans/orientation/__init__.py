"""Chooses the orientation to give a model its scans in. One that records none is sure of itself only in the right one."""
