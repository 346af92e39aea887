"""What the loop has done between two calls of its step function, so that a replay can do it too.

A step's file holds it as a plain dict, pickled behind the module's attributes.
"""

import weakref
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._report.announce import warn
from .loaded_batches import version_of
from .parts import unwrapped
from .variables import MISSING, SCALARS, Variables, VariableSlot, read_slot

StepCall = dict[str, Any]

_PARTS = nn.Module, Optimizer
_LONGEST_TEXT = 256
_OFTEN = 3  # steps in a row
_MOST_SLOTS = 4096  # a partial that is made for each step has new ones
_MOST_FUNCTIONS = 32

Key = tuple[Any, tuple[Any, ...], frozenset[tuple[str, weakref.ref[Any]]]]  # its code, its helpers', and its parts


class Functions:
    """Numbers a run's step functions. A lambda or a partial that is made anew for each step keeps its number."""

    def __init__(self, watched: list[Optimizer]) -> None:
        self.by_number: dict[int, Any] = {}
        self._watched = watched
        self._numbers: dict[Key, int] = {}
        self._passing: dict[Any, int] = {}  # by code, the latest function with an optimizer of its own

    def number(self, function: Any, variables: Variables) -> tuple[int, bool]:
        """Return the function's number, and whether the latest snapshot lacks the function."""
        parts = {path: value for path, value in variables.found.items() if issubclass(type(value), _PARTS)}
        code = variables.functions[0].__code__ if variables.functions else type(function)
        helpers = tuple([id(each.__code__) for each in variables.functions])
        key: Key = code, helpers, frozenset([(path, weakref.ref(part)) for path, part in parts.items()])
        if key not in self._numbers:
            if len(self._numbers) >= _MOST_FUNCTIONS:  # as when each step makes a loss module of its own
                return max((number for other, number in self._numbers.items() if other[0] is code), default=-1), False
            self._numbers[key] = len(self._numbers)
            if any(isinstance(each, Optimizer) and unwrapped(each) not in self._watched for each in parts.values()):
                # The loop may have discarded the earlier optimizer. If that comes back, both stay.
                self.by_number.pop(self._passing.get(code, -1), None)
                self._passing[code] = self._numbers[key]
        number = self._numbers[key]
        is_new = number not in self.by_number
        self.by_number[number] = function
        return number, is_new


class Calls:
    """Compares the step function's variables before a step with what the last step left in them."""

    def __init__(self, functions: Functions, optimizers: list[Optimizer]) -> None:
        self.count = 0
        self._functions = functions
        self._optimizers = optimizers
        self._by_path: dict[int, dict[str, Any]] = {}  # the marks that each function's last step left
        self._by_slot: dict[tuple[int, Any], Any] = {}  # the same for all functions, since two may share a variable
        self._rebound: dict[int, dict[str, tuple[int, bool]]] = {}  # the latest step, and whether it holds floats
        self._in_a_row: dict[str, int] = {}
        self._latest: tuple[int, dict[str, VariableSlot]] | None = None

    def before(self, function: Any, leaves: dict[str, Tensor], device_type: str) -> tuple[StepCall, bool]:
        """Describe the call, and say whether no snapshot holds its function yet. `leaves` are the batch's tensors."""
        variables = Variables(function)
        number, is_new = self._functions.number(function, variables)
        self.count += 1
        self._latest = number, variables.slots
        left = self._by_path.get(number, {})
        rebound = self._rebound.setdefault(number, {})
        scalars = {}
        set_by_loop = []
        shared = {}
        for path, value in variables.found.items():
            kind: type = type(value)
            if not _may_be_data(kind):
                continue
            holder, key = variables.slots[path]
            mark = _mark(value)
            if type(mark) is not tuple:
                scalars[path] = value
                if left.get(path, MISSING) != mark or self._by_slot.get((id(holder), key), mark) != mark:
                    set_by_loop.append(path)
            elif parts := [part for part, tensor in leaves.items() if tensor is value]:
                shared[path] = parts[-1]
            elif kind is str or isinstance(value, nn.Parameter):
                continue
            elif self._by_slot.get((id(holder), key), left.get(path, mark)) != mark:
                self._note_rebound(path, value, rebound)
        return {
            "function": number,
            "count": self.count,
            "scalars": scalars,
            "set_by_loop": set_by_loop if left else [],
            "in_batch": shared,
            "rebound": rebound,
            "has_gradients": torch.is_grad_enabled(),
            "autocast": torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
            "rates": [[_number(group.get("lr")) for group in each.param_groups] for each in self._optimizers],
        }, is_new

    def after(self) -> None:
        """Note what the step has left in its variables, so that the loop's changes can be told from the step's."""
        if self._latest is None:
            return
        number, slots = self._latest
        self._latest = None
        if len(self._by_slot) > _MOST_SLOTS:
            self._by_slot.clear()
        self._by_path[number] = left = {}
        for path, (holder, key) in slots.items():
            left[path] = self._by_slot[id(holder), key] = _mark(read_slot(holder, key))

    def _note_rebound(self, path: str, value: Any, rebound: dict[str, tuple[int, bool]]) -> None:
        is_floating = value.is_floating_point() if isinstance(value, Tensor) else value.dtype.kind == "f"
        count = self._in_a_row.get(path, 0)
        goes_on = count >= _OFTEN or rebound.get(path, (0,))[0] == self.count - 1
        self._in_a_row[path] = count + 1 if goes_on else 1
        rebound[path] = self.count, is_floating
        if self._in_a_row[path] == _OFTEN:
            warn(
                f"The step reads `{path.lstrip('.')}`, which the loop sets anew for each step, so a replay would lack "
                "it. Make it a part of the batch: run.step(train_step, (batch, extra))."
            )


@lru_cache(1024)
def _may_be_data(kind: type) -> bool:
    return kind in SCALARS or issubclass(kind, (np.number, np.ndarray, Tensor))


def _mark(value: Any) -> Any:
    """Return something to compare a variable's later value with, which keeps nothing alive.

    A scalar is its own mark. Anything else gives a tuple of its id and its version.
    """
    kind: type = type(value)
    if kind in SCALARS:
        return (id(value), 0) if kind is str and len(value) > _LONGEST_TEXT else value
    if not _may_be_data(kind):
        return id(value), 0
    if issubclass(kind, np.number):
        return value.item()
    return id(value), version_of(value) if issubclass(kind, Tensor) else 0


def _number(rate: Any) -> float | None:
    return float(rate) if isinstance(rate, (int, float)) else None
