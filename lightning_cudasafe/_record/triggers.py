"""After a witnessed crash, read the batch's records again to see which of them hold the bad value.

A row's place says nothing once a collate function has sorted or padded, or a dataset has tried another record.
"""

import json
import re
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .._bundle.containers import copied, walk
from .._bundle.manifest import Feed, read_manifest
from .._bundle.revive import CPU, load_step
from .._bundle.saving import add_file
from .._data.indices import Loaders
from .._data.records import ANOTHERS, READINGS, Describe, is_the_records, read_item
from .._live.fault import find_fault
from .._live.fields import Match, find_in_batch, holds
from .._ops.layout import Collated, find_layout, leaves_of
from .._report.from_json import from_plain
from .._report.model import Record
from .._util import rng, secrets

_FILE = "triggers.json"
_SECONDS = 10
_MOST_OTHERS = 16  # records that are read for comparison


@dataclass(frozen=True)
class Triggers:
    """What the crashed process knew of the rows that hold the bad value."""

    records: dict[int, Record] | None  # by dataset index. None if they could not be read again
    labels: dict[int, dict[str, str]]  # by row


def save_triggers(folder: Path, loaders: Loaders, describe: Describe | None) -> None:
    """Add to the bundle which records of the witnessed batch hold the bad value, and the labels of its rows."""
    manifest = read_manifest(folder)
    finding = find_fault(manifest.cause, manifest.setup)
    match = finding and find_in_batch(finding, folder, manifest)
    if not (match and match.feed) or match.may_be_chance:
        return
    feed = match.feed
    found = []

    def read() -> None:
        with suppress(Exception):  # the dataset may not work outside its workers
            found.append(_records(loaders[feed.loader], match, describe))

    if feed.indices:
        states = rng.StateReader(CPU).read()
        thread = threading.Thread(target=read, daemon=True)  # the dataset may hang
        thread.start()
        thread.join(_SECONDS)
        rng.set_states(states, CPU)
    records = found[0] if found else None
    batch = load_step(folder / match.info.file)["batch"]
    layout = find_layout(Collated(batch, feed.path, feed.size, feed.default_collate), [])
    labels = {row: layout.labels(row, match.inputs, not records) for row in match.rows or ()} if layout else {}
    triggers = secrets.known().scrub_fields(Triggers(records, labels))
    add_file(folder, _FILE, json.dumps(asdict(triggers)))


def saved_triggers(folder: Path) -> Triggers | None:
    """Read what `save_triggers` wrote. Returns None if it wrote nothing, as after an abort."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        saved = json.loads((folder / _FILE).read_bytes())
        records = saved["records"] and {int(at): from_plain(Record, each) for at, each in saved["records"].items()}
        return Triggers(records, {int(row): labels for row, labels in saved["labels"].items()})
    return None


def _records(loader: DataLoader[Any], match: Match, describe: Describe | None) -> dict[int, Record]:
    """Return, by dataset index, the records of the batch that give the bad value when they are read again."""
    assert match.feed and match.feed.indices
    indices = match.feed.indices
    rows = match.rows
    records = {}
    in_items = set()

    def holds_the_value(index: int) -> bool:
        item, record, source = read_item(loader.dataset, index, describe)
        fields = _fields_with_the_value(loader.collate_fn([copied(item)]), match)
        if source == ANOTHERS or not fields:
            return False
        if _is_in_item(item, match):
            in_items.add(index)
        records[index] = record
        return index in in_items or not any(_may_be_padding(field, match) for field in fields)

    @cache
    def of_others() -> list[bool]:
        others = [index for index in indices if index not in likely][:_MOST_OTHERS]
        return [holds_the_value(index) for index in others for _ in range(READINGS)]

    likely = list(filter(holds_the_value, indices)) if rows is None else [indices[row] for row in rows]
    own = {index: [holds_the_value(index) for _ in range(READINGS)] for index in likely}
    found = {index: records[index] for index in likely if is_the_records(own[index], of_others)}
    is_added_to_all = len(found) == len(set(indices)) > 1 and not in_items  # as a separator is
    return {} if is_added_to_all else found


def _fields_with_the_value(alone: object, match: Match) -> list[Tensor]:
    assert match.feed
    wanted = _field(match.inputs[0], match.feed)
    fields = [part for path, part in leaves_of(alone, match.feed.path).items() if _field(path, match.feed) == wanted]
    return [field.cpu() for field in fields if holds(field.cpu(), match.values)]


def _is_in_item(item: object, match: Match) -> bool:
    """Whether the item itself holds the bad value.

    If not, the collate function has made the value: from the record, as a tokenizer does, or by itself.
    """
    parts = [part for _, part in walk(item)]
    numbers = [part for part in parts if isinstance(part, (int, float, np.number))]
    arrays = [part for part in parts if isinstance(part, np.ndarray) and part.dtype.kind in "iuf"]
    tensors = [part.cpu() for part in parts if isinstance(part, Tensor)]
    tensors += [torch.from_numpy(np.array(each, float)) for each in (numbers, *arrays)]
    return any(holds(each, match.values) for each in tensors)


def _may_be_padding(field: Tensor, match: Match) -> bool:
    values = field.flatten()
    return len(values) > 1 and holds(values[[0, -1]], match.values)


def _field(path: str, feed: Feed) -> str:
    """Return the name of the field at this path, which is the last name in it.

    A graph stores its fields one level down, and a detector's targets have a place for each sample.
    """
    within = path.removeprefix(feed.path)
    names = re.findall(r"[A-Za-z_]\w*", within)
    return names[-1] if names else within.partition("]")[0]
