"""Benchmarks that are not one function timed beside its peers."""

import importlib

from voxboost.bench.studies.findings import Findings, Inputs

# Imported only when asked for, since each needs other packages.
_FUNCTIONS = {
    "blocks": "blocks.speed",
    "blocks-cluster": "blocks.cluster",
    "blocks-memory": "blocks.memory",
    "export": "exports.run",
    "first-call": "first_calls.run",
    "gpu-host": "gpu_host.run",
    "host": "host.run",
    "layers": "layers.run",
    "neon": "neon.run",
    "precision": "precision.run",
    "run-bundle": "tools.monai_bundle",
    "run-deepbet": "tools.deepbet",
    "run-hd-bet": "tools.hd_bet",
    "run-nnunet": "tools.nnunet_prediction",
    "run-nnunet-trained": "tools.nnunet_trained",
    "run-totalsegmentator": "tools.totalsegmentator_full",
    "run-totalsegmentator-fast": "tools.totalsegmentator_fast",
    "run-training": "tools.nnunet_training",
    "scaling": "scaling.run",
    "scan": "scans.beside_nnunet",
    "scan-bundle": "cohorts.bundle",
    "scan-cohort": "cohorts.many_scans",
    "scan-orientation": "orientations.by_evidence",
    "scan-large": "scans.large",
    "scan-trained": "scans.trained",
    "sharding": "sharding.run",
    "sweep": "sweep.run",
}
NAMES = list(_FUNCTIONS)


def run(name: str, inputs: Inputs) -> Findings:
    module, _, function = _FUNCTIONS[name].partition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), function)(inputs)
