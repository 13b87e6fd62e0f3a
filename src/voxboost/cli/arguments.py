"""Argument types that several commands take."""

import argparse
import re


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def sizes(text: str) -> tuple[int, ...]:
    """Such as 96,96,96 or 96x96x96."""
    return tuple(positive(part) for part in re.split(r"[,x× ]+", text.strip("[]() ")))
