"""After a witnessed crash, read the batch's records again to see which of them hold the bad value.

A row's place says nothing once a collate function has sorted or padded, or a dataset has tried another record.
"""

import json
import re
import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from .._base import rng, secrets
from .._bundle.containers import copied
from .._bundle.manifest import read_manifest
from .._bundle.revive import CPU
from .._bundle.seal import add_file
from .._live.fields import Match, find_in_batch, holds
from .._live.finding import find_fault
from .._report.from_json import from_plain
from .._report.model import Record
from .._trace.layout import leaves_of
from .records import ANOTHERS, Describe, read_item

_FILE = "triggers.json"
_SECONDS = 10
_READINGS = 4  # of a record whose row was bad: a random crop may miss the pixel


def save_triggers(folder: Path, loaders: dict[int, DataLoader[Any]], describe: Describe | None) -> None:
    manifest = read_manifest(folder)
    finding = find_fault(manifest.cause, manifest.setup)
    match = finding and find_in_batch(finding, folder, manifest)
    if not (match and match.feed and match.feed.indices and match.feed.loader in loaders):
        return
    loader, found = loaders[match.feed.loader], []

    def read() -> None:
        with suppress(Exception):  # the dataset may not work outside its workers
            found.append(_triggers(loader, match, describe))

    states = rng.StateReader(CPU).read()
    thread = threading.Thread(target=read, daemon=True)  # or it may hang
    thread.start()
    thread.join(_SECONDS)
    rng.set_states(states, CPU)
    if found:
        records = {index: asdict(secrets.known().scrub_fields(record)) for index, record in found[0].items()}
        add_file(folder, _FILE, json.dumps(records))


def saved_triggers(folder: Path) -> dict[int, Record] | None:
    """By dataset index. None if the records could not be read."""
    with suppress(OSError, ValueError, TypeError):
        return {
            int(index): from_plain(Record, each) for index, each in json.loads((folder / _FILE).read_bytes()).items()
        }
    return None


def _triggers(loader: DataLoader[Any], match: Match, describe: Describe | None) -> dict[int, Record]:
    assert match.feed and match.feed.indices
    indices, rows = match.feed.indices, match.rows
    found = {}
    for index in indices if rows is None else [indices[row] for row in rows]:
        for _ in range(1 if rows is None else _READINGS):
            item, record, source = read_item(loader.dataset, index, describe)
            if source != ANOTHERS and _holds_the_value(loader.collate_fn([copied(item)]), match):
                found[index] = record
                break
    return found


def _holds_the_value(alone: Any, match: Match) -> bool:
    assert match.feed
    wanted = _field(match.inputs[0], match.feed)
    fields = [part for path, part in leaves_of(alone, match.feed.path).items() if _field(path, match.feed) == wanted]
    return any(holds(field.cpu(), match.values) for field in fields)


def _field(path: str, feed: Any) -> str:
    """Its name. A graph stores its fields one level down, and a detector's targets have a place for each sample."""
    within = path.removeprefix(feed.path)
    names = re.findall(r"[A-Za-z_]\w*", within)
    return names[-1] if names else within.partition("]")[0]
