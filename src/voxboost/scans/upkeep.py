"""Keeps a finished result's table, preview, record and masks true to its labels, which it never touches."""

import os
from collections.abc import Callable, Iterator, Mapping

from voxboost.scans import outputs, receipts, records, stored_labels, tables
from voxboost.scans.origins import EarlierOrigin
from voxboost.scans.pipeline import Labelled, Pipeline
from voxboost.scans.receipts import Receipt
from voxboost.scans.records import Record
from voxboost.scans.results import FROM_THE_NETWORK, Results
from voxboost.scans.scan import Scan

_RELEASES = {1: "0.1.0", 2: "0.2.0"}  # by the version of their receipts


def renew(results: Results, pipeline: Pipeline, read_scan: Callable[[], Scan]) -> list[str]:
    """Gives notes for the user."""
    results.note_copies()
    case, receipt = results.case, receipts.read(results.case)
    assert receipt
    notes = [
        f"{case.outputs[role]} is missing, and needs the network: --overwrite redoes its scan"
        for role in FROM_THE_NETWORK
        if results.wants(role) and not os.path.exists(case.outputs[role])
    ]
    if results.wants("masks") and "masks" not in receipt.outputs:
        results.check("masks")
    is_changed = not receipts.are_labels_described(case, receipt)
    own_names = stored_labels.names_in(case.labels) if is_changed or receipt.edit else None
    roles = _stale_roles(results, receipt, is_changed or _has_other_names(results, own_names or pipeline.recipe.names))
    if roles or is_changed:
        mark, scan = receipts.mark("labels", case.labels), read_scan()
        is_edited = mark not in receipt.outputs.get("labels", [])
        labels = stored_labels.on_grid(case.labels, scan.grid, pipeline.recipe.reading, is_edited)
        record = _record_so_far(results, receipt, pipeline)._replace(edited=is_edited)
        labelled = pipeline.measured(Labelled(scan, labels, record), own_names if is_edited else None)
        for role in roles:
            with results.writing(role, is_renewal=True) as partial:
                outputs.describe(partial, role, case, labelled)
        results.finish_renewal(mark)
        renewed = ", ".join(case.outputs[role].name for role in roles) or "nothing"
        notes.append(f"{case.labels} {'was edited, and is' if is_edited else 'is'} kept; made {renewed} from it")
    return [*notes, *_of_other_edits(results, receipt, are_labels_edited=is_changed or bool(receipt.edit))]


def _of_other_edits(results: Results, receipt: Receipt, are_labels_edited: bool) -> Iterator[str]:
    for role, path in results.case.outputs.items():
        is_telling = role in ("for_itk", "masks") or (are_labels_edited and role in outputs.DESCRIPTIONS)
        if is_telling and role in receipt.outputs and os.path.exists(path) and not results.is_ours(role):
            yield f"{path} was edited, and is left as it is. The cohort's files follow {results.case.labels}."


def _stale_roles(results: Results, receipt: Receipt, is_outdated: bool) -> list[str]:
    """An output that was edited is never among them."""
    roles = [role for role in outputs.DESCRIPTIONS if results.wants(role) or role in receipt.outputs]
    paths = results.case.outputs
    lost = [role for role in roles if results.is_lost(role, receipt) and results.wants(role)]
    if lost == ["record"] and "record" not in receipt.outputs and not is_outdated:  # the first release wrote none
        return []
    present = [role for role in roles if is_outdated and os.path.exists(paths[role]) and results.is_ours(role)]
    return [role for role in roles if role in (*lost, *present)]


def _has_other_names(results: Results, names: Mapping[int, str]) -> bool:
    record = records.read(results.case.outputs["record"])
    listed = record.structures if record else tables.read_volumes(results.case.volumes)
    if listed is None or not results.is_ours("record" if record else "volumes"):
        return False
    own = {each.label: each.name for each in listed if each.name}
    return own != {label: name for label, name in names.items() if label and name}


def _record_so_far(results: Results, receipt: Receipt, pipeline: Pipeline) -> Record:
    """Without the old one, how the labels were made is known only in part."""
    case, origin = results.case, receipt.origin
    if not results.is_lost("record", receipt) and (record := records.read(case.outputs["record"])):
        return record
    assert origin
    release = _RELEASES[origin.version] if isinstance(origin, EarlierOrigin) else origin.release
    return Record(case.name, {**pipeline.method(), "voxboost": release}, (), list(map(str, case.sources)))
