"""Whether the installed nnU-Net and MONAI would be accelerated, by the checks that their seams make at first use."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import io
import warnings
from collections.abc import Callable

from voxboost.core.messages import cause
from voxboost.launch import switch


def of_tools() -> dict[str, str]:
    """A line for each tool. It imports them, which takes several seconds."""
    return {"nnunet": _line("nnunetv2", _nnunet_faults), "monai": _line("monai", _monai_faults)}


def _line(package: str, find_faults: Callable[[], list[str | None]]) -> str:
    if importlib.util.find_spec(package) is None:
        return "not installed"
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # a checkout on the path
        version = "unknown version"
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():  # nnU-Net prints advice
            warnings.simplefilter("ignore")
            for name in switch.SEAMS:
                if name.startswith(f"{package}."):
                    switch.try_seam(name)
            faults = list(dict.fromkeys(filter(None, find_faults())))
    except Exception as error:  # it may not even import
        faults = [cause(error)]
    return f"{version}, runs some or all of its own steps: {'; '.join(faults)}" if faults else f"{version}, recognised"


def _nnunet_faults() -> list[str | None]:
    import torch

    from voxboost.integrations.nnunet import components, example, interface, predictor, preparation

    own = importlib.import_module(interface.PREDICTION).nnUNetPredictor(device=torch.device("cpu"))
    example.initialise(own, torch.nn.Identity(), [], (8, 8, 8), 2)
    postprocessing = importlib.import_module("nnunetv2.postprocessing.remove_connected_components")
    return [
        *predictor.mismatches(own),
        preparation.mismatch(own),
        components.mismatch(postprocessing.remove_all_but_largest_component),
    ]


def _monai_faults() -> list[str | None]:
    from voxboost.integrations import monai_tiling

    return [monai_tiling.mismatch(importlib.import_module("monai.inferers.utils").sliding_window_inference)]
