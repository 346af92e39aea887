"""Seal a reduced case as a bundle of its own."""

import json
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._bundle.integrity import read_collation
from ..._bundle.manifest import COLLATION, FROZEN, Manifest, StepRecord
from ..._bundle.seal import add_file, seal
from ..._replay.trial import Trial

_DONORS = 2
_CHUNK = 16 * 2**20


def seal_reduced(source: Path, manifest: Manifest, trial: Trial, healthy: list[StepRecord], dirpath: Path) -> Path:
    """A few `healthy` steps are numbered before the anchor, so that a replay borrows their samples but skips them."""
    loops = dict.fromkeys((record.step.stage, record.step.dataloader_idx) for record in trial.steps)
    needed = {record.serial for record in trial.steps}
    spare = [record for record in healthy if record.serial not in needed]
    donors = [
        r for loop in loops for r in [r for r in spare if (r.step.stage, r.step.dataloader_idx) == loop][-_DONORS:]
    ]
    kept = [*donors, *trial.steps]
    probes = read_collation(source)
    reordering = _reordering_loaders(manifest, probes)
    probed = {(probe["serial"], probe["loader"]) for probe in probes}
    steps = [
        replace(_with_known_order(record, reordering, probed), serial=serial, suspect=record is kept[-1])
        for serial, record in enumerate(kept)
    ]
    anchor = replace(trial.anchor, serial=len(donors))
    files = {new.file: _chunks(source / old.file) for new, old in zip(steps, kept, strict=True)}
    cause = replace(manifest.cause, step=steps[-1].step)
    reduced = replace(manifest, run_id=uuid.uuid4().hex, cause=cause, steps=steps, anchors=[anchor])
    files[anchor.file] = _chunks(source / trial.anchor.file)
    if anchor.frozen:
        files[FROZEN] = _chunks(source / FROZEN)
    folder = seal(dirpath, reduced, files)
    serials = {record.serial: serial for serial, record in enumerate(kept)}
    if own := [probe | {"serial": serials[probe["serial"]]} for probe in probes if probe["serial"] in serials]:
        add_file(folder, COLLATION, json.dumps(own))
    return folder


def _reordering_loaders(manifest: Manifest, probes: list[dict[str, Any]]) -> set[int]:
    drawn = {(record.serial, feed.loader): feed.indices for record in manifest.steps for feed in record.feeds}
    return {probe["loader"] for probe in probes if probe["indices"] != drawn[probe["serial"], probe["loader"]]}


def _with_known_order(record: StepRecord, reordering: set[int], probed: set[tuple[int, int]]) -> StepRecord:
    """The probes that showed a collate function to reorder its samples may be among those left behind."""
    unknown = [
        feed for feed in record.feeds if feed.loader in reordering and (record.serial, feed.loader) not in probed
    ]
    return replace(record, feeds=[replace(feed, indices=None) if feed in unknown else feed for feed in record.feeds])


def _chunks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as opened:
        yield from iter(lambda: opened.read(_CHUNK), b"")
