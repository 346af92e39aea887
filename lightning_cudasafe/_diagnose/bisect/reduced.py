"""Seal a reduced case as a bundle of its own."""

import json
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..._bundle.integrity import lost_files, read_collation
from ..._bundle.manifest import COLLATION, FROZEN, Manifest, StepRecord, census_file, collate_file, items_file
from ..._bundle.pending import keep_out_of_git
from ..._bundle.seal import add_file, seal
from ..._replay.trial import Trial

_DONORS = 2
_CHUNK = 16 * 2**20


def seal_reduced(source: Path, manifest: Manifest, trial: Trial, healthy: list[StepRecord], dirpath: Path) -> Path:
    """A few `healthy` steps are numbered before the anchor, so that a replay borrows their samples but skips them."""
    loops = dict.fromkeys(record.loop for record in trial.steps)
    needed = {record.serial for record in trial.steps}
    spare = [record for record in healthy if record.serial not in needed]
    donors = [r for loop in loops for r in [r for r in spare if r.loop == loop][-_DONORS:]]
    kept = [*donors, *trial.steps]
    steps = [replace(record, serial=serial, suspect=record is kept[-1]) for serial, record in enumerate(kept)]
    serials = {record.serial: serial for serial, record in enumerate(kept)}
    items = {serial: serials[serial] for serial in manifest.items if serial in serials}
    anchor = replace(trial.anchor, serial=len(donors))
    files = {new.file: _chunks(source / old.file) for new, old in zip(steps, kept, strict=True)}
    anchors = [anchor]
    if later := manifest.with_more_functions(trial.anchor):
        anchors.append(replace(later, serial=len(kept)))  # after every step, so no replay starts there
        files[anchors[-1].file] = _chunks(source / later.file)
    cause = replace(manifest.cause, step=steps[-1].step, testimony=None)  # that was of other batches
    reduced = replace(
        manifest,
        run_id=uuid.uuid4().hex,
        cause=cause,
        steps=steps,
        anchors=anchors,
        items=[*items.values()],
        follows=None,
        history=[],
    )
    optional = {items_file(new): items_file(old) for old, new in items.items()}
    optional |= {name: name for name in [*map(collate_file, manifest.collates), *map(census_file, manifest.censuses)]}
    lost = lost_files(source, manifest)
    files |= {new: _chunks(source / old) for new, old in optional.items() if old not in lost}
    # What is lost stays listed, so that a replay of the new bundle knows of it too.
    reduced = replace(reduced, files={new: manifest.files[old] for new, old in optional.items() if old in lost})
    files[anchor.file] = _chunks(source / trial.anchor.file)
    if any(each.frozen for each in anchors):
        files[FROZEN] = _chunks(source / FROZEN)
    folder = seal(dirpath, reduced, files)
    keep_out_of_git(folder)
    probes = read_collation(source)
    if own := [probe | {"serial": serials[probe["serial"]]} for probe in probes if probe["serial"] in serials]:
        add_file(folder, COLLATION, json.dumps(own))
    return folder


def _chunks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as opened:
        yield from iter(lambda: opened.read(_CHUNK), b"")
