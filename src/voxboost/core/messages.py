"""Text that is fit to show to a user."""


def cause(error: BaseException) -> str:
    """One line. TorchScript puts it after a traceback of its own."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return lines[-1] if "TorchScript" in lines[0] else lines[0]


def printable(text: str) -> str:
    """Names come from files, and must not steer a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
