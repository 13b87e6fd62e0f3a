"""Draws the README's chart from a benchmark report.

voxboost bench nnunet --json report.json
python examples/chart.py report.json docs/speed.png
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

NAMES = {
    "stock": "PyTorch",
    "stock-channels-last": "PyTorch, channels-last",
    "stock-huge-pages": "PyTorch, huge pages",
    "inductor": "torch.compile, Inductor",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "openvino-int8": "OpenVINO, int8, calibrated",
    "voxboost-half": 'voxboost.accelerate, "half"',
    "voxboost": "voxboost.accelerate",
    "voxboost-compiled": "torch.compile, voxboost",
}
INEXACT = ("openvino-int8", "voxboost-half")  # the rest are float32


def draw(report: dict[str, Any]) -> Figure:
    (workload,), machine = report["suites"]["nnunet"]["workloads"], report["machine"]
    seconds = {peer: row["seconds"] for peer, row in workload["peers"].items() if peer in NAMES and row["seconds"]}
    peers = sorted(seconds, key=seconds.__getitem__)
    speedups = [seconds["stock"] / seconds[peer] for peer in peers]
    figure = Figure(figsize=(7.5, 3.1), layout="constrained")
    axes = figure.subplots()
    colours = ["#0072b2" if peer.startswith("voxboost") else "#b0b0b0" for peer in peers]
    bars = axes.barh([NAMES[peer] for peer in peers], speedups, color=colours)
    errors = {peer: f", error {workload['peers'][peer]['difference']:.0e}" for peer in peers if peer in INEXACT}
    labels = [f"{x:.1f}×  ({seconds[p]:.1f} s{errors.get(p, '')})" for x, p in zip(speedups, peers, strict=True)]
    axes.bar_label(bars, labels, padding=4)
    where = f"{machine['threads']} threads, {machine['instruction_set'].upper().replace('512', '-512')}"
    axes.set_title(f"Speed beside PyTorch: {workload['name']}, {where}", loc="left", fontsize=10)
    axes.set(xticks=[], xlim=(0, 1.7 * max(speedups)))
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("report", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    draw(json.loads(options.report.read_text("utf-8"))).savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
