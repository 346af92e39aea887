"""A loader's place in its epoch, as plain data from which another process can put it there without loading anything.

A sampler's order follows from its state and the random states when it began, so those are kept, and not the order.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch

from .._bundle.containers import stored_attributes
from .._bundle.revive import CPU
from .._util import rng

Plain = dict[str, Any]

_LINKS = ("batch_sampler", "sampler", "_sampler")
_DEEPEST = 5  # wrappers around a sampler
_LONGEST_ORDER = 2**17  # indices in a list that a sampler shuffles in place; each snapshot holds copies


class LoaderPlace:
    """Owns the states with which one iterator began, and how far it has got. Given `saved`, it goes there."""

    def __init__(self, loader: Any, reader: rng.StateReader, saved: Plain | None) -> None:
        self._loader = loader
        self._reader = reader
        self._saved = saved
        self._moments: dict[str, Plain] = {}
        self._pass("start")
        self._before_fetch = self._moments["start"]["rng"]
        self._fetches = saved["given"] if saved else 0
        self._collator: Plain = {}  # before the latest fetch

    def before_reset(self) -> None:
        """With workers, the sampler is started once more."""
        self._pass("reset")

    def before_draw(self, draw: Callable[[], Any]) -> None:
        """Most samplers shuffle only at their first."""
        if "first draw" in self._moments:
            return
        self._pass("first draw")
        if (saved := self._saved) and saved["given"]:
            for _ in range(saved["given"]):
                draw()
            rng.set_states(saved["before_fetch"], CPU)  # a dataset may draw as it loads

    def before_fetch(self) -> None:
        self._fetches += 1
        if self._loader.num_workers:  # they draw from states of their own
            return
        self._collator = _read_collator(self._loader)
        is_arriving = self._saved and "first draw" not in self._moments
        self._before_fetch = self._saved["before_fetch"] if self._saved and is_arriving else self._reader.read()

    def save(self, *, is_in_hand: bool) -> Plain:
        """`is_in_hand`: the latest batch has not been trained on, so it must be given again."""
        now = _read_collator(self._loader)
        return {
            "collator": {
                name: state for name, state in self._collator.items() if is_in_hand and state != now.get(name)
            },
            "moments": dict(self._moments),
            "before_fetch": self._before_fetch if is_in_hand else self._reader.read(),
            "given": max(self._fetches - is_in_hand, 0),
        }

    def _pass(self, moment: str) -> None:
        if states := self._saved and self._saved["moments"].get(moment):
            rng.set_states(states["rng"], CPU)
            set_samplers(self._loader, states["samplers"])
        self._moments[moment] = {"rng": self._reader.read(), "samplers": read_samplers(self._loader)}


def samplers_of(owner: Any, path: str = "loader", depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    """A loader, and its samplers from the outermost."""
    yield path, owner
    parts = stored_attributes(owner)
    wraps_sampler = type(parts.get("dataset")).__name__ == "_DatasetSamplerWrapper"  # Lightning's, under ddp
    for name in (*_LINKS, *["dataset"] * wraps_sampler) if depth else ():
        if parts.get(name) is not None:
            yield from samplers_of(parts[name], f"{path}.{name}", depth - 1)


def read_samplers(loader: Any) -> dict[str, Plain]:
    """Their generators and epochs, and for the user's own their counters and orders too. Calls nothing of theirs."""
    found = {}
    for path, owner in samplers_of(loader):
        is_users = owner is not loader and not type(owner).__module__.startswith("torch.")
        found[path] = {
            name: state
            for name, value in stored_attributes(owner).items()
            if (state := read_generator(value) or ((is_users or name == "epoch") and _read_order(value)))
        }
    return found


def set_samplers(loader: Any, states: dict[str, Plain]) -> None:
    for path, owner in samplers_of(loader):
        set_attributes(owner, states.get(path, {}))


def collator_of(loader: Any) -> Any:
    """The function or the object behind its `collate_fn`."""
    collate = vars(loader).get("collate_fn")
    collate = collate.func if type(collate) is partial else collate
    return collate.__self__ if type(collate) is MethodType else collate


def _read_collator(loader: Any) -> Plain:
    """Its numbers and generators. It is read before each fetch, so it leaves out what may be long."""
    attributes = stored_attributes(collator_of(loader))
    return {
        name: state
        for name, value in attributes.items()
        if (state := ("number", value) if type(value) in (bool, int, float) else read_generator(value))
    }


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


def read_generator(value: Any) -> tuple[str, Any] | None:
    if type(value) is torch.Generator:
        return "torch", value.get_state().numpy().tobytes()
    if type(value) is random.Random:
        return "python", value.getstate()
    if type(value) is np.random.Generator:
        return "numpy", _without_arrays(value.bit_generator.state)
    if type(value) is np.random.RandomState:
        return "legacy numpy", _without_arrays(value.get_state(legacy=False))
    return None


def new_generator(saved: tuple[str, Any]) -> Any:
    """One that `set_generator` can give this state. It draws from no other."""
    kind, state = saved
    if kind == "numpy":
        return np.random.Generator(getattr(np.random, state["bit_generator"])(0))
    return torch.Generator() if kind == "torch" else random.Random(0) if kind == "python" else np.random.RandomState(0)


def set_generator(value: Any, saved: tuple[str, Any]) -> None:
    """Unless the script now has something else there."""
    kind, state = saved
    if (read_generator(value) or [None])[0] != kind:
        return
    if kind == "torch":
        value.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif kind == "numpy":
        value.bit_generator.state = state
    else:
        value.setstate(state) if kind == "python" else value.set_state(state)


def _read_order(value: Any) -> tuple[str, Any] | None:
    if type(value) in (bool, int, float):
        return "number", value
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iu" and value.flags.writeable:
        return ("order", value.tolist()) if len(value) <= _LONGEST_ORDER else None
    with suppress(RuntimeError):  # another thread may be changing it
        if type(value) is list and len(value) <= _LONGEST_ORDER and set(map(type, value)) == {int}:
            return "order", value[:]
    return None


def _without_arrays(state: Any) -> Any:
    """`torch.load` refuses them by default."""
    if isinstance(state, dict):
        return {name: _without_arrays(part) for name, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
