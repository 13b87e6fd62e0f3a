"""A case's output files: whether they are finished, and which of them may be replaced."""

import contextlib
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from voxboost.core import files
from voxboost.scans import receipts
from voxboost.scans.cases import OPTIONAL, Case
from voxboost.scans.formats import names
from voxboost.scans.receipts import Receipt


class Request(NamedTuple):
    """What the user asked to have written."""

    settings: object  # all that shapes a result, apart from its scan
    extras: Collection[str] = ()  # among `OPTIONAL`
    overwrite: bool = False
    is_named: bool = False  # the labels' own file was given, rather than a folder
    # The settings as a version 1 receipt lists them, if that release read this case as we do.
    earlier_settings: Callable[[Case], object | None] = lambda case: None


class Results:
    """Make it before the scan is read, so that a scan that changes meanwhile does not pass as finished."""

    def __init__(self, case: Case, request: Request) -> None:
        self.case, self._request = case, request
        self._paths = case.outputs
        self._scan, self._state = receipts.scan_of(case), receipts.state_of(case, request.settings)
        self._written: dict[str, list[str]] = {}
        self._replaceable: dict[str, object] = {}  # each output as it was when that was decided
        self._kept: set[str] = set()  # outputs that were not asked for, but will still belong to the labels

    def wants(self, role: str) -> bool:
        return role not in OPTIONAL or role in self._request.extras

    def is_finished(self) -> bool:
        receipt = receipts.read(self.case)
        if not receipt or receipt.scan != self._scan or not os.path.isfile(self.case.labels):
            return False
        if not all(map(self._is_ours, self._request.extras)):
            return False
        if receipt.state == self._state:
            roles = {"volumes", "preview"} | ({"record"} & receipt.outputs.keys())
            return not any(self._is_lost(role, receipt) for role in roles)
        earlier = self._request.earlier_settings(self.case)
        return earlier is not None and receipt.state == receipts.state_of(self.case, earlier)

    def _is_lost(self, role: str, receipt: Receipt) -> bool:
        """Whether an output is gone, or now describes labels in another format. One that was edited is neither."""
        if not os.path.isfile(self._paths[role]):
            return True
        others = [each for each in self._all_receipts(role) if each != receipt]
        if not others or (mark := receipts.mark(role, self._paths[role])) in receipt.outputs.get(role, []):
            return False
        return any(mark in each.outputs.get(role, []) for each in others)

    def check_replaceable(self) -> None:
        """For use before the work."""
        for role, path in self._paths.items():
            if self.wants(role):
                self._replaceable[role] = receipts.describe([path])
                self._check(role)
            elif not self._request.overwrite and any(each.state == self._state for each in self._vouching(role)):
                self._kept.add(role)

    def check_untouched(self) -> None:
        """For use after it, since someone may have saved a file meanwhile."""
        for role, before in self._replaceable.items():
            path = self._paths[role]
            if (
                not self._request.overwrite
                and role not in self._written
                and receipts.describe([path]) not in (before, [])
            ):
                raise ValueError(f"{path} was edited while its scan was segmented: move it, or pass --overwrite")

    def _check(self, role: str) -> None:
        """A file that we did not make from this scan may be somebody's ground truth, and an edited one is."""
        path = self._paths[role]
        if role == "masks" and os.path.exists(path) and not _holds_only_masks(path):
            raise ValueError(f"{path} is in the way, and is more than a folder of masks: move it")
        if self._request.overwrite or not os.path.exists(path) or self._is_ours(role):
            return
        if any(role in each.outputs or each.state for each in self._receipts(role)):
            raise ValueError(f"{path} was edited, or not written by voxboost: move it, or pass --overwrite")
        if not (role == "labels" and self._request.is_named):
            raise ValueError(
                f"{path} exists, and was not made from {self.case.sources[0]}: move it, or pass --overwrite"
            )

    def _all_receipts(self, role: str) -> list[Receipt]:
        """Those that may list an output. Labels in other formats share the rest with ours."""
        case = self.case
        holders = [case.labels, *([] if role == "labels" else map(case.beside, names.WRITABLE))]
        found = (receipts.read(case._replace(labels=labels)) for labels in dict.fromkeys(holders))
        return [each for each in found if each]

    def _receipts(self, role: str) -> list[Receipt]:
        """Those that may vouch for it."""
        return [each for each in self._all_receipts(role) if each.scan == self._scan or self._request.is_named]

    def _vouching(self, role: str) -> list[Receipt]:
        candidates = [each for each in self._receipts(role) if role in each.outputs]
        if not candidates or not os.path.exists(self._paths[role]):
            return []
        mark = receipts.mark(role, self._paths[role])
        return [each for each in candidates if mark in each.outputs[role]]

    def _is_ours(self, role: str) -> bool:
        return bool(self._vouching(role))

    @contextlib.contextmanager
    def writing(self, role: str) -> Iterator[Path]:
        """A file to write to, which then takes its place. Wherever this stops, the receipt knows what is ours."""
        with (files.replacing_folder if role == "masks" else files.replacing)(self._paths[role]) as partial:
            yield partial
            self.check_untouched()
            self._written[role] = [receipts.mark(role, partial)]
            before = receipts.read(self.case)
            outputs = before.outputs if before else {}
            outputs[role] = [*outputs.get(role, []), *self._written[role]]
            receipts.write(self.case, Receipt(self._scan, "", outputs))

    def finish(self) -> list[str]:
        """Clears what was not asked for and no longer belongs to the labels. Gives notes for the user."""
        notes = []
        for role, path in self._paths.items():
            if self.wants(role) or not os.path.exists(path):
                continue
            if not self._is_ours(role):
                notes.append(f"{path} does not belong to the new labels, and was left as it is")
            elif role in self._kept:
                self._written[role] = [receipts.mark(role, path)]
            else:
                shutil.rmtree(path) if role == "masks" else path.unlink()
                notes.append(f"removed {path}, which belonged to earlier labels")
        receipts.write(self.case, Receipt(self._scan, self._state, self._written))
        return notes


def _holds_only_masks(folder: Path) -> bool:
    return folder.is_dir() and all(
        path.is_file() and (names.is_writable(path) or path.name.startswith(".")) for path in folder.iterdir()
    )
