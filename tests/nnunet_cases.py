"""A tiny CT dataset for nnU-Net to plan, and a predictor that needs no files."""

import numpy
import torch
from torch import nn

from voxboost.bench import nnunet_folders as folders


def ct_case(number):
    voxels = folders.phantom((24, 20, 16), number)
    return [voxels], numpy.digitize(voxels, numpy.linspace(-400, 400, 39))


def narrow(plans):
    arguments = plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"]
    arguments["features_per_stage"] = [8] * arguments["n_stages"]


def initialise(predictor, folds=1, rank=3):
    """With a network of two convolutions and 11 classes, whose weights are the same every time."""
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": [8] * rank,
        "spacing": [1.0] * rank,
        "normalization_schemes": ["ZScoreNormalization"],
        "use_mask_for_norm": [False],
        "architecture": {},
    }
    for kind, order in [("data", 3), ("seg", 1), ("probabilities", 1)]:
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        options = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration[f"resampling_fn_{kind}_kwargs"] = options
    plans = PlansManager(
        {
            "transpose_forward": [0, 1, 2],
            "transpose_backward": [0, 1, 2],
            "image_reader_writer": "NibabelIO",
            "label_manager": "LabelManager",
            "foreground_intensity_properties_per_channel": {"0": {}},
            "configurations": {"tiny": configuration},
        }
    )
    labels = {"background": 0, **{f"organ {i}": i for i in range(1, 11)}}
    dataset = {"channel_names": {"0": "MRI"}, "labels": labels, "file_ending": ".nii.gz"}
    convolution = getattr(nn, f"Conv{rank}d")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(1)
        layers = [(convolution(1, 4, 3, padding=1), nn.LeakyReLU(), convolution(4, 11, 1)) for _ in range(folds + 1)]
    network, *trained = (nn.Sequential(*each) for each in layers)
    states = [each.state_dict() for each in trained]
    predictor.manual_initialization(network, plans, plans.get_configuration("tiny"), states, dataset, "", (0, 1))
