"""What the reader that the plans name makes of a file's header."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from voxboost.integrations.nnunet import plain_readers
from voxboost.integrations.nnunet.plans import Unsupported
from voxboost.scans.formats import names, nifti
from voxboost.scans.scan import Grid, by


class Reader(NamedTuple):
    uses_itk: bool  # or else nibabel
    reorients: bool  # to RAS
    plain: plain_readers.Stacks | plain_readers.Pictures | None = None  # in place of either, for TIFF or pictures

    @classmethod
    def named(cls, name: str) -> "Reader":
        if name in plain_readers.NAMED:
            return cls(False, False, plain_readers.NAMED[name])
        if name.removesuffix("WithReorient") not in ("SimpleITKIO", "NibabelIO"):
            raise Unsupported(f"the image reader {name} is not supported")
        return cls(name.startswith("SimpleITK"), name.endswith("WithReorient"))

    @property
    def needs_voxel_size(self) -> bool:
        """The others have stand-ins or sidecars, and `spacing` asks for a size where those will not do."""
        return not self.plain

    def trained_on(self, file_ending: str | None) -> str | None:
        """The dataset's ending, unless ITK read TIFF files or pictures for it, in a way that we do not follow."""
        return file_ending if self.plain or file_ending not in (*names.TIFF, *names.PICTURES) else None

    def reading(self, stated: Grid) -> tuple[Grid, list[str]]:
        """The grid with this reader's voxel size and orientation, still in millimetres; and notes for the user."""
        if self.plain:
            return self.plain.reading(stated._replace(calibration=None))  # they were trained on stored values
        if stated.is_picture:
            raise ValueError("it is not a 3D scan but one picture, and the model's reader takes volumes")
        grid, notes = stated if stated.header is None else self._of_nifti(stated), []
        if abs(grid.voxel_millilitres / stated.voxel_millilitres - 1) > 1e-3:
            used, other = by(grid.spacing), by(stated.spacing)
            notes.append(
                f"its pixdim gives voxels of {used} mm, and is used as in nnU-Net, but its sform gives {other}"
            )
        elif stated.header is not None and grid.spacing != nifti.pixdim(grid):
            notes += nifti.disagreements(grid)
        if self.uses_itk and grid.calibration and grid.calibration.polynomial:
            notes.append("its ImageJ calibration is applied, which is wrong if the model was trained on such files")
        if self._ignores_unit(grid):
            notes.append(
                f"its lengths are in units of {grid.unit:g} mm. The model's reader ignores that, so the network takes "
                f"its voxels as {by(self.spacing(grid))}; the table of volumes is in true millilitres"
            )
        if not self.reorients:
            return grid, notes
        if self.uses_itk:
            from voxboost.scans.formats import itk

            grid = grid._replace(axis_codes=itk.axis_codes(grid))
        return grid._replace(is_oriented=True), notes  # each library makes one up for a file that has none

    def _of_nifti(self, grid: Grid) -> Grid:
        if nifti.states_one_grid(grid):
            return grid
        if not self.uses_itk:
            return nifti.with_sizes(grid, nifti.pixdim_once_reoriented(grid) if self.reorients else nifti.pixdim(grid))
        from voxboost.scans.formats import itk

        theirs = itk.reading_of(grid)
        # ITK drops a tilt, and with it the true volume of a voxel.
        keeps_tilt = grid.tilt and theirs.orientation == grid.orientation
        return nifti.with_sizes(grid if keeps_tilt else theirs, nifti.pixdim(grid))

    def properties(self, grid: Grid) -> tuple[dict[str, Any], str]:
        """What it needs to write labels for a grid from `reading`, and the orientation that it takes them in."""
        if self.plain:
            return {"spacing": list(self.plain.stated_spacing(grid)[::-1])}, grid.orientation
        from voxboost.scans.formats import itk

        grid = grid._replace(spacing=self.spacing(grid))
        stated = grid.affine / numpy.array([[grid.unit if self._ignores_unit(grid) else 1]] * 3 + [[1]])
        orientation = "RAS" if self.reorients else grid.orientation
        turned = grid._replace(affine=stated).turned(orientation)
        own: dict[str, Any]
        if self.uses_itk:
            own = {"sitk_stuff": {**itk.placement(turned), "original_orientation": grid.orientation}}
        else:
            own = {"nibabel_stuff": {"original_affine": stated, "reoriented_affine": turned.affine}}
        return {**own, "spacing": list(turned.spacing[::-1])}, orientation

    def _ignores_unit(self, grid: Grid) -> bool:
        """Only ITK converts to millimetres, and only from NIfTI."""
        return grid.unit != 1 and (not self.uses_itk or bool(grid.unit_names))

    def spacing(self, grid: Grid, usual: Sequence[float] = (1, 1, 1)) -> tuple[float, ...]:
        """Of a grid from `reading`, in the unit of the plans. `usual` is that of the training scans."""
        if self.plain:
            return self.plain.spacing(grid, usual)
        if not self._ignores_unit(grid):
            return grid.spacing
        return tuple(float(f"{length / grid.unit:.15g}") for length in grid.spacing)  # the file's own digits again
