"""Says how today's version would make a finished result differently, without making it again."""

from collections.abc import Callable, Iterator

from voxboost.scans import formats, receipts, records
from voxboost.scans.cases import Case
from voxboost.scans.formats import names, nifti
from voxboost.scans.orientation.probes import Probe
from voxboost.scans.orientation.witnesses import Witnesses
from voxboost.scans.origins import Origin
from voxboost.scans.pipeline import Pipeline
from voxboost.scans.scan import Grid, Scan, Series, Source
from voxboost.segmenter.method import Method


class Differences:
    def __init__(self, method: Method, pipeline: Pipeline, witnesses: Witnesses) -> None:
        self._method, self._pipeline, self._witnesses = method, pipeline, witnesses
        self._recipe, self._settings = method.recipe, method.settings()
        self._is_probed = False

    def of(self, case: Case, read_scan: Callable[[], Scan]) -> Iterator[str]:
        """Each completes "today's version would"."""
        receipt = receipts.read(case)
        if isinstance(origin := receipt and receipt.origin, Origin):
            then = origin.settings
            changed = [name for name, value in self._settings.items() if name != "networks" and then.get(name) != value]
            yield from (
                f"take {self._settings[name]} for the {name}, where it took {then.get(name)}" for name in changed
            )
        elif origin:
            yield from self._since(origin.version, case, read_scan)

    def _since(self, version: int, case: Case, read_scan: Callable[[], Scan]) -> Iterator[str]:
        recipe, stated = self._recipe, formats.read_grid(case.sources[0])
        grid, _ = recipe.reading(stated)
        if not grid.has_voxel_size:
            yield (
                "ask for the voxel size"
                if recipe.needs_voxel_size
                else "give no millilitres, as there is no voxel size"
            )
        elif recipe.is_bundle:
            yield "follow the bundle exactly as MONAI does, which changes some labels, above all at halfway ties"
        elif grid.is_oriented and (then := self._orientation_then(version, case)):
            now = self._pipeline.chooser.known(grid) or self._witnesses.choice_for(case, read_scan())
            if now.orientation != then:
                yield f"give the model the scan as {now.orientation}, where it got {then}"
        if grid.calibration:
            yield "apply ImageJ's calibration to the scan's values"
        if version == 1 and not all(map(self._was_read_alike, case.sources)):
            yield "read the scan's geometry or values otherwise"
        if any(stage.has_own_trainer for stage in recipe.stages()):
            yield "build the network through its trainer's own class, which may give another"
        if version == 1 and self._method.precision != "float32":
            yield "run in half precision"
        activation = None if recipe.is_bundle or recipe.for_nnunet else self._activation(read_scan)
        if activation == "sigmoid" or (activation and case.outputs["probabilities"].exists()):
            yield f"give the model's probabilities no second {activation}"
        if case.labels.name.lower().endswith(names.DICOM_SEG):
            yield "code the segments by their anatomy" + ", and state the true slice spacing" * bool(grid.tilt)
        elif case.labels.name.lower().endswith(names.SLICER) and recipe.regions and recipe.for_nnunet:
            yield "name the segments by what the regions leave of each other, as the table now does"

    def _orientation_then(self, version: int, case: Case) -> str | None:
        if version == 1:  # it assumed RAS
            return None if self._method.options.orientation else self._recipe.orientation or "RAS"
        record = records.read(case.outputs["record"])
        return record.orientation.get("given to the model") if record else None

    def _activation(self, read_scan: Callable[[], Scan]) -> str | None:
        """One window tells."""
        if not self._is_probed:
            scan = read_scan()
            Probe(self._pipeline.predictor, scan).entropies([self._recipe.orientation_for(scan.grid)])
            self._is_probed = True
        return self._pipeline.predictor.activation_seen()

    def _was_read_alike(self, source: Source) -> bool:
        """By the first release."""
        stated: Grid = formats.read_grid(source)
        grid, notes = self._recipe.reading(stated)
        if isinstance(source, Series):
            from voxboost.scans.formats import dicom

            is_same = not grid.tilt and dicom.is_classic_monochrome2(source)
        elif stated.header is None:
            is_same = stated.unit == 1  # or else its labels lost the unit
        else:
            is_same = not notes and nifti.agrees_with_pixdim(stated) and grid.orientation == stated.orientation
        return is_same and grid.is_oriented == stated.is_oriented
