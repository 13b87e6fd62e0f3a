"""Importing this switches voxboost on in a Python that `voxboost run` has started, directly or not."""

from __future__ import annotations

import os

from voxboost.core.run_variables import FOLDER_VARIABLE, OPTIONS_VARIABLE
from voxboost.launch import switch

TYPE_CHECKING = False  # `typing` would slow the start of every process in a run
if TYPE_CHECKING:
    from voxboost.core.settings import Settings

_OPTIONS = os.environ.get(OPTIONS_VARIABLE, "{}")


def _settings() -> Settings:
    import json

    from voxboost.core.settings import Settings

    options = json.loads(_OPTIONS)
    return Settings(gpu=options.pop("gpu", False)).updated(options)


if FOLDER_VARIABLE in os.environ:
    switch.hook_seams(_settings)
