"""Time layers and networks beside their peers."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from voxboost.bench import limits, report, studies, targets, workloads
from voxboost.bench.peers import PEERS
from voxboost.bench.runner import Runner
from voxboost.bench.studies import gpus
from voxboost.cli import arguments, info
from voxboost.cli.arguments import positive
from voxboost.core import devices, files

_REAL_FILES = ("meshnet18.safetensors", "head_t1.nii.gz")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join([*workloads.suites(Path()), *studies.NAMES])
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{names} (default: nnunet, or all that a GPU has)")
    add("--device", default="cpu", help="cuda or mps: time the layers and a training step there (default: cpu)")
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
        default=20,
        metavar="SECONDS",
        help="a peer stops once its rounds have taken this long (default: 20)",
    )
    add(
        "--timeout",
        type=positive,
        default=900,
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
    if options.json:
        files.check_writable(options.json)
    return chosen


def run(options: argparse.Namespace) -> int:
    device = arguments.device(options.device)
    is_gpu = devices.back_end(torch.empty(0, device=device)) != "cpu"
    options.suites = options.suites or (list(gpus.SUITES) if is_gpu else ["nnunet"])
    if is_gpu and (others := [name for name in options.suites if name not in gpus.SUITES]):
        raise ValueError(f"{others[0]} does not run on a GPU; choose from {', '.join(gpus.SUITES)}")
    chosen = _chosen(options)
    if is_gpu and not options.json:
        files.check_writable(path := Path(f"voxboost-{device.type}.json"))
        options.json = path
    from rich.console import Console

    console, progress = Console(markup=False, highlight=False), Console(stderr=True, markup=False)
    torch.set_num_threads(options.threads)
    facts, peak = info.facts(), limits.measure()
    del facts["kernel_cache"]  # a report is for sharing, and this path may hold a user's name
    if is_gpu:
        facts["gpu"] = gpus.describe(device)
        console.print(f"{facts['gpu']}. The report goes to {options.json}.")
    console.print(
        f"{facts['processor']} ({facts['instruction_set']}), {options.threads} threads, torch {facts['torch']}. "
        f"Peak {peak.flops / 1e9:.0f} GFLOP/s and {peak.bandwidth / 1e9:.0f} GB/s."
    )
    runner = Runner(options.threads, options.rounds, options.budget, options.timeout, options.peer)
    document: dict[str, Any] = {"machine": {**facts, **peak._asdict()}, "suites": {}}
    failed, inputs = False, studies.Inputs(options.seed, options.data)
    for name in options.suites:
        with progress.status(name) as status:
            if name in chosen and not is_gpu:
                results = []
                for result in runner.run(chosen[name]):
                    results.append(result)
                    status.update(f"{name}: {len(results)} of {len(chosen[name])} done")
                described = [report.describe(result, peak) for result in results]
                failed |= any(result.timings[workloads.OURS].error for result in results)
                table, verdicts = _table(name, described), list(targets.verdicts(name, results))
                document["suites"][name] = {"workloads": described}
            else:
                findings = gpus.run(name, device, options.match) if is_gpu else studies.run(name, inputs)
                table, verdicts = _study_table(name, findings.rows), findings.verdicts
                document["suites"][name] = {"rows": findings.rows}
        console.print(table)
        for description, reached, goal, met in verdicts:
            console.print(f"{'met' if met else 'MISSED':7}{description}: {reached:.6g} (goal {goal:g})")
        document["suites"][name]["targets"] = [verdict._asdict() for verdict in verdicts]
        if options.json:
            files.write_text(options.json, json.dumps(document, indent=2) + "\n")
    return int(failed)


def _study_table(title: str, rows: dict[str, dict[str, Any]]) -> Any:
    from rich import box
    from rich.table import Column, Table

    headings = list(dict.fromkeys(heading for figures in rows.values() for heading in figures))
    table = Table("", *(Column(heading, justify="right") for heading in headings), title=title, box=box.SIMPLE_HEAD)
    for name, figures in rows.items():
        cells = (figures.get(heading, "") for heading in headings)
        table.add_row(name, *(f"{cell:.6g}" if isinstance(cell, float) else str(cell) for cell in cells))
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
