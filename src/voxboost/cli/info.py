"""Show what was detected, and whether the kernels work here."""

import argparse
import contextlib
import importlib
import json
import platform

import torch

import voxboost
from voxboost.core import disk_cache, last_resort
from voxboost.cpu import self_test
from voxboost.jit import compiler, machine
from voxboost.launch import status
from voxboost.plan import threads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _failure() -> str | None:
    """Of the checks that a model's first call makes."""
    try:
        importlib.import_module("voxboost.accelerate")
        from voxboost.eager import watching
    except Exception as error:
        return last_resort.failure(error)
    return watching.torch_failure() or self_test.failure()


def facts() -> dict[str, str | int]:
    found: dict[str, str | int] = {
        "voxboost": voxboost.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    with contextlib.suppress(machine.KernelUnavailable):  # the self-test gives the reason
        host = machine.host()
        found.update(llvm=compiler.version(), target=host.triple, processor=host.cpu, instruction_set=host.isa.name)
    found.update(threads=threads.count(), thread_pool="torch's OpenMP" if threads.openmp() else "voxboost's own")
    failure = _failure()
    found.update(kernel_cache=str(disk_cache.directory()), self_test=f"failed: {failure}" if failure else "passed")
    return found


def run(options: argparse.Namespace) -> int:
    found = {**facts(), **status.of_tools()}
    if options.json:
        print(json.dumps(found, indent=2))
    else:
        for name, value in found.items():
            print(f"{name.replace('_', ' '):17}{value}")
    return 0 if found["self_test"] == "passed" else 1
