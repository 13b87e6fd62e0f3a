"""Time layers and networks beside their peers."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from voxboost.bench import limits, report, studies, targets, workloads
from voxboost.bench.peers import PEERS
from voxboost.bench.runner import Runner
from voxboost.bench.studies.findings import Findings
from voxboost.cli import bench_gpu, info
from voxboost.cli.arguments import positive
from voxboost.core import devices, files

_REAL_FILES = ("meshnet18.safetensors", "head_t1.nii.gz")
_CPU_ONLY: dict[str, Any] = {"peer": [], "budget": 20, "timeout": 900, "seed": 0, "data": Path()}  # with their defaults


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join([*workloads.suites(Path()), *studies.NAMES])
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{names} (default: nnunet, or all that a GPU has)")
    add("--device", default="cpu", help="cuda or mps: time the layers, a training step and a scan there (default: cpu)")
    add("--seed", type=int, default=0, help="of the sweep (default: 0)")
    add("--match", default="", metavar="TEXT", help="only workloads whose name holds this text")
    add(
        "--peer",
        action="append",
        default=[],
        choices=list(PEERS),
        metavar="PEER",
        help=f"only this peer; may be repeated: {', '.join(PEERS)}",
    )
    add("--threads", type=positive, default=torch.get_num_threads(), help="for every peer (default: torch's)")
    add("--rounds", type=positive, default=5, help="timed rounds, after one call to warm up (default: 5)")
    add(
        "--budget",
        type=positive,
        default=_CPU_ONLY["budget"],
        metavar="SECONDS",
        help="a peer stops once its rounds have taken this long (default: 20)",
    )
    add(
        "--timeout",
        type=positive,
        default=_CPU_ONLY["timeout"],
        metavar="SECONDS",
        help="give up on a peer that takes longer for one step (default: 900)",
    )
    add(
        "--data",
        type=Path,
        default=Path(),
        metavar="FOLDER",
        help="holds real scans and models, for the suites that need them",
    )
    add("--json", type=Path, metavar="FILE", help="also write the results here")


def _chosen(options: argparse.Namespace) -> dict[str, list[workloads.Workload]]:
    """Checks everything that could otherwise fail after a long run."""
    suites, chosen = workloads.suites(options.data), {}
    for name in (name for name in options.suites if name not in studies.NAMES):
        if name not in suites:
            raise ValueError(f"there is no suite {name!r}; choose from {', '.join([*suites, *studies.NAMES])}")
        chosen[name] = [workload for workload in suites[name] if options.match in workload.name]
        if not chosen[name]:
            raise ValueError(f"no workload of {name} has {options.match!r} in its name")
    for name, needed in (("meshnet", _REAL_FILES), ("deepbet", _REAL_FILES[1:])):
        if name in chosen and not all((options.data / file).is_file() for file in needed):
            raise ValueError(f"{name} needs --data, a folder with {' and '.join(needed)}")
    if not chosen and (options.match or options.peer):
        raise ValueError(f"{options.suites[0]} has its own workloads and peers, so it takes no --match or --peer")
    if options.json:
        files.check_writable(options.json)
    return chosen


def run(options: argparse.Namespace) -> int:
    device = devices.named(options.device)
    torch.set_num_threads(options.threads)
    if devices.is_gpu(device):
        if given := [name for name, default in _CPU_ONLY.items() if getattr(options, name) != default]:
            raise ValueError(f"--{given[0]} is not for a GPU's benchmark")
        return bench_gpu.run(options, device)
    options.suites = options.suites or ["nnunet"]
    chosen = _chosen(options)
    from rich.console import Console

    console, progress = Console(markup=False, highlight=False), Console(stderr=True, markup=False)
    facts, peak = info.facts(), limits.measure()
    del facts["kernel_cache"]  # a report is for sharing, and this path may hold a user's name
    console.print(
        f"{facts['processor']} ({facts['instruction_set']}), {options.threads} threads, torch {facts['torch']}. "
        f"Peak {peak.flops / 1e9:.0f} GFLOP/s and {peak.bandwidth / 1e9:.0f} GB/s."
    )
    runner = Runner(options.threads, options.rounds, options.budget, options.timeout, options.peer)
    document: dict[str, Any] = {"machine": {**facts, **peak._asdict()}, "suites": {}}
    failed, inputs = False, studies.Inputs(options.seed, options.data)
    for name in options.suites:
        with progress.status(name) as status:
            if name in chosen:
                results = []
                for result in runner.run(chosen[name]):
                    results.append(result)
                    status.update(f"{name}: {len(results)} of {len(chosen[name])} done")
                described = [report.describe(result, peak) for result in results]
                failed |= any(result.timings[workloads.OURS].error for result in results)
                table, verdicts = _table(name, described), list(targets.verdicts(name, results))
                document["suites"][name] = {"workloads": described}
            else:
                findings = studies.run(name, inputs)
                table, verdicts = _study_table(name, findings), findings.verdicts
                document["suites"][name] = findings.as_data()
        console.print(table)
        for verdict in verdicts:
            console.print(str(verdict))
        document["suites"][name]["targets"] = [verdict._asdict() for verdict in verdicts]
        if options.json:
            files.write_text(options.json, json.dumps(document, indent=2) + "\n")
    return int(failed)


def _study_table(title: str, findings: Findings) -> Any:
    from rich import box
    from rich.table import Column, Table

    headings, rows = findings.table()
    columns = (Column(heading, justify="right") for heading in headings)
    table = Table("", *columns, title=title, caption=findings.method or None, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    return table


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{3 if seconds < 0.01 else 1}f}"


def _table(title: str, described: list[dict[str, Any]]) -> Any:
    from rich import box
    from rich.table import Column, Table

    formats = {
        "seconds": ("ms", _milliseconds),
        "back_to_back": ("again", _milliseconds),
        "spread": ("spread", "{:.0%}".format),
        "relative_time": ("÷ ours", "{:.2f}".format),
        "peak_bytes": ("MB", lambda count: f"{count / 1e6:,.0f}"),
        "share_of_peak": ("of peak", "{:.0%}".format),
        "difference": ("differs", "{:.0e}".format),
    }
    columns = (Column(heading, justify="right") for heading, _ in formats.values())
    table = Table(
        "workload and peer", *columns, title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
    )
    for workload in described:
        table.add_row(workload["name"], style="bold")
        for peer, timing in workload["peers"].items():
            cells = ("" if timing[key] is None else show(timing[key]) for key, (_, show) in formats.items())
            table.add_row(f"  {peer}: {timing['error']}" if timing["error"] else f"  {peer}", *cells)
    return table
