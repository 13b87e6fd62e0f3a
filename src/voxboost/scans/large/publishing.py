"""Whether a large result is finished, and how a new one takes its place. Nothing is replaced unasked."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from voxboost.core import files
from voxboost.scans import receipts, set_aside
from voxboost.scans.cases import Case
from voxboost.scans.formats import names
from voxboost.scans.origins import Origin
from voxboost.scans.receipts import LARGE, Receipt
from voxboost.scans.results import Maker
from voxboost.scans.stores import stored


class Publication:
    def __init__(self, case: Case, maker: Maker, scan_stamp: str, as_image: bool, overwrite: bool) -> None:
        self._case, self._maker, self._overwrite = case, maker, overwrite
        self.roles = ("preview", "record") if as_image else ("volumes", "preview", "record")
        stamp = f"{scan_stamp} as an image" if as_image else scan_stamp
        self.origin = Origin(
            maker.release, [stamp] * 2, maker.model.fingerprint(), maker.options, maker.settings, maker.names
        )

    def has_same_method(self, other: Origin) -> bool:
        """Whether that origin has this model and these options."""
        return self._maker.has_options_of(other) and self._maker.model.have(other.model)

    def _has_same_voxels(self, receipt: Receipt | None) -> bool:
        if not receipt or LARGE not in receipt.outputs or not isinstance(other := receipt.origin, Origin):
            return False
        return other.scan == self.origin.scan and self.has_same_method(other)

    def _has_same_names(self, receipt: Receipt) -> bool:
        return isinstance(receipt.origin, Origin) and receipt.origin.names == self.origin.names

    def is_finished(self) -> bool:
        receipt, labels = receipts.read(self._case), self._case.labels
        if not receipt or not self._has_same_voxels(receipt) or not self._has_same_names(receipt):
            return False
        is_there = names.has_zarr_metadata(labels) or (labels.is_file() and labels.stat().st_size > 0)
        return is_there and (receipt.is_complete or stored.mark(labels) in receipt.outputs[LARGE])

    def _why_in_the_way(self, receipt: Receipt | None) -> str:
        if not receipt:
            return "was not written by voxboost"
        if not self._has_same_voxels(receipt):
            return "is a result from another scan, model or options"
        return "is damaged" if self._has_same_names(receipt) else "holds other names for its labels"

    def check_free(self) -> None:
        """For use before the work, and again after it."""
        labels, receipt = self._case.labels, receipts.read(self._case)
        if os.path.lexists(labels) and not self._overwrite:
            raise ValueError(f"{labels} exists, and {self._why_in_the_way(receipt)}: move it, or pass --overwrite")
        for role in self.roles:
            path, ours = self._case.outputs[role], receipt.outputs.get(role, []) if receipt else []
            if path.is_dir():
                raise ValueError(f"cannot write {path}: it is a folder")
            if path.exists() and not self._overwrite and receipts.mark(role, path) not in ours:
                raise ValueError(f"{path} was edited, or belongs to another result: move it, or pass --overwrite")

    def publish(self, result: Path, descriptions: Mapping[str, Path], trash: Path) -> list[str]:
        """The result appears last, by one renaming. Gives notes for the user."""
        self.check_free()
        case, notes = self._case, []
        before = receipts.read(case) or Receipt("", {})
        unique = [case.labels] if os.path.lexists(case.labels) and not self._can_be_made_again(before) else []
        for role, path in case.outputs.items():
            if role == "labels" or not path.exists():
                continue
            is_ours = receipts.mark(role, path) in before.outputs.get(role, ())
            if role in self.roles:
                unique += [] if is_ours else [path]
            elif is_ours and role == "volumes":
                path.unlink()
            elif role in before.outputs:
                notes.append(f"{path} does not belong to the new result, and was left as it is")
        notes += [f"{path} could not be made again, so it is kept as {set_aside.move(path)}" for path in unique]
        if os.path.lexists(case.labels):
            case.labels.rename(trash)
        marks = {
            LARGE: [stored.mark(result)],
            **{role: [receipts.mark(role, descriptions[role])] for role in self.roles},
        }
        both = {role: own + (before.outputs.get(role, []) if role != LARGE else []) for role, own in marks.items()}
        receipts.write(case, Receipt(receipts.scan_of(case), both, self.origin))
        for role in self.roles:
            with files.replacing(case.outputs[role]) as partial:
                shutil.copyfile(descriptions[role], partial)
        result.rename(case.labels)
        receipts.write(case, Receipt(receipts.scan_of(case), marks, self.origin, is_complete=True))
        return notes

    def _can_be_made_again(self, receipt: Receipt) -> bool:
        is_todays = getattr(receipt.origin, "release", None) == self.origin.release
        labels = self._case.labels
        return is_todays and labels.exists() and stored.mark(labels) in receipt.outputs.get(LARGE, [])
