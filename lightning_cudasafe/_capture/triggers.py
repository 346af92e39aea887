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

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .._base import rng, secrets
from .._bundle.containers import copied, walk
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
    found, in_items = {}, set()
    for index in indices if rows is None else [indices[row] for row in rows]:
        for _ in range(1 if rows is None else _READINGS):
            item, record, source = read_item(loader.dataset, index, describe)
            fields = _fields_with_the_value(loader.collate_fn([copied(item)]), match)
            if source == ANOTHERS or not fields:
                continue
            if _is_in_item(item, match):
                in_items.add(index)
            if index in in_items or not any(_may_be_padding(field, match) for field in fields):
                found[index] = record
                break
    is_added_to_all = len(found) == len(set(indices)) > 1 and not in_items  # as a separator is
    return {} if is_added_to_all else found


def _fields_with_the_value(alone: Any, match: Match) -> list[Tensor]:
    assert match.feed
    wanted = _field(match.inputs[0], match.feed)
    fields = [part for path, part in leaves_of(alone, match.feed.path).items() if _field(path, match.feed) == wanted]
    return [field.cpu() for field in fields if holds(field.cpu(), match.values)]


def _is_in_item(item: Any, match: Match) -> bool:
    """If not, the collate function has made the value: from the record, as a tokenizer does, or by itself."""
    parts = [part for _, part in walk(item)]
    numbers = [part for part in parts if isinstance(part, (int, float, np.number))]
    arrays = [part for part in parts if isinstance(part, np.ndarray) and part.dtype.kind in "iuf"]
    tensors = [part.cpu() for part in parts if isinstance(part, Tensor)]
    tensors += [torch.from_numpy(np.array(each, float)) for each in (numbers, *arrays)]
    return any(holds(each, match.values) for each in tensors)


def _may_be_padding(field: Tensor, match: Match) -> bool:
    values = field.flatten()
    return len(values) > 1 and holds(values[[0, -1]], match.values)


def _field(path: str, feed: Any) -> str:
    """Its name. A graph stores its fields one level down, and a detector's targets have a place for each sample."""
    within = path.removeprefix(feed.path)
    names = re.findall(r"[A-Za-z_]\w*", within)
    return names[-1] if names else within.partition("]")[0]
