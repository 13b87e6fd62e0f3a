"""Switches voxboost on in programs that know nothing of it: `voxboost run` and `voxboost.enable`."""
