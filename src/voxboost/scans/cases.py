"""Groups the inputs into cases, and names each one's outputs."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from voxboost.scans import formats, records
from voxboost.scans.formats import names
from voxboost.scans.scan import Series, Source
from voxboost.scans.search import Search, identity, is_picture

_CHANNEL = re.compile(r"(.+)_(\d{4})")  # nnU-Net's way to name a scan's channels
_KINDS = "NIfTI, NRRD, MetaImage, MGH, Analyze, TIFF, OME-Zarr, HDF5, MRC or DICOM"
_PLAIN_IMAGES = (*names.TIFF, *names.PICTURES)
COHORT = "voxboost-cohort"  # the name of a folder's own table and page
OPTIONAL = ("probabilities", "npz", "pkl", "masks", "for_itk")  # outputs that not every result has


class Case(NamedTuple):
    name: str
    sources: Sequence[Source]
    labels: Path = Path()

    @property
    def files(self) -> list[Path]:
        return [file for each in self.sources for file in (each.files if isinstance(each, Series) else [each])]

    @property
    def title(self) -> str:
        """For messages: its first source, or its name if it was given in memory."""
        return str(self.sources[0]) if self.sources else self.name

    def beside(self, ending: str) -> Path:
        """Another of this case's outputs."""
        return self.labels.with_name(names.stem(self.labels) + ending)

    @property
    def volumes(self) -> Path:
        return self.beside(".csv")

    def _preview_ending(self) -> str:
        """The usual one, unless labels or the scan have that name."""
        usual = self.beside(names.PREVIEW)
        pictures = [
            each for each in self.sources if isinstance(each, Path) and names.any_ending(each) in names.PICTURES
        ]
        is_scan = os.path.exists(usual) and any(os.path.exists(each) and usual.samefile(each) for each in pictures)
        is_labels = names.any_ending(self.labels) == names.PREVIEW or os.path.exists(names.receipt_of(usual))
        return names.OTHER_PREVIEW if is_scan or is_labels else names.PREVIEW

    @property
    def outputs(self) -> dict[str, Path]:
        """By their roles."""
        endings = {
            "volumes": ".csv",
            "preview": self._preview_ending(),
            "record": records.ENDING,
            "probabilities": names.PROBABILITIES,
        }
        endings |= {"npz": ".npz", "pkl": ".pkl", "masks": names.MASKS}
        if names.ending(self.labels) in names.NIFTI and isinstance(next(iter(self.sources), None), Series):
            endings["for_itk"] = ".nrrd"  # which holds a tilted grid
        return {"labels": self.labels, **{role: self.beside(ending) for role, ending in endings.items()}}


class Agenda(NamedTuple):
    cases: list[Case]
    notes: list[str]  # on what was left out
    failures: list[str]  # a line for each input that cannot become a case


def is_one_file(output: Path) -> bool:
    return output.name.lower().endswith(names.ZARR) or (names.looks_like_a_file(output) and not output.is_dir())


def plan(
    inputs: Sequence[Path],
    output: Path,
    channels: int | None,
    protected: Sequence[Path] = (),
    ending: str | None = None,
    pattern: str | None = None,
    trained_on: str | None = None,
    large_ending: Callable[[Case], str | None] = lambda case: None,
) -> Agenda:
    """`output` is a folder or, for one scan, a file. `channels` is the model's count, if it states one.

    In a folder, labels get `ending`, or else one like their scan's. `pattern` picks among an input folder's scans.
    `trained_on` is the ending of the model's training files. If it is a picture's or TIFF's, pictures are scans too,
    and they and stacks get labels with that ending. `large_ending` is for scans that go block by block.
    """
    trained_on = _plain_ending(trained_on)
    if is_one_file(output) and not output.name.lower().endswith(names.ANY_LABELS):
        raise ValueError(f"cannot write {output}: labels can be {', '.join(names.ANY_LABELS)}, or go in a folder")
    place = output.resolve()
    if store := next(
        filter(names.has_zarr_metadata, place.parents if is_one_file(output) else (place, *place.parents)), None
    ):
        raise ValueError(f"cannot write {output}: it would change the Zarr store {store}")
    if (
        not is_one_file(output)
        and output.is_dir()
        and any(os.path.exists(path) and output.samefile(path) for path in inputs)
    ):
        raise ValueError(f"{output} holds the inputs: choose another folder for the labels")
    found: list[Case] = []
    notes: list[str] = []
    failures: list[str] = []
    for path in inputs:
        try:
            found += _find(path, output, pattern, trained_on, notes)
        except (OSError, ValueError) as error:
            failures.append(str(error))
    found = _without_members(found, notes)
    cases = _grouped(found, channels)
    if not is_one_file(output):
        if cases and output.suffix[1:].isalpha() and not os.path.exists(output):
            notes.append(f"{output} is taken as a new folder. For one file, end it in {', '.join(names.LABELS)}.")
        endings = (ending or large_ending(case) or _output_ending(case, trained_on) for case in cases)
        cases = [case._replace(labels=output / (case.name + own)) for case, own in zip(cases, endings, strict=True)]
    elif failures:  # it may have been a channel
        cases = []
    else:
        cases = _as_channels(cases, found, inputs, channels)
        if len(cases) > 1:
            raise ValueError(f"there are {len(cases)} scans, so {output} must be a folder")
        cases = [cases[0]._replace(labels=output)]
    refusals = collisions(cases, protected) | _volumes_as_pictures(cases, trained_on)
    sound = [case for place, case in enumerate(cases) if place not in refusals]
    return Agenda(sound, notes, [*failures, *dict.fromkeys(refusals.values())])


def only_case(inputs: Sequence[Path], channels: int | None, trained_on: str | None) -> Case:
    """The one scan that these inputs hold. It has no outputs yet."""
    found = [case for path in inputs for case in _find(path, path, None, _plain_ending(trained_on), [])]
    found = _without_members(found, [])
    first, *others = _as_channels(_grouped(found, channels), found, inputs, channels)
    if others:
        raise ValueError(
            f"there are {1 + len(others)} scans in {', '.join(map(str, inputs))}: segment_files takes many"
        )
    return first


def _plain_ending(trained_on: str | None) -> str | None:
    return trained_on.lower() if trained_on and trained_on.lower() in _PLAIN_IMAGES else None


def _as_channels(cases: list[Case], found: Sequence[Case], inputs: Sequence[Path], channels: int | None) -> list[Case]:
    """Files that are named for one result are its channels, whatever they are called."""
    if (
        len(cases) > 1
        and len(cases) == channels
        and all(path.is_file() or names.store_endings(path) for path in inputs)
    ):
        return [Case(cases[0].name, [case.sources[0] for case in found])]
    return cases


def _volumes_as_pictures(cases: Sequence[Case], trained_on: str | None) -> dict[int, str]:
    """Found before the work. A model that was trained on pictures will itself refuse a volume."""
    return {
        place: f"cannot write {case.labels}: it can hold only the labels of a picture, and {case.sources[0]} is none"
        for place, case in enumerate(cases)
        if names.any_ending(case.labels) in names.PICTURES
        and trained_on not in names.PICTURES
        and not is_picture(case.files[0])
    }


def _output_ending(case: Case, trained_on: str | None) -> str:
    ending = names.any_ending(first) if isinstance(first := case.sources[0], Path) else None
    return trained_on if trained_on and ending in _PLAIN_IMAGES else names.WRITTEN_AS[ending or ".nii"]


def _find(path: Path, output: Path, pattern: str | None, trained_on: str | None, notes: list[str]) -> list[Case]:
    if os.path.exists(path) and names.store_endings(path):
        return [Case(names.stem(Path(os.path.abspath(path))), [path])]
    if path.is_dir():
        search = Search(path, output, pattern, trained_on)
        notes += search.notes
        if search.found:
            return [Case(name, [source]) for name, source in search.found]
        kinds = f"{trained_on} file or other" if trained_on else _KINDS
        raise ValueError(f"{path} holds no {kinds} scan" + (f" that fits {pattern}" if pattern else ""))
    if not path.is_file():
        raise ValueError(f"there is no file or folder {path}")
    path = names.analyze_header(path) or path
    if not trained_on and is_picture(path):
        raise ValueError(f"{path} is not a 3D scan but one picture, and the model was not trained on pictures")
    if names.any_ending(path):
        return [Case(names.stem(path), [path])]
    if names.is_dicom(path):
        return [Case(names.stem(path), [Series((path,))])]
    raise ValueError(f"{path} is not {_KINDS}")


def _without_members(found: Sequence[Case], notes: list[str]) -> list[Case]:
    """A TIFF stack in several files is one case, under the first file that leads to the others."""
    owners: dict[str, Case] = {}  # by the real path of each other file
    for case in found:
        if os.path.realpath(case.files[0]) not in owners and (members := formats.members_among(case.files)):
            owners |= dict.fromkeys(map(str, members), case)
            notes.append(f"{case.sources[0]}: it is one scan in {1 + len(members)} files")
    return [case for case in found if os.path.realpath(case.files[0]) not in owners]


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


def collisions(cases: Sequence[Case], protected: Sequence[Path]) -> dict[int, str]:
    """Why some cases, given by their places, cannot be written."""
    files = [file for case in cases for file in case.files]
    given = (*protected, *files, *formats.members_among(files))
    inputs = {identity(path) for path in given if os.path.exists(path)}
    inputs |= {identity(folder) for folder in {path.parent for path in given} if folder.name.endswith(names.MASKS)}
    owners: dict[str, int] = {}
    reasons: dict[int, str] = {}
    for place, case in enumerate(cases):
        if case.beside("").name.casefold() == COHORT:
            reasons[place] = f"{case.sources[0]}: the name {COHORT} is kept for the table of all scans"
        if os.path.isdir(case.labels) and any(case.labels.resolve() in each.resolve().parents for each in given):
            reasons[place] = f"{case.labels} holds an input, which would be overwritten"
        for path in case.outputs.values():
            if os.path.exists(path) and identity(path) in inputs:
                reasons.setdefault(place, f"{path} is an input, and would be overwritten")
            if (owner := owners.setdefault(str(path).casefold(), place)) != place and place not in reasons:
                reasons[place] = f"{cases[owner].sources[0]} and {case.sources[0]} would both be written to {path}"
                reasons.setdefault(owner, reasons[place])
    return reasons
