"""nnU-Net's readers for TIFF stacks and for pictures, which ignore all that a file says about its voxels."""

import math
from collections.abc import Sequence

import numpy

from voxboost.scans import formats
from voxboost.scans.formats import sidecars, voxel_sizes
from voxboost.scans.scan import Grid, by

_UNITS = (1.0, 1e-3, 1e-6)  # mm, µm and nm, in millimetres
_NEAR = 3  # a factor small enough that centimetres and ångströms do not pass for one of those


class Stacks:
    """Tiff3DIO. It takes the spacing from a sidecar, in whatever unit the model's author chose."""

    def reading(self, grid: Grid) -> tuple[Grid, list[str]]:
        axes = "".join(grid.stored_axes)
        if grid.is_picture:
            if len(axes) < 3 or not axes.endswith("YX"):
                raise ValueError("it is one picture, and the model was trained on stacks")
            grid = grid._replace(size=(*grid.size[:2], grid.stored_axes[axes[0]]), is_picture=False)
        elif len(axes) == 3 and not axes.endswith("YX"):
            raise ValueError(f"its axes are {axes}, which nnU-Net would take as ZYX: save it in the model's order")
        notes = list(formats.as_stated(grid)[1])
        bare = sidecars.spacing_in(grid.sidecar) if grid.sidecar else None
        if bare and not grid.has_voxel_size:  # previews and labels get its proportions
            return grid._replace(
                spacing=bare, affine=voxel_sizes.unplaced(grid.size, bare).affine, bare_spacing=bare
            ), []
        if bare and not any(numpy.allclose(numpy.multiply(bare, unit), grid.spacing, 1e-2, 0) for unit in _UNITS):
            notes.append(
                f"the network takes its voxels as {by(bare)}, from {grid.sidecar}, but its volumes are for voxels of "
                f"{by(grid.spacing)} mm"
            )
        elif not bare and grid.has_voxel_size:
            notes.append(
                f"it has no spacing in a sidecar, so its voxels of {by(grid.spacing)} mm are put in the model's unit; "
                "they are left as they are if the model was trained without sidecars"
            )
        return grid._replace(bare_spacing=bare), notes

    def stated_spacing(self, grid: Grid) -> tuple[float, ...]:
        return grid.bare_spacing or (1, 1, 1)

    def spacing(self, grid: Grid, usual: Sequence[float]) -> tuple[float, ...]:
        """Where nnU-Net would take a missing spacing as 1, that is right only if training did the same."""
        if grid.bare_spacing or set(usual) == {1}:
            return self.stated_spacing(grid)
        remedy = f'put {{"spacing": [z, y, x]}} in {grid.sidecar}' if grid.sidecar else "give it as TIFF with a sidecar"
        if not grid.has_voxel_size:
            raise ValueError(f"it does not state its voxel size, which the model needs: pass --voxel-size, or {remedy}")
        for unit in _UNITS:
            if abs(math.log(min(grid.spacing) / unit / min(usual))) <= math.log(_NEAR):
                return tuple(float(f"{length / unit:.12g}") for length in grid.spacing)
        raise ValueError(
            f"its voxels of {by(grid.spacing)} mm are far from the model's {by(usual[::-1])} in mm, µm and nm alike, "
            f"so the model's unit is unknown: {remedy}"
        )


class Pictures:
    """NaturalImage2DIO. It never resamples."""

    def reading(self, grid: Grid) -> tuple[Grid, list[str]]:
        are_colours = len(grid.stored_axes) == 3 and grid.size[2] in (3, 4)  # as scikit-image takes them
        if grid.size[2] > 1 and not are_colours:
            raise ValueError(f"it has {grid.size[2]} slices, and the model was trained on single pictures")
        return grid._replace(size=(*grid.size[:2], 1), is_picture=True, is_oriented=False), []

    def stated_spacing(self, grid: Grid) -> tuple[float, ...]:
        return 1, 1, 999

    def spacing(self, grid: Grid, usual: Sequence[float]) -> tuple[float, ...]:
        return self.stated_spacing(grid)


NAMED: dict[str, Stacks | Pictures] = {"Tiff3DIO": Stacks(), "NaturalImage2DIO": Pictures()}
