"""Argument types that several commands take."""

import argparse
import os
import re
from typing import Any


class KeepLast(argparse.Action):
    """As argparse's own, but lists in `overridden` each option that was given different values."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, value)
        _record(namespace, self.dest, "".join(self.option_strings[-1:]))


class KeepLastSwitch(argparse.BooleanOptionalAction):
    """The same for `--flag` and `--no-flag`."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        super().__call__(parser, namespace, value, flag)
        _record(namespace, self.dest, " or ".join(self.option_strings))


def _record(namespace: argparse.Namespace, name: str, flag: str) -> None:
    value = getattr(namespace, name)
    if vars(namespace).setdefault("given", {}).setdefault(name, value) != value:
        namespace.overridden = {*namespace.overridden, flag}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def sizes(text: str) -> tuple[int, ...]:
    """Such as 96,96,96 or 96x96x96."""
    return tuple(map(positive, _parts(text)))


def labels(text: str) -> tuple[int, ...]:
    """Such as 0,1,2."""
    return tuple(0 if part == "0" else positive(part) for part in _parts(text))


def _parts(text: str) -> list[str]:
    return re.split(r"[,x× ]+", text.strip("[]() "))


def model_name(text: str) -> str:
    """A shell leaves the ~ in `--model=~/a.pt`, and every check must see the file that will be loaded."""
    return os.path.expanduser(text)
