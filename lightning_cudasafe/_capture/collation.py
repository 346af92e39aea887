"""After a crash, find out what a custom collate function did with its samples.

One that sorts by length breaks the match between positions and dataset indices, and one that stacks
time first puts the samples on another axis. Collating the same items in two orders shows both.
"""

import copy
import json
import pickle
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .._base import rng
from .._base.memory import host_bytes
from .._bundle import revive
from .._bundle.containers import walk
from .._bundle.manifest import COLLATION, Feed, StepRecord
from .._bundle.seal import add_file

_TIME_LIMIT = 10


def save_collation(folder: Path, steps: list[StepRecord], loaders: Mapping[int, DataLoader[Any]]) -> None:
    """Oldest suspect first, then backwards, for as long as time allows."""
    ordered = [step for step in steps if step.suspect] + [step for step in reversed(steps) if not step.suspect][:64]
    work = [
        (step, feed)
        for step in ordered
        for feed in step.feeds
        if not feed.default_collate and feed.indices and len(feed.indices) > 1 and feed.loader in loaders
    ]
    if not work:
        return
    found: list[dict[str, Any]] = []
    deadline = time.monotonic() + _TIME_LIMIT

    def probe_all() -> None:
        for step, feed in work:
            if time.monotonic() < deadline:
                with suppress(Exception):  # the user's dataset may not work outside its workers
                    probe = _probe(loaders[feed.loader], feed, folder / step.file)
                    found.append({"serial": step.serial, "loader": feed.loader, **probe})

    states = rng.StateReader(revive.CPU).read()
    thread = threading.Thread(target=probe_all, daemon=True)  # a dataset may hang
    thread.start()
    thread.join(_TIME_LIMIT)
    rng.set_states(states, revive.CPU)
    add_file(folder, COLLATION, json.dumps(found[:]))


def _probe(loader: DataLoader[Any], feed: Feed, step_file: Path) -> dict[str, Any]:
    assert feed.indices is not None
    dataset: Any = loader.dataset
    if loader.batch_sampler is None:  # the sampler gives lists, and the dataset does the collating
        items: list[Any] = feed.indices
    else:
        items = [dataset[index] for index in feed.indices]

    def collate(chosen: list[Any]) -> dict[str, Any]:
        rng.reseed(0, revive.CPU)
        given = dataset[chosen] if loader.batch_sampler is None else copy.deepcopy(chosen)
        return dict(walk(loader.collate_fn(given), feed.path))

    straight, rotated = collate(items), collate([*items[1:], items[0]])
    axes, stayed = {}, 0
    for path in straight.keys() & rotated.keys():
        axis = _rotated_axis(straight[path], rotated[path], len(items))
        if axis is not None:
            axes[path] = axis
        elif (tensor := _as_tensor(straight[path])) is not None and len(items) in tensor.shape:
            stayed += _same_values(tensor, _as_tensor(rotated[path]))
    if axes and len(axes) >= stayed:
        return {"axes": axes, "indices": feed.indices}
    recorded = dict(walk(revive.load_step(step_file)["batch"]))
    axes, order = _match_rows(recorded, [collate([item]) for item in items])
    return {"axes": axes, "indices": order and [feed.indices[item] for item in order]}


def _as_tensor(part: Any) -> Tensor | None:
    if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
        return torch.tensor(part.copy())
    return part.detach() if isinstance(part, Tensor) and part.layout == torch.strided else None


def _same_values(first: Tensor, second: Tensor | None) -> bool:
    """The same in both orders, as sorting leaves them, and not merely because all are equal."""
    return second is not None and len(first.unique()) > 1 and torch.equal(first, second)


def _rotated_axis(straight: Any, rotated: Any, count: int) -> int | None:
    """The axis along which this part moved with the items."""
    if isinstance(straight, (list, tuple)) and len(straight) == count:
        before, after = [_fingerprint(item) for item in straight], [_fingerprint(item) for item in rotated]
        return 0 if before != after and after == [*before[1:], before[0]] else None
    first, second = _as_tensor(straight), _as_tensor(rotated)
    if first is None or second is None or first.shape != second.shape:
        return None
    for axis, size in enumerate(first.shape):
        old, new = (bytes(host_bytes(tensor.movedim(axis, 0))) for tensor in (first, second))
        shift = (old + old).find(new) if size > 1 and old != new else -1
        if shift > 0 and shift % (len(old) // size) == 0:
            return axis
    return None


def _fingerprint(item: Any) -> list[bytes]:
    parts = [part for _, part in walk(item) if isinstance(part, (Tensor, np.ndarray, str, int, float))]
    return [bytes(host_bytes(part)) if isinstance(part, Tensor) else pickle.dumps(part) for part in parts]


def _match_rows(recorded: dict[str, Any], alone: list[dict[str, Any]]) -> tuple[dict[str, int], list[int] | None]:
    """Which item lies at each position, found by comparing rows with each item collated on its own."""
    axes, candidates = {}, [set(range(len(alone))) for _ in alone]
    for path, part in recorded.items():
        tensor, singles = _as_tensor(part), [_as_tensor(parts.get(path)) for parts in alone]
        for axis, size in enumerate(() if tensor is None else tensor.shape):
            if tensor is None or size != len(alone):
                continue
            rows = [tensor.narrow(axis, position, 1) for position in range(size)]
            matches = [{i for i, single in enumerate(singles) if _is_padded(row, single)} for row in rows]
            if all(matches):  # augmented fields match nothing, and say nothing
                axes[path] = axis
                candidates = [known & found for known, found in zip(candidates, matches, strict=True)]
    order = [min(found) for found in candidates if len(found) == 1]
    return axes, order if len(set(order)) == len(alone) else None


def _is_padded(row: Tensor, single: Tensor | None) -> bool:
    if single is None or single.dim() != row.dim() or single.dtype != row.dtype:
        return False
    corner = row[tuple(slice(size) for size in single.shape)]
    return corner.shape == single.shape and bytes(host_bytes(corner)) == bytes(host_bytes(single))
