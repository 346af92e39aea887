"""Save a reduced case as a bundle of its own."""

import json
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..._bundle.integrity import lost_files
from ..._bundle.manifest import COLLATION, FROZEN, Manifest, StepInfo, collate_file, dataset_sample_file, items_file
from ..._bundle.migrate import read_collation
from ..._bundle.pending import keep_out_of_git
from ..._bundle.saving import add_file, save_bundle
from ..._replay.trial import Trial

_REPLACEMENTS = 2  # healthy steps of each loop
_CHUNK = 16 * 2**20  # bytes


def save_reduced(source: Path, manifest: Manifest, trial: Trial, healthy: list[StepInfo], dirpath: Path) -> Path:
    """Save the trial's steps and snapshot as a new bundle in `dirpath`, and return its folder.

    A few `healthy` steps are numbered before the snapshot, so that a replay can use their samples but does not run
    them.
    """
    loops = dict.fromkeys(info.loop for info in trial.steps)
    needed = {info.serial for info in trial.steps}
    spare = [info for info in healthy if info.serial not in needed]
    replacements = []
    for loop in loops:
        replacements += [info for info in spare if info.loop == loop][-_REPLACEMENTS:]
    kept = [*replacements, *trial.steps]
    steps = [replace(info, serial=serial, suspect=info is kept[-1]) for serial, info in enumerate(kept)]
    serials = {info.serial: serial for serial, info in enumerate(kept)}
    items = {serial: serials[serial] for serial in manifest.items if serial in serials}
    snapshot = replace(trial.snapshot, serial=len(replacements))
    files = {new.file: _chunks(source / old.file) for new, old in zip(steps, kept, strict=True)}
    snapshots = [snapshot]
    if later := manifest.with_more_functions(trial.snapshot):
        snapshots.append(replace(later, serial=len(kept)))  # after every step, so no replay starts there
        files[snapshots[-1].file] = _chunks(source / later.file)
    cause = replace(manifest.cause, step=steps[-1].step, witness_log=None)  # the witness saw the run's batches
    reduced = replace(
        manifest,
        run_id=uuid.uuid4().hex,
        cause=cause,
        steps=steps,
        snapshots=snapshots,
        items=[*items.values()],
        follows=None,
        history=[],
    )
    optional = {items_file(new): items_file(old) for old, new in items.items()}
    of_loaders = [*map(collate_file, manifest.collates), *map(dataset_sample_file, manifest.dataset_samples)]
    optional |= {name: name for name in of_loaders}
    lost = lost_files(source, manifest)
    files |= {new: _chunks(source / old) for new, old in optional.items() if old not in lost}
    # What is lost stays listed, so that a replay of the new bundle knows of it too.
    reduced = replace(reduced, files={new: manifest.files[old] for new, old in optional.items() if old in lost})
    files[snapshot.file] = _chunks(source / trial.snapshot.file)
    if any(each.frozen for each in snapshots):
        files[FROZEN] = _chunks(source / FROZEN)
    folder = save_bundle(dirpath, reduced, files)
    keep_out_of_git(folder)
    probes = read_collation(source)
    own = [probe | {"serial": serials[probe["serial"]]} for probe in probes if probe["serial"] in serials]
    if own:
        add_file(folder, COLLATION, json.dumps(own))
    return folder


def _chunks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as opened:
        yield from iter(lambda: opened.read(_CHUNK), b"")
