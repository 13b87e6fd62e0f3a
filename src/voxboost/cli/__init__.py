"""The `voxboost` command. Each subcommand has a file, which only parses and prints, and is imported only if chosen."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import voxboost
from voxboost.cli import printing
from voxboost.core.messages import KernelUnavailable

_COMMANDS = {
    "run": "Start any command with voxboost switched on in it, and in its Python children.",
    "segment": "Segment scans, from file to file.",
    "explain": "Show which kernel runs each layer of a model, how long it takes, and what would help.",
    "export": "Write a network as a static C library, which needs no Python.",
    "bench": "Time layers, networks and tools beside their peers.",
    "info": "Show what was detected, and whether the kernels work here.",
}


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="voxboost", description="Faster 3D networks for PyTorch.")
    parser.add_argument("--version", action="version", version=voxboost.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    chosen = next((each for each in arguments if not each.startswith("-")), None)
    for name, purpose in _COMMANDS.items():
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        if name == chosen:
            command = importlib.import_module(f"voxboost.cli.{name}")
            command.add_arguments(subparser)
            arguments = getattr(command, "joined", list)(arguments)
            subparser.set_defaults(
                run=command.run, extra="segment" if name in ("segment", "explain", "export") else "bench"
            )
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    printing.escape_what_cannot_be_encoded()
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    try:
        return options.run(options)
    except KeyboardInterrupt:
        return 130
    except ModuleNotFoundError as error:
        advice = "Install it" if error.name == "monai" else f"Install voxboost with its [{options.extra}] extra"
        printing.note(f"{error.name} is missing. {advice}.")
    except (OSError, ValueError, KernelUnavailable) as error:
        printing.note(str(error))
    return 1
