"""The `voxboost` command. Each subcommand has a file, which only parses and prints."""

import argparse
from collections.abc import Sequence

import voxboost
from voxboost.cli import bench, explain, info, printing, segment
from voxboost.jit.machine import KernelUnavailable


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="voxboost", description="Faster 3D networks for PyTorch.")
    parser.add_argument("--version", action="version", version=voxboost.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in (("segment", segment), ("explain", explain), ("bench", bench), ("info", info)):
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run, extra="segment" if command is segment else "bench")
    printing.escape_what_cannot_be_encoded()
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except KeyboardInterrupt:
        return 130
    except ModuleNotFoundError as error:
        printing.note(f"{error.name} is missing. Install voxboost with its [{options.extra}] extra.")
    except (OSError, ValueError, KernelUnavailable) as error:
        printing.note(str(error))
    return 1
