"""A loader's place in its epoch, as plain data from which another process can put it there without loading anything.

A sampler's order follows from its state and the random states when it began, so those are kept, and not the order.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
from torch.utils.data import default_collate, default_convert

from .._bundle.containers import stored_attributes
from .._bundle.revive import CPU
from .._util import rng
from .._util.generators import read_generator, set_generator

Plain = dict[str, Any]

_LINKS = ("batch_sampler", "sampler", "_sampler")
_STATELESS = frozenset(map(id, (default_collate, default_convert, list, tuple)))  # collate functions
_DEEPEST = 5  # wrappers around a sampler
_LONGEST_ORDER = 2**17  # indices in a list that a sampler shuffles in place; each snapshot holds copies


class LoaderPlace:
    """Tracks the states with which one iterator began, and how far it has got.

    Given `saved`, it moves the iterator to that place.
    """

    def __init__(self, loader: Any, reader: rng.StateReader, saved: Plain | None) -> None:
        self._loader = loader
        self._reader = reader
        self._saved = saved
        self._moments: dict[str, Plain] = {}
        self._reach("start")
        self._before_fetch: Plain | None = self._moments["start"]["rng"]
        self._fetches = saved["given"] if saved else 0
        self._collator: Plain = {}  # before the latest fetch

    def before_reset(self) -> None:
        """Call this before the iterator's reset: with workers, the sampler is started once more."""
        self._reach("reset")

    def before_draw(self, draw: Callable[[], Any]) -> None:
        """Note the first draw, at which most samplers shuffle, and pass over the draws that `saved` had given."""
        if "first draw" in self._moments:
            return
        self._reach("first draw")
        saved = self._saved
        if saved and saved["given"]:
            try:
                for _ in range(saved["given"]):
                    draw()
            finally:  # also if the loader has run out, as the shorter of two may have
                rng.set_states(saved["before_fetch"], CPU)  # a dataset may draw as it loads

    def before_fetch(self, *, notes_states: bool) -> bool:
        """Count a fetch, and return whether `save` will be able to give the place from before it."""
        self._fetches += 1
        if self._loader.num_workers:  # they draw from states of their own
            return True
        if not notes_states:
            self._before_fetch = None
            return False
        self._collator = _read_collator(self._loader)
        if self._saved and "first draw" not in self._moments:
            self._before_fetch = self._saved["before_fetch"]
        else:
            self._before_fetch = self._reader.read()
        return True

    def save(self, *, is_in_hand: bool) -> Plain | None:
        """Return the place as plain data. With `is_in_hand`, the latest batch is untrained and must be given again."""
        if is_in_hand and self._before_fetch is None:
            return None
        now = _read_collator(self._loader)
        return {
            "collator": {
                name: state for name, state in self._collator.items() if is_in_hand and state != now.get(name)
            },
            "moments": dict(self._moments),
            "before_fetch": self._before_fetch if is_in_hand else self._reader.read(),
            "given": max(self._fetches - 1, 0) if is_in_hand else self._fetches,
        }

    def _reach(self, moment: str) -> None:
        """Restore the states that were saved for this moment, if any, and note the present ones."""
        if states := self._saved and self._saved["moments"].get(moment):
            rng.set_states(states["rng"], CPU)
            set_samplers(self._loader, states["samplers"])
        self._moments[moment] = {"rng": self._reader.read(), "samplers": read_samplers(self._loader)}


def samplers_of(owner: Any, path: str = "loader", depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    """Yield a loader and then its samplers from the outermost, each with its path."""
    yield path, owner
    if not depth:
        return
    parts = stored_attributes(owner)
    wraps_sampler = type(parts.get("dataset")).__name__ == "_DatasetSamplerWrapper"  # Lightning's, under ddp
    for name in (*_LINKS, "dataset") if wraps_sampler else _LINKS:
        if parts.get(name) is not None:
            yield from samplers_of(parts[name], f"{path}.{name}", depth - 1)


def read_samplers(loader: Any) -> dict[str, Plain]:
    """Return the samplers' generators and epochs, without calling any of their code.

    For the user's own samplers, counters and orders are included.
    """
    found: dict[str, Plain] = {}
    for path, owner in samplers_of(loader):
        is_users = owner is not loader and not type(owner).__module__.startswith("torch.")
        states = found[path] = {}
        for name, value in stored_attributes(owner).items():
            state = read_generator(value)
            if state is None and (is_users or name == "epoch"):
                state = _read_order(value)
            if state:
                states[name] = state
    return found


def set_samplers(loader: Any, states: dict[str, Plain]) -> None:
    for path, owner in samplers_of(loader):
        set_attributes(owner, states.get(path, {}))


def collator_of(loader: Any) -> Any:
    """Return the function or the object behind the loader's `collate_fn`."""
    collate = vars(loader).get("collate_fn")
    collate = collate.func if type(collate) is partial else collate
    return collate.__self__ if type(collate) is MethodType else collate


def _read_collator(loader: Any) -> Plain:
    """Return the collator's numbers and generators. This runs before each fetch, so it leaves out what may be long."""
    if id(loader.collate_fn) in _STATELESS:
        return {}
    states = {}
    for name, value in stored_attributes(collator_of(loader)).items():
        if callable(value):
            continue
        state = ("number", value) if type(value) in (bool, int, float) else read_generator(value)
        if state:
            states[name] = state
    return states


def set_attributes(owner: Any, states: Plain) -> None:
    present = stored_attributes(owner)
    for name, (kind, state) in states.items():
        if kind == "number":
            object.__setattr__(owner, name, state)
        elif kind == "order" and len(present.get(name, ())) == len(state):  # in place: an iterator may be over it
            present[name][:] = state
        elif kind == "order":
            object.__setattr__(owner, name, list(state))
        else:
            set_generator(present.get(name), (kind, state))


def _read_order(value: Any) -> tuple[str, Any] | None:
    if type(value) in (bool, int, float):
        return "number", value
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iu" and value.flags.writeable:
        return ("order", value.tolist()) if len(value) <= _LONGEST_ORDER else None
    with suppress(RuntimeError):  # another thread may be changing it
        if type(value) is list and len(value) <= _LONGEST_ORDER and set(map(type, value)) == {int}:
            return "order", value[:]
    return None
