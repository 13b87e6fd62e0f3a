"""Finds the scans in a folder, and says what it leaves out."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from voxboost.scans.formats import names, text_headers
from voxboost.scans.scan import Source

_MOST_NAMED = 8  # files in one note


class Search:
    """Takes the folder's own scan files, and the DICOM series in it or at any depth below."""

    def __init__(self, folder: Path, output: Path) -> None:
        self._folder = folder
        self._left_out: dict[str, list[Path]] = defaultdict(list)
        self._data_files: set[Path] = set()  # which are read through their headers
        self.found: list[tuple[str, Source]] = []  # each with its name
        for parent in sorted(self._folders(folder), key=str):
            paths = [path for path in sorted(parent.iterdir()) if not os.path.isdir(path)]
            holds_results = parent != folder and parent.resolve() == output.resolve()
            self._take(parent, paths, holds_results)

    @property
    def notes(self) -> list[str]:
        notes = []
        for why, paths in self._left_out.items():
            if paths:
                listed = ", ".join(str(path.relative_to(self._folder)) for path in paths[:_MOST_NAMED])
                more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
                notes.append(f"{self._folder}: left out {listed}{more} ({why})")
        return notes

    def _folders(self, folder: Path, above: tuple[tuple[int, int], ...] = ()) -> Iterator[Path]:
        """It and those below it. Links are followed, but not round a loop."""
        if not os.access(folder, os.R_OK | os.X_OK):
            self._left_out["no permission to read"].append(folder)
        elif (own := identity(folder)) not in above:
            yield folder
            for child in filter(os.path.isdir, folder.iterdir()):
                yield from self._folders(child, (*above, own))

    def _take(self, parent: Path, paths: Sequence[Path], holds_results: bool) -> None:
        self._data_files.update(text_headers.data_files_among(paths))
        dicom, strays = [], []
        for path in paths:
            if path in self._data_files or (holds_results and _is_result(path)):
                continue
            if path.name.startswith("."):
                if not path.name.startswith(("._", ".partial-")) and _may_be_scan(path):
                    self._left_out["hidden"].append(path)
            elif names.ending(path) and parent == self._folder:
                self.found.append((names.stem(path), path))
            elif names.ending(path):
                self._left_out["in a subfolder, which is searched only for DICOM"].append(path)
            elif not os.path.exists(path):
                self._left_out["a link that leads nowhere"].append(path)
            elif _may_be_dicom(path):
                dicom.append(path)
            elif path.name.lower().endswith(names.OTHER_SCANS):
                self._left_out["a format or archive that voxboost does not read"].append(path)
            else:
                strays.append(path)
        if dicom:
            self._take_dicom(parent, dicom)
        for path in strays:
            if dicom or path.suffix.lower() in (".dcm", ".ima"):
                is_empty = path.is_file() and not path.stat().st_size
                self._left_out["empty" if is_empty else "not DICOM"].append(path)

    def _take_dicom(self, parent: Path, paths: Sequence[Path]) -> None:
        from voxboost.scans.formats.dicom import listing

        series, left_out = listing.sort_into_series(paths)
        for why, others in left_out.items():
            self._left_out[why] += others
        name = "_".join(parent.relative_to(self._folder).parts) or self._folder.resolve().name
        for identifier, files in series.items():
            self.found.append((name if len(series) == 1 else f"{name}_{re.sub(r'[^0-9.]', '', identifier)}", files))


def _is_result(path: Path) -> bool:
    """Whether it is labels with a receipt, or their probabilities."""
    stem = path.name.removesuffix("_probabilities.nii")
    labels = [path.name, *(stem + each for each in names.WRITABLE if stem != path.name)]
    return any(os.path.exists(names.receipt_of(path.with_name(each))) for each in labels)


def _may_be_scan(path: Path) -> bool:
    return path.name.lower().endswith((*names.WRITTEN_AS, *names.OTHER_SCANS)) or _may_be_dicom(path)


def _may_be_dicom(path: Path) -> bool:
    try:
        return path.is_file() and names.is_dicom(path)
    except OSError:  # reading it will say why
        return path.suffix.lower() in ("", ".dcm", ".ima")


def identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
