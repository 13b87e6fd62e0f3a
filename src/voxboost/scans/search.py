"""Finds the scans in a folder, and says what it leaves out."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from voxboost.scans import records
from voxboost.scans.formats import analyze_mgh, names, text_headers
from voxboost.scans.scan import Source

_MOST_NAMED = 8  # files in one note
_USUALLY_CONVERTED = (*names.MGH, names.ANALYZE, *names.TIFF, *names.PICTURES)


class Search:
    """Takes the scan files and the DICOM series in a folder, and at any depth below it."""

    def __init__(self, folder: Path, output: Path, pattern: str | None = None, trained_on: str | None = None) -> None:
        """`trained_on` is the ending of the model's training files, if those were TIFF files or pictures."""
        self._folder, self._trained_on = folder, trained_on
        self._output = output.resolve() if folder.resolve() in output.resolve().parents else None  # if it lies within
        self._left_out: dict[str, list[Path]] = defaultdict(list)
        self._data_files: set[Path] = set()  # which are read through their headers
        self.found: list[tuple[str, Source]] = []  # each with its name
        for parent in sorted(self._folders(folder), key=str):
            paths = [
                path for path in sorted(parent.iterdir()) if not os.path.isdir(path) or names.has_zarr_metadata(path)
            ]
            self._take(parent, paths)
        self._drop_conversions()
        if pattern:
            self.found = [(name, source) for name, source in self.found if self._path_of(name, source).match(pattern)]

    def _path_of(self, name: str, source: Source) -> Path:
        return source.relative_to(self._folder) if isinstance(source, Path) else Path(name)

    def _drop_conversions(self) -> None:
        """People keep a scan beside the NIfTI or NRRD file that they made of it."""
        best: dict[str, int] = {}
        for name, source in self.found:
            best[name] = max(best.get(name, -1), self._preference(source))
        kept = []
        for name, source in self.found:
            if isinstance(source, Path) and self._preference(source) < best[name]:
                self._left_out["there in another format too"].append(source)
            else:
                kept.append((name, source))
        self.found = kept

    def _preference(self, source: Source) -> int:
        ending = names.any_ending(source) if isinstance(source, Path) else None
        if isinstance(source, Path) and _is_store(source):
            return -1
        if ending and ending == self._trained_on:
            return 2
        return 0 if ending in _USUALLY_CONVERTED else 1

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
                if not names.has_zarr_metadata(child) and not child.name.endswith(names.UNFINISHED):
                    yield from self._folders(child, (*above, own))

    def _take(self, parent: Path, paths: Sequence[Path]) -> None:
        self._data_files.update(text_headers.data_files_among(paths))
        dicom, strays = [], []
        for path in paths:
            is_scan = _is_store(path) or (names.any_ending(path) if self._trained_on else names.ending(path))
            if path in self._data_files or (parent != self._folder and is_scan and _is_result(path)):
                continue
            if path.name.startswith("."):
                if not path.name.startswith(("._", ".partial-")) and _may_be_scan(path):
                    self._left_out["hidden"].append(path)
            elif is_scan and (why := self._why_not(path)):
                self._left_out[why].append(path)
            elif is_scan:
                self.found.append(((parent / names.stem(path)).relative_to(self._folder).as_posix(), path))
            elif not os.path.exists(path):
                self._left_out["a link that leads nowhere"].append(path)
            elif _may_be_dicom(path):
                if self._is_hidden(parent):
                    self._left_out["hidden"].append(path)
                else:
                    dicom.append(path)
            elif path.name.lower().endswith(names.OTHER_SCANS):
                self._left_out["a format or archive that voxboost does not read"].append(path)
            elif self._trained_on and path.name.lower().endswith(names.OTHER_PICTURES):
                self._left_out["pictures in a format other than PNG, BMP and TIFF"].append(path)
            else:
                strays.append(path)
        if dicom:
            self._take_dicom(parent, dicom)
        for path in strays:
            if dicom or path.suffix.lower() in (".dcm", ".ima"):
                is_empty = path.is_file() and not path.stat().st_size
                self._left_out["empty" if is_empty else "not DICOM"].append(path)

    def _is_hidden(self, folder: Path) -> bool:
        return any(name.startswith(".") for name in folder.relative_to(self._folder).parts)

    def _why_not(self, path: Path) -> str | None:
        """For a file with a scan's ending."""
        folders = path.parent.relative_to(self._folder).parts
        if self._is_hidden(path.parent):
            return "hidden"
        if self._output and path.parent.resolve().is_relative_to(self._output):
            return "in the output folder"
        if "derivatives" in folders[:1] and (self._folder / "dataset_description.json").is_file():
            return "derived data of a BIDS dataset"
        if (names.any_ending(path) in (*names.TIFF, *names.PICTURES) or _is_store(path)) and _is_result(path):
            return "earlier results"
        if names.any_ending(path) in names.PICTURES and self._trained_on in names.TIFF:
            return "pictures, and the model was trained on TIFF"
        if self._trained_on and names.any_ending(path) in (*names.TIFF, *names.PICTURES):
            return None
        return "not a volume" if _is_no_volume(path) else None

    def _take_dicom(self, parent: Path, paths: Sequence[Path]) -> None:
        from voxboost.scans.formats.dicom import listing

        series, left_out = listing.sort_into_series(paths)
        for why, others in left_out.items():
            self._left_out[why] += others
        name = "_".join(parent.relative_to(self._folder).parts) or self._folder.resolve().name
        for identifier, files in series.items():
            self.found.append((name if len(series) == 1 else f"{name}_{re.sub(r'[^0-9.]', '', identifier)}", files))


def _is_store(path: Path) -> bool:
    is_unsure = path.name.lower().endswith(names.MRC[1:])
    return bool(names.store_endings(path)) and (not is_unsure or names.has_mrc_mark(path))


def _is_result(path: Path) -> bool:
    """Whether it is labels with a receipt, or their preview, their probabilities or one of their masks."""
    if _is_preview(path):
        return True
    labels = [path]
    for owner, ending in ((path, names.PROBABILITIES), (path.parent, names.MASKS)):
        if owner.name.endswith(ending):
            labels += [owner.with_name(owner.name.removesuffix(ending) + each) for each in names.LABELS]
    if path.suffix == ".nrrd":  # a tilted scan's second file
        labels += [path.with_name(path.stem + each) for each in names.NIFTI]
    return any(os.path.exists(names.receipt_of(each)) for each in labels)


def _is_preview(path: Path) -> bool:
    """A record is evidence too, since hidden receipts are often lost in a copy."""
    for ending in filter(path.name.endswith, (names.OTHER_PREVIEW, names.PREVIEW)):
        stem = path.parent / path.name.removesuffix(ending)
        has_receipt = any(os.path.exists(names.receipt_of(Path(f"{stem}{each}"))) for each in names.LABELS)
        if has_receipt and ending == names.PREVIEW and os.path.exists(f"{stem}{names.OTHER_PREVIEW}"):
            return False  # the preview gave way to it
        if has_receipt or os.path.exists(f"{stem}{records.ENDING}"):
            return True
    return False


def is_picture(path: Path) -> bool:
    if names.any_ending(path) in names.TIFF:
        from voxboost.scans.formats import tiff

        return tiff.is_picture(path)
    return names.any_ending(path) in names.PICTURES


def _is_no_volume(path: Path) -> bool:
    """Pictures are TIFF files too, and other formats have .hdr files."""
    if names.ending(path) == names.ANALYZE:
        return os.access(path, os.R_OK) and not analyze_mgh.pair_kind(path)
    return is_picture(path)


def _may_be_scan(path: Path) -> bool:
    return path.name.lower().endswith((*names.WRITTEN_AS, *names.OTHER_SCANS)) or _is_store(path) or _may_be_dicom(path)


def _may_be_dicom(path: Path) -> bool:
    try:
        return path.is_file() and names.is_dicom(path)
    except OSError:  # reading it will say why
        return path.suffix.lower() in ("", ".dcm", ".ima")


def identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
