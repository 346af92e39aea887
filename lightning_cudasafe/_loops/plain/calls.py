"""What the loop has done between two calls of its step function, so that a replay can do it too.

A step's file holds it as a plain dict, pickled behind the module's attributes.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._report.announce import warn
from .parts import Parts, is_part
from .variables import MISSING, SCALARS, Variables

Call = dict[str, Any]

_MOST_FUNCTIONS = 32
_LONGEST_TEXT = 256
_OFTEN = 3  # steps in a row


class Calls:
    """Owns the step functions by their numbers, and what their variables held before."""

    def __init__(self, parts: Parts) -> None:
        self.functions: dict[int, Any] = {}
        self._parts, self._count = parts, 0
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._first: dict[int, dict[str, Any]] = {}  # each scalar's value, until it changes
        self._left: dict[int, dict[str, Any]] = {}  # what a function's latest call left: scalars, and others' ids
        self._rebound: dict[str, int] = {}
        self._latest: tuple[int, Variables] | None = None

    def before(self, function: Any, leaves: dict[str, Tensor], device: torch.device) -> tuple[Call, bool]:
        """With whether the function is new, so that no anchor holds it. `leaves` are the batch's tensors."""
        variables = Variables(function)
        values = variables.read()
        number, is_new = self._number(function, variables, values)
        first, left = self._first.setdefault(number, {}), self._left.get(number, {})
        in_batch = {id(tensor): path for path, tensor in leaves.items()}
        scalars, shared, rebound = {}, {}, []
        for path, value in values.items():
            if _is_scalar(value):
                if first.setdefault(path, value) is not value and first[path] != value:
                    first[path], scalars[path] = MISSING, value
            elif id(value) in in_batch:
                shared[path] = in_batch[id(value)]
            elif left.get(path, (id(value),)) != (id(value),) and isinstance(value, (Tensor, np.ndarray)):
                rebound.append(path.lstrip("."))
        self._warn_of(rebound)
        self._count, self._latest = self._count + 1, (number, variables)
        return {
            "function": number,
            "count": self._count,
            "scalars": scalars,
            "set_by_loop": [path for path, value in scalars.items() if left.get(path, MISSING) != value],
            "in_batch": shared,
            "rebound": rebound,
            "has_gradients": torch.is_grad_enabled(),
            "autocast": torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
            "rates": [[_number(group.get("lr")) for group in each.param_groups] for each in self._parts.optimizers],
        }, is_new

    def after(self) -> None:
        if self._latest:
            (number, variables), self._latest = self._latest, None
            self._left[number] = {path: v if _is_scalar(v) else (id(v),) for path, v in variables.read().items()}

    def _number(self, function: Any, variables: Variables, values: dict[str, Any]) -> tuple[int, bool]:
        """A lambda or a partial is made anew for each step, and is the same function as far as a replay goes."""
        held = [value for value in values.values() if type(value) not in SCALARS and is_part(value)]
        code = variables.functions[0].__code__ if variables.functions else type(function)
        key = code, frozenset(map(id, held)), tuple(id(each.__code__) for each in variables.functions)
        if is_new := key not in self._numbers:
            if len(self._numbers) >= _MOST_FUNCTIONS:  # as when each step makes a loss module of its own
                similar = [number for other, number in self._numbers.items() if other[0] is code]
                return similar[-1] if similar else -1, False
            self._numbers[key] = len(self._numbers)
            for each in held:
                self._parts.adopt(each)
        self.functions[self._numbers[key]] = function
        return self._numbers[key], is_new

    def _warn_of(self, rebound: list[str]) -> None:
        self._rebound = {name: count for name, count in self._rebound.items() if name in rebound or count >= _OFTEN}
        for name in rebound:
            self._rebound[name] = self._rebound.get(name, 0) + 1
            if self._rebound[name] == _OFTEN:
                warn(
                    f"The step reads `{name}`, which the loop sets anew for each step, so a replay would lack it. "
                    "Make it a part of the batch: run.step(train_step, (batch, extra))."
                )


def _is_scalar(value: Any) -> bool:
    kind = type(value)
    return len(value) <= _LONGEST_TEXT if kind is str else kind in SCALARS or issubclass(kind, np.number)


def _number(rate: Any) -> float | None:
    return float(rate) if isinstance(rate, (int, float)) else None
