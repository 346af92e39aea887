"""Find the loader's batch behind the one that a step gets, which a framework or the loop may have moved or repacked."""

import copy
import sys
import weakref
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..._bundle.containers import ROOT, stored_parts
from ..._bundle.manifest import Feed
from ..._bundle.step_file import item_path
from ..._data.indices import LoaderIndices
from ..._util.bugs import passes_on
from ..._util.patches import Patches

_MOVERS = {
    "accelerate.data_loader": "send_to_device",
    "lightning.fabric.wrappers": "move_data_to_device",
    "lightning_fabric.wrappers": "move_data_to_device",
}


@dataclass
class LoadedBatch:
    """A batch as the loop got it. It does not keep the batch's device memory alive."""

    marks: dict[str, tuple[weakref.ref[Tensor], int]]
    feeds: list[Feed]
    on_host: Any  # as it was before a framework moved it, or None

    def root_in(self, leaves: dict[str, Tensor]) -> str | None:
        """Return the path at which this batch lies unchanged within one that has these tensors, or None."""
        if not self.marks:
            return None
        if self._lies_at(ROOT, leaves):
            return ROOT
        first, (tensor, _) = next(iter(self.marks.items()))
        suffix = first.removeprefix(ROOT)
        roots = [path.removesuffix(suffix) for path, leaf in leaves.items() if leaf is tensor()]
        return next((root for root in roots if self._lies_at(root, leaves)), None)

    def _lies_at(self, root: str, leaves: dict[str, Tensor]) -> bool:
        for path, (own, version) in self.marks.items():
            leaf = leaves.get(root + path.removeprefix(ROOT))
            if leaf is None or leaf is not own() or version_of(leaf) != version:
                return False
        return True


class LoadedBatches:
    """Finds the feeds of each batch that the loop gets, also after Accelerate or Fabric has moved it to a device."""

    def __init__(self, indices: LoaderIndices, patches: Patches) -> None:
        self._indices = indices
        self._moves: deque[tuple[weakref.ref[Tensor], Any, Any]] = deque()
        for module, name in _MOVERS.items():
            if hasattr(sys.modules.get(module), name):
                patches.wrap(sys.modules[module], name, self._move)

    def claim(self, batch: Any, *, may_guess: bool) -> LoadedBatch:
        """Look a batch up. If `may_guess`, one that no loader gave is taken to come from the oldest unclaimed one."""
        leaves = tensors_of(batch)
        given = batch
        on_host = None
        for position, (moved, original, unmoved) in enumerate(tuple(self._moves)):
            if leaves and moved() is next(iter(leaves.values())):
                given = original
                on_host = unmoved
                del self._moves[position]
                break
        feeds = self._indices.of(given)
        if not feeds and may_guess and (oldest := self._indices.oldest()) is not None:
            feeds = self._indices.of(oldest)
            if LoadedBatch(_marks(tensors_of(oldest)), [], None).root_in(leaves) != ROOT:
                # A feed without indices names no record, so it is left out.
                feeds = changed([feed for feed in feeds if feed.indices is not None])
        return LoadedBatch(_marks(leaves), feeds, on_host)

    @passes_on
    def _move(self, move: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self._indices.is_other_runs_thread():
            return move(batch, *args, **kwargs)
        unmoved = copy.copy(batch) if isinstance(batch, UserDict) else batch  # a tokenizer's batch moves in place
        moved = move(batch, *args, **kwargs)
        first = next(iter(tensors_of(moved).values()), None)
        if first is not None:
            is_moved = first is not next(iter(tensors_of(unmoved).values()), None)  # else only its container is new
            self._moves.append((weakref.ref(first), batch, unmoved if is_moved else None))
            while len(self._moves) > self._indices.ahead:
                self._moves.popleft()
        return moved


def trace_back(
    batch: Any, leaves: dict[str, Tensor], streams: Iterable[Iterable[LoadedBatch]]
) -> tuple[Any, list[Feed]]:
    """Return a step's batch as it was on the host, or None if no framework has moved it, and its feeds.

    Each of the `streams` lists its latest batches, newest first.
    """
    feeds: list[Feed] = []
    unmatched = []
    for loaded_batches in map(list, streams):
        for loaded_batch in loaded_batches:
            if root := loaded_batch.root_in(leaves):
                break
        else:
            unmatched += loaded_batches[:1]
            continue
        if root == ROOT and len(leaves) == len(loaded_batch.marks):
            is_all = loaded_batch.on_host is not None and _plain_parts(batch) == _plain_parts(loaded_batch.on_host)
            return loaded_batch.on_host if is_all else None, loaded_batch.feeds
        feeds += changed(loaded_batch.feeds) if root == ROOT else [feed.as_part(root) for feed in loaded_batch.feeds]
    return None, feeds or (changed(unmatched[0].feeds) if len(unmatched) == 1 else [])


def changed(feeds: list[Feed]) -> list[Feed]:
    """Mark the feeds of a batch that the loop has changed. A row then counts as a record only if its contents match."""
    return [replace(feed, default_collate=False, changed=True) for feed in feeds]


def tensors_of(batch: Any) -> dict[str, Tensor]:
    if type(batch) in (list, tuple) and {Tensor}.issuperset(map(type, batch)):
        return {item_path(ROOT, at): part for at, part in enumerate(batch)}
    return {path: part for path, part in stored_parts(batch) if issubclass(type(part), Tensor)}


def _plain_parts(batch: Any) -> dict[str, Any]:
    """Return the ids of the parts that a move to the device keeps, to tell whether the loop has changed any."""
    made = (Tensor, list, tuple, Mapping)
    parts = ((path, part) for path, part in stored_parts(batch) if path != ROOT and not issubclass(type(part), made))
    return {path: id(part) for path, part in parts}


def _marks(leaves: dict[str, Tensor]) -> dict[str, tuple[weakref.ref[Tensor], int]]:
    return {path: (weakref.ref(leaf), version_of(leaf)) for path, leaf in leaves.items()}


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
