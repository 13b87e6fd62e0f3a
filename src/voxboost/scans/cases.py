"""Finds the scans among the inputs, and names each one's outputs."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from voxboost.scans import formats
from voxboost.scans.scan import is_dicom

_CHANNEL = re.compile(r"(.+)_(\d{4})")  # nnU-Net's way to name a scan's channels


class Case(NamedTuple):
    name: str
    sources: Sequence[formats.Source]
    labels: Path = Path()

    @property
    def files(self) -> list[Path]:
        return [file for each in self.sources for file in (each.files if isinstance(each, formats.Series) else [each])]

    def beside(self, ending: str) -> Path:
        """Another of this case's outputs."""
        return self.labels.with_name(_stem(self.labels) + ending)

    @property
    def preview(self) -> Path:
        return self.beside(".png")

    @property
    def volumes(self) -> Path:
        return self.beside(".csv")

    @property
    def probabilities(self) -> Path:
        return self.beside("_probabilities.nii")


def is_one_file(output: Path) -> bool:
    return formats.ending(output) is not None and not output.is_dir()


def plan(inputs: Sequence[Path], output: Path, channels: int | None, protected: Sequence[Path] = ()) -> list[Case]:
    """`output` is a folder or, for one scan, a file. `channels` is the model's count, if it states one."""
    cases = _grouped([found for path in inputs for found in _find(path)], channels)
    if is_one_file(output):
        if formats.ending(output) not in formats.WRITABLE:
            raise ValueError(f"cannot write {output}: labels can be {', '.join(formats.WRITABLE)}")
        if len(cases) > 1 and len(cases) == channels and all(path.is_file() for path in inputs):
            cases = [Case(cases[0].name, [_find(path)[0].sources[0] for path in inputs])]
        if len(cases) > 1:
            raise ValueError(f"there are {len(cases)} scans, so {output} must be a folder")
        cases = [cases[0]._replace(labels=output)]
    else:
        if output.is_dir() and any(output.samefile(path) for path in inputs):
            raise ValueError(f"{output} holds the inputs: choose another folder for the labels")
        cases = [case._replace(labels=output / (case.name + _output_ending(case))) for case in cases]
    _check_collisions(cases, protected)
    return cases


def _stem(path: Path) -> str:
    return path.name[: -len(formats.ending(path) or path.suffix) or None]


def _output_ending(case: Case) -> str:
    first = case.sources[0]
    return formats.WRITTEN_AS[formats.ending(first) or ".nii"] if isinstance(first, Path) else ".nii.gz"


def _find(path: Path) -> list[Case]:
    if path.is_dir():
        if found := list(_in_folder(path)):
            return found
        raise ValueError(f"{path} holds no NIfTI, NRRD, MetaImage or DICOM scan")
    if not path.is_file():
        raise ValueError(f"there is no file or folder {path}")
    if formats.ending(path):
        return [Case(_stem(path), [path])]
    if is_dicom(path):
        return [Case(_stem(path), [formats.Series((path,))])]
    raise ValueError(f"{path} is not NIfTI, NRRD, MetaImage or DICOM")


def _in_folder(folder: Path) -> Iterator[Case]:
    """Its scan files, and the DICOM series in it or at any depth below."""
    visible = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    yield from (Case(_stem(path), [path]) for path in visible if formats.ending(path) and not path.is_dir())
    for parent in sorted(_folders(folder), key=str):
        if any(is_dicom(path) or (path.suffix.lower() == ".dcm" and not path.is_dir()) for path in parent.iterdir()):
            from voxboost.scans.formats import itk

            name = "_".join(parent.relative_to(folder).parts) or folder.resolve().name
            series = list(itk.series_in(parent))
            for identifier, slices in series:
                yield Case(name if len(series) == 1 else f"{name}_{re.sub(r'[^0-9.]', '', identifier)}", [slices])


def _folders(folder: Path, above: tuple[tuple[int, int], ...] = ()) -> Iterator[Path]:
    """It and the readable ones below it. Links are followed, but not round a loop."""
    if os.access(folder, os.R_OK | os.X_OK) and (identity := _identity(folder)) not in above:
        yield folder
        for child in filter(os.path.isdir, folder.iterdir()):
            yield from _folders(child, (*above, identity))


def _grouped(found: Sequence[Case], channels: int | None) -> list[Case]:
    """Joins name_0000, name_0001 and so on, if they count from 0 without a gap and the model may take them."""
    groups: dict[tuple[Path, str], list[tuple[int, Case]]] = defaultdict(list)
    cases = []
    for case in {tuple(case.sources): case for case in found}.values():
        if (match := _CHANNEL.fullmatch(case.name)) and isinstance(case.sources[0], Path):
            groups[case.files[0].parent, match[1]].append((int(match[2]), case))
        else:
            cases.append(case)
    for (_, name), members in groups.items():
        numbers, parts = zip(*sorted(members, key=lambda member: member[0]), strict=True)
        if numbers == tuple(range(len(numbers))) and not channels == 1 < len(numbers):
            cases.append(Case(name, [part.sources[0] for part in parts]))
        else:
            cases += parts
    return cases


def _check_collisions(cases: Sequence[Case], protected: Sequence[Path]) -> None:
    inputs = {
        _identity(path) for path in (*protected, *(file for case in cases for file in case.files)) if path.exists()
    }
    owners: dict[str, Case] = {}
    for case in cases:
        for path in (case.labels, case.preview, case.volumes, case.probabilities):
            if path.exists() and _identity(path) in inputs:
                raise ValueError(f"{path} is an input, and would be overwritten")
            if (owner := owners.setdefault(path.name.casefold(), case)) is not case:
                raise ValueError(f"{owner.sources[0]} and {case.sources[0]} would both be written to {path}")


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
