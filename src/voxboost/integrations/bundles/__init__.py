"""MONAI bundles. Only this file can be imported without MONAI."""

from pathlib import Path

_ENDINGS = (".json", ".yaml", ".yml")


def configuration_of(path: Path) -> Path | None:
    """The file that describes inference, given it or its bundle's folder."""
    if path.is_file():
        return path if path.suffix.lower() in _ENDINGS and path.absolute().parent.name == "configs" else None
    return next(filter(Path.is_file, (path / "configs" / f"inference{ending}" for ending in _ENDINGS)), None)
