"""A case's output files: whether they are finished, and which of them may be replaced."""

import contextlib
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from voxboost.core import files
from voxboost.scans import formats, origins, receipts, set_aside
from voxboost.scans.cases import OPTIONAL, Case
from voxboost.scans.formats import names
from voxboost.scans.origins import EarlierOrigin, Inputs, Origin
from voxboost.scans.receipts import Receipt

FROM_THE_NETWORK = ("probabilities", "npz", "pkl")  # the rest can be made from the labels
_SAME_FILE = {"labels": "for_itk", "for_itk": "labels"}  # as one run's labels may be another's second file


class Maker(NamedTuple):
    """All that shapes labels, apart from their scan."""

    release: str  # these five as in an `Origin`
    model: Inputs
    options: str
    settings: Mapping[str, Any]
    names: str | None
    # Whether an earlier release made this case from the same scan, model and options, with or without probabilities.
    made_earlier: Callable[[Case, EarlierOrigin, bool], bool]

    def has_options_of(self, origin: Origin) -> bool:
        """As the user gave them, or by what they came to."""
        return origin.options == self.options or origin.settings == self.settings


class Request(NamedTuple):
    """What the user asked to have written."""

    maker: Maker
    extras: Collection[str] = ()  # among `OPTIONAL`
    overwrite: bool = False
    is_named: bool = False  # the labels' own file was given, rather than a folder
    voxel_size: Sequence[float] | None = None  # for scans that state none


def extras_for(*, probabilities: bool, npz: bool, masks: bool) -> set[str]:
    """The roles that these options ask for."""
    asked = {"probabilities": probabilities, "npz": npz, "pkl": npz, "masks": masks}
    return {role for role, is_asked in asked.items() if is_asked}


def inputs_of(case: Case, voxel_size: Sequence[float] | None) -> Inputs:
    """A voxel size counts only for a scan that needs it, so that giving one for it redoes no other."""
    with contextlib.suppress(ValueError):  # reading its voxels will say why
        if voxel_size and all(formats.read_grid(source).has_voxel_size for source in case.sources):
            voxel_size = None
    return Inputs([*case.files, *formats.companions_of(case.files)], voxel_size)


class Results:
    def __init__(self, case: Case, request: Request, scan: Inputs | None = None) -> None:
        """Make it, or `scan`, before the scan is read, so that one that changes meanwhile does not pass as finished."""
        self.case, self._request, self._maker = case, request, request.maker
        self._paths, self._extras = case.outputs, set(request.extras)
        self._scan, self._place = scan or inputs_of(case, request.voxel_size), receipts.scan_of(case)
        holds_names = case.labels.name.lower().endswith((names.SLICER, names.DICOM_SEG))
        self._names = self._maker.names if holds_names else None
        self._written: dict[str, list[str]] = {}
        self._replaceable: dict[str, object] = {}  # each output as it was when that was decided
        self._kept: set[str] = set()  # outputs that were not asked for, but will still belong to the labels
        self._notes: list[str] = []

    def wants(self, role: str) -> bool:
        return role not in OPTIONAL or role in self._extras

    def want_if_free(self, role: str) -> bool:
        """For an output that nobody asked for, and that is not worth a failure."""
        receipt = receipts.read(self.case)
        may_replace = self._request.overwrite and receipt is not None and role in receipt.outputs
        if role in self._paths and (may_replace or not os.path.exists(self._paths[role]) or self.is_ours(role, True)):
            self._extras.add(role)
        return self.wants(role)

    def is_finished(self) -> bool:
        """Whether its labels are there, and the user has changed neither their scan, nor the model, nor an option."""
        receipt = receipts.read(self.case)
        if not receipt or not os.path.isfile(self.case.labels) or not self._is_unchanged(receipt):
            return False
        made, origin = set(receipt.outputs), receipt.origin
        if isinstance(origin, EarlierOrigin) and origin.version == 1:  # only its digest says whether it had them
            made |= {"probabilities"} if self._maker.made_earlier(self.case, origin, True) else set()
        return all(role in made or self._belongs(role) for role in FROM_THE_NETWORK if self.wants(role))

    def _is_unchanged(self, receipt: Receipt) -> bool:
        origin, maker = receipt.origin, self._maker
        if not receipt.is_complete or origin is None:
            return False
        if isinstance(origin, EarlierOrigin):
            is_same = any(maker.made_earlier(self.case, origin, each) for each in (False, True))
            return is_same and receipt.scan == self._place and self._names is None and self._scan.given is None
        if origin.names != self._names or not maker.has_options_of(origin):
            return False
        return self._scan.have(origin.scan) and maker.model.have(origin.model)

    def _belongs(self, role: str) -> bool:
        """Whether an output that is there fits the labels that this run would make."""
        return any(self._is_unchanged(each) and self._is_todays(each) for each in self._vouching(role))

    def _is_todays(self, receipt: Receipt) -> bool:
        """Whether this release would make those labels again, given the same scan, model and options."""
        origin = receipt.origin
        return origin is None or (isinstance(origin, Origin) and origin.release == self._maker.release)

    def note_copies(self) -> None:
        """For a finished result. If its scan or model is a copy, the result becomes that copy's."""
        receipt = receipts.read(self.case)
        if receipt and isinstance(origin := receipt.origin, Origin):
            scan, model = [self._scan.stamp, origin.scan[1]], [self._maker.model.stamp, origin.model[1]]
            renewed = receipt._replace(scan=self._place, origin=origin._replace(scan=scan, model=model))
            if renewed != receipt:
                receipts.write(self.case, renewed)

    def is_lost(self, role: str, receipt: Receipt) -> bool:
        """Whether an output is gone, or now describes labels in another format. One that was edited is neither."""
        if not os.path.exists(self._paths[role]):
            return True
        others = [each for each in self._all_receipts() if each != receipt]
        if not others or (mark := receipts.mark(role, self._paths[role])) in receipt.outputs.get(role, []):
            return False
        return any(mark in each.outputs.get(role, []) for each in others)

    def check_replaceable(self) -> None:
        """For use before the work."""
        for role, path in self._paths.items():
            if self.wants(role):
                self._replaceable[role] = origins.describe([path])
                self.check(role)
            elif not self._request.overwrite and self._belongs(role):
                self._kept.add(role)

    def check_untouched(self) -> None:
        """For use after it, since someone may have saved a file meanwhile."""
        for role, before in self._replaceable.items():
            path = self._paths[role]
            if (
                not self._request.overwrite
                and role not in self._written
                and origins.describe([path]) not in (before, [])
            ):
                raise ValueError(f"{path} was edited while its scan was segmented: move it, or pass --overwrite")

    def check(self, role: str) -> None:
        """A file that we did not make from this scan may be somebody's ground truth, and an edited one is."""
        path = self._paths[role]
        if role == "masks" and os.path.exists(path) and not _holds_only_masks(path, self.case.labels):
            raise ValueError(f"{path} is in the way, and is more than a folder of masks: move it")
        if self._request.overwrite or not os.path.exists(path) or self.is_ours(role):
            return
        listing = [receipts.read(self.case)] if role == "labels" else self._all_receipts()
        if any(each and self._may_vouch(each) and (role in each.outputs or each.is_complete) for each in listing):
            raise ValueError(f"{path} was edited, or not written by voxboost: move it, or pass --overwrite")
        if not (role == "labels" and self._request.is_named):
            source = next(iter(self.case.sources), "this image")
            raise ValueError(f"{path} exists, and was not made from {source}: move it, or pass --overwrite")

    def _all_receipts(self) -> list[Receipt]:
        """Labels in other formats share the rest of their outputs with ours."""
        holders = dict.fromkeys([self.case.labels, *map(self.case.beside, names.LABELS)])
        return list(filter(None, (receipts.read(self.case._replace(labels=labels)) for labels in holders)))

    def _may_vouch(self, receipt: Receipt) -> bool:
        return receipt.scan == self._place or self._request.is_named

    def _vouching(self, role: str, by_role: bool = False) -> list[Receipt]:
        roles = {role, role if by_role else _SAME_FILE.get(role, role)}
        if not os.path.exists(self._paths[role]):
            return []
        candidates = [each for each in self._all_receipts() if roles & each.outputs.keys() and self._may_vouch(each)]
        mark = receipts.mark(role, self._paths[role]) if candidates else None
        return [each for each in candidates if any(mark in each.outputs.get(name, []) for name in roles)]

    def is_ours(self, role: str, by_role: bool = False) -> bool:
        return bool(self._vouching(role, by_role))

    @contextlib.contextmanager
    def writing(self, role: str, is_renewal: bool = False) -> Iterator[Path]:
        """A file to write to, which then takes its place. Wherever this stops, the receipt knows what is ours.

        A renewal describes labels that stay, so their result remains finished.
        """
        with (files.replacing_folder if role == "masks" else files.replacing)(self._paths[role]) as partial:
            yield partial
            self.check_untouched()
            self._written[role] = [receipts.mark(role, partial)]
            self._set_aside_if_unique(role)
            before = receipts.read(self.case) or Receipt(self._place, {})
            outputs = {**before.outputs, role: [*before.outputs.get(role, []), *self._written[role]]}
            is_complete = before.is_complete and is_renewal
            receipts.write(self.case, before._replace(scan=self._place, outputs=outputs, is_complete=is_complete))

    def _set_aside_if_unique(self, role: str) -> None:
        """Another release's labels, or a person's, could not be made again. The others follow from their labels."""
        path = self._paths[role]
        if role not in ("labels", "masks", "for_itk") or not os.path.exists(path):
            return
        vouching = self._vouching(role)
        if vouching and (role != "labels" or any(map(self._is_todays, vouching))):
            return
        if receipts.mark(role, path) not in self._written[role]:
            self._notes.append(f"{path} could not be made again, so what it held is kept as {set_aside.copy(path)}")

    def finish_renewal(self, labels: str) -> None:
        """`labels` is the mark of those that the outputs now describe."""
        receipt = receipts.read(self.case)
        if receipt:
            edit = None if labels in receipt.outputs.get("labels", []) else labels
            receipts.write(self.case, receipt._replace(outputs=receipt.outputs | self._written, edit=edit))

    def finish(self) -> list[str]:
        """Clears what was not asked for and no longer belongs to the labels. Gives notes for the user."""
        for role, path in self._paths.items():
            if self.wants(role) or not os.path.exists(path):
                continue
            if not self.is_ours(role, by_role=True):
                if role != "for_itk":  # which may well be another run's labels
                    self._notes.append(f"{path} does not belong to the new labels, and was left as it is")
            elif role in self._kept:
                self._written[role] = [receipts.mark(role, path)]
            else:
                shutil.rmtree(path) if role == "masks" else path.unlink()
                self._notes.append(f"removed {path}, which belonged to earlier labels")
        maker = self._maker
        fingerprints = self._scan.fingerprint(), maker.model.fingerprint()
        origin = Origin(maker.release, *fingerprints, maker.options, maker.settings, self._names)
        receipts.write(self.case, Receipt(self._place, self._written, origin, is_complete=True))
        return self._notes


def _holds_only_masks(folder: Path, labels: Path) -> bool:
    endings = (*names.NIFTI, ".nrrd", ".mha", labels.suffix.lower())
    return folder.is_dir() and all(
        path.is_file() and (path.name.lower().endswith(endings) or path.name.startswith("."))
        for path in folder.iterdir()
    )
