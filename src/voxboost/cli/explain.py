"""Show which kernel runs each layer of a model, how long it takes, and what would help."""

import argparse
from pathlib import Path

import torch

from voxboost.cli.arguments import model_name, sizes
from voxboost.core import files
from voxboost.core.messages import cause
from voxboost.explain import explain
from voxboost.graph import entrance as graphs
from voxboost.integrations import model_files

_LARGEST_INPUT = 2**31


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=model_name, metavar="MODEL", help="a TorchScript, .pt2 or .onnx file, or module:factory")
    add(
        "--shape", type=sizes, action="append", required=True, help="of an input, such as 1,1,96,96,96; may be repeated"
    )
    add("--weights", type=Path, metavar="FILE", help="a state_dict for module:factory")
    add("--compile", action="store_true", help="run module:factory through torch.compile, not accelerate")
    add("--json", type=Path, metavar="FILE", help="also write the report here as JSON")
    add("--html", type=Path, metavar="FILE", help="also write the report here as a page with a timeline")


def run(options: argparse.Namespace) -> int:
    for path in filter(None, (options.json, options.html)):
        files.check_writable(path)
        if any(given and path.resolve() == Path(given).resolve() for given in (options.model, options.weights)):
            raise ValueError(f"{path} is an input, and would be overwritten")
    if options.json and options.html and options.json.resolve() == options.html.resolve():
        raise ValueError(f"--json and --html would both be written to {options.html}")
    if any(torch.Size(shape).numel() > _LARGEST_INPUT for shape in options.shape):
        raise ValueError("an input may have 2³¹ values at most")
    model = model_files.load(options.model, options.weights)
    dtype = next((each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32)
    if options.compile and not graphs.accepts(model):
        model.compile(backend="voxboost")
    try:
        report = explain(model, tuple(torch.randn(shape, dtype=dtype) for shape in options.shape))
    except Exception as error:
        shapes = " and ".join(str(list(shape)) for shape in options.shape)
        raise ValueError(f"the model fails on {shapes}: {cause(error)}") from None
    if options.json:
        files.write_text(options.json, report.json() + "\n")
    if options.html:
        files.write_text(options.html, report.html())
    print(report)
    return 0
