"""What a `Segmenter` gives for one scan."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import nibabel
import numpy

from voxboost.scans import cases, outputs, shared_files
from voxboost.scans.cases import Case
from voxboost.scans.formats import images, names, nifti
from voxboost.scans.origins import Inputs
from voxboost.scans.pipeline import Labelled
from voxboost.scans.results import Maker, Request, Results, extras_for
from voxboost.segmenter import runs
from voxboost.segmenter.method import Method


class Segmentation:
    """Labels on a scan's own grid, and what was measured.

    Attributes:
        labels: A read-only array [i, j, k], in nibabel's order of axes.
        affine: From (i, j, k) to millimetres towards the right, anterior and superior.
        names: Of the labels that have one, by their numbers.
        structures: The `label`, `name`, `voxels`, `millilitres` and `means` of each that is named or present.
        confidence: From 0 to 1, or None if nothing was labelled.
        probabilities: Float32 [classes, i, j, k], if they were asked for.
        orientation: That the model got the scan in, or None if the scan has none.
        notes: What was unusual about it.
    """

    def __init__(
        self,
        labelled: Labelled,
        probabilities: numpy.ndarray | None,
        image: Any,
        source: tuple[Case, Inputs],
        making: tuple[Method, Maker],
        warn: Callable[[str], None],
    ) -> None:
        """`image` is what was given in memory, if anything was."""
        self._labelled, self._image, self._warn = labelled, image, warn
        (self._case, self._inputs), (self._method, self._maker) = source, making
        self._protected = [path.absolute() for path in (*self._method.files, *_files_of(image))]
        scan, labels, record = labelled
        labels.flags.writeable = False  # so that they stay those that were measured
        self.labels, self.affine = labels.T, scan.grid.affine.copy()
        self.structures, self.confidence = list(record.structures), record.confidence
        self.names = {each.label: each.name for each in record.structures if each.name}
        self.probabilities = None if probabilities is None else probabilities.swapaxes(1, 3)
        self.orientation, self.notes = record.orientation["given to the model"], [*record.notes, *record.doubts]

    def __repr__(self) -> str:
        found = sum(bool(each.voxels) for each in self.structures)
        return f"<Segmentation of {self._case.name}: {self.labels.shape}, {found} found, confidence {self.confidence}>"

    @property
    def volumes(self) -> dict[int, float | None]:
        """In millilitres, by label. None if the scan has no voxel size."""
        return {each.label: each.millilitres for each in self.structures}

    def image(self) -> Any:
        """A copy of the labels, as the kind of image that was given; for a file, as nibabel's."""
        scan, labels, _ = self._labelled
        if self._image is not None:
            return images.like(self._image, labels, scan.grid)
        header = nifti.header_for(scan.grid, labels.T.shape, labels.dtype)
        kind = nibabel.Nifti2Image if nibabel.Nifti2Header.may_contain_header(header) else nibabel.Nifti1Image
        return images.like(kind.from_bytes(header + labels.tobytes()), labels, scan.grid)

    def save(
        self, path: str | os.PathLike[str], *, masks: bool = False, npz: bool = False, overwrite: bool = False
    ) -> None:
        """Writes what `voxboost segment -o FILE` does: the labels, with their table, preview, record and names.

        Probabilities are written if it has them. `npz` adds them in nnU-Net's form.
        """
        output, export = Path(path), self._method.recipe.for_nnunet
        if not names.is_writable(output):
            raise ValueError(f"cannot write {output}: labels can be {', '.join(names.LABELS)}")
        if npz and (self.probabilities is None or not export):
            raise ValueError("npz is for an nnU-Net model's results that were made with probabilities=True")
        case = self._case._replace(labels=output, name=self._case.name if self._case.sources else names.stem(output))
        if clashes := cases.collisions([case], self._protected):
            raise ValueError(clashes[0])
        extras = extras_for(probabilities=self.probabilities is not None, npz=npz, masks=masks)
        request = Request(self._maker, extras, overwrite, is_named=True)
        runs.prepare_output(output, True, set())
        results, (scan, labels, record) = Results(case, request, self._inputs), self._labelled
        results.check_replaceable()
        outputs.check(case)
        if self.probabilities is not None:
            with (
                outputs.probabilities_file(results, scan.grid, export) as file,
                file.open(len(self.probabilities), labels.shape, False) as array,
            ):
                array[:] = self.probabilities.swapaxes(1, 3)
        record = record._replace(case=case.name, method=self._method.shown())
        notes = outputs.write(results, Labelled(scan, labels, record))
        _, more = shared_files.write(runs.shared_run(self._method, request, output), [case], [], [])
        for text in (*notes, *more):
            self._warn(text)


def _files_of(image: Any) -> Iterator[Path]:
    """Those that nibabel or MONAI loaded it from."""
    for each in image if isinstance(image, (list, tuple)) else [image]:
        name = (
            each.get_filename() if hasattr(each, "get_filename") else getattr(each, "meta", {}).get("filename_or_obj")
        )
        if isinstance(name, str):
            yield Path(name)
