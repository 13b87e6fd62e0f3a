"""`voxboost bench --device`. For the layers it needs nothing but torch, Triton and NumPy."""

import argparse
import json
import os
import platform
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import voxboost
from voxboost.bench.studies import gpus
from voxboost.bench.studies.findings import Findings
from voxboost.cli.printing import say, tell
from voxboost.core import files, messages


def run(options: argparse.Namespace, device: torch.device) -> int:
    if others := [name for name in options.suites if name not in gpus.SUITES]:
        raise ValueError(f"{others[0]} does not run on a GPU; choose from {', '.join(gpus.SUITES)}")
    names = options.suites or [name for name in gpus.SUITES if gpus.chosen(name, options.match)]
    if not names or not all(gpus.chosen(name, options.match) for name in names):
        raise ValueError(f"no workload has {options.match!r} in its name")
    files.check_writable(path := options.json or Path(f"voxboost-{device.type}.json"))
    versions = {"voxboost": voxboost.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    document: dict[str, Any] = {"machine": {**versions, "gpu": gpus.describe(device)}, "suites": {}}
    tell(f"{document['machine']['gpu']}. The report goes to {path}.")
    # With a cache of its own, every trial is held afresh.
    with (
        tempfile.TemporaryDirectory(prefix="voxboost-") as cache,
        mock.patch.dict(os.environ, VOXBOOST_CACHE_DIR=cache),
    ):
        for name, found in gpus.run(names, device, options.match, options.rounds, is_hurried=not options.suites):
            _show(name, found)
            document["suites"][name] = found.as_data()
            files.write_text(path, json.dumps(document, indent=2) + "\n")
    return int(any("error" in row for suite in document["suites"].values() for row in suite["rows"].values()))


def _show(name: str, found: Findings) -> None:
    headings, rows = found.table()
    for line in ("", *messages.table([name, *headings], rows), *map(str, found.verdicts)):
        say(line)
