"""The variables through which `voxboost run` reaches its processes. Each of those imports this as it starts."""

FOLDER_VARIABLE = "VOXBOOST_RUN"  # `launch/startup/` spells it too, since that cannot count on importing us
OPTIONS_VARIABLE = "VOXBOOST_RUN_OPTIONS"
TOTALS_VARIABLE = "VOXBOOST_RUN_TOTALS"
