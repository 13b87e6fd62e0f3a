"""Benchmarks that are not one function timed beside its peers."""

import importlib

from voxboost.bench.studies.findings import Findings

# Imported only when asked for, since each needs other packages.
_FUNCTIONS = {
    "scan": "scans.beside_nnunet",
    "scan-large": "scans.large",
    "scan-trained": "scans.trained",
    "sharding": "sharding.run",
    "sweep": "sweep.run",
}
NAMES = list(_FUNCTIONS)


def run(name: str, seed: int) -> Findings:
    module, _, function = _FUNCTIONS[name].partition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), function)(*[seed] * (name == "sweep"))
