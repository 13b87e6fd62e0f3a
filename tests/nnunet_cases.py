"""A tiny CT dataset for nnU-Net to plan."""

import numpy

from voxboost.bench import nnunet_folders as folders


def ct_case(number):
    voxels = folders.phantom((24, 20, 16), number)
    return [voxels], numpy.digitize(voxels, numpy.linspace(-400, 400, 39))


def narrow(plans):
    arguments = plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"]
    arguments["features_per_stage"] = [8] * arguments["n_stages"]
