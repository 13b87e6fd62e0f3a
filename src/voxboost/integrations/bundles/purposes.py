"""Refuses bundles that do something other than segment a volume unaided, before any of their code runs."""

import re

from voxboost.integrations.bundles.configuration import Configuration
from voxboost.integrations.bundles.metadata import Metadata

_PROMPTS = re.compile(r"Vista3d|Click|AddGuidanceFromPointsd")
_GENERATORS = re.compile(r"Diffusion|Generator|LDMSampler")


def check(configuration: Configuration, metadata: Metadata) -> None:
    if purpose := _other_purpose(configuration, metadata):
        raise ValueError(f"{purpose}, and voxboost segment is for bundles that segment a volume without prompts")


def _other_purpose(configuration: Configuration, metadata: Metadata) -> str | None:
    classes = " ".join(str(settings["_target_"]) for _, settings in configuration.components())
    places = " ".join(place for place, _ in configuration.items())
    if _PROMPTS.search(classes) or "user_prompt" in places:
        return "it needs prompts, such as clicks or the classes to find"
    if "Detector" in classes or "RetinaNet" in classes:
        return "it detects boxes"
    if not configuration.place_of("pre-processing") and _GENERATORS.search(classes):
        return "it generates images"
    if _has_volume_windows(configuration):  # then metadata that was copied carelessly does not count
        return None
    given, made = (
        {str(each.get(key)).lower() for each in side for key in ("type", "format")}
        for side in (metadata.inputs, metadata.outputs)
    )
    if given & {"latent", "noise"}:
        return "it generates images"
    if "points" in made:
        return "it finds landmarks"
    shapes = [each.get("spatial_shape") for each in metadata.inputs]
    are_pictures = bool(shapes) and all(isinstance(shape, list) and len(shape) == 2 for shape in shapes)
    if made & {"classes", "classification"} and "segmentation" not in made:
        return "it classifies images"
    return "it takes 2D pictures" if are_pictures else None


def _has_volume_windows(configuration: Configuration) -> bool:
    for _, settings in configuration.components("Inferer"):
        size = settings.get("roi_size")
        if settings["_target_"].endswith("SliceInferer") or (isinstance(size, list) and len(size) == 3):
            return True
    return False
