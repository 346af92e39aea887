"""Number a run's step functions. A lambda or a partial is made anew for each step, and is still the same one."""

import weakref
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .parts import unwrapped
from .variables import SCALARS, Variables

_MOST = 32

Key = tuple[Any, tuple[Any, ...], frozenset[tuple[str, weakref.ref[Any]]]]  # its code, its helpers', and its parts


class Functions:
    """Owns the latest instance of each, `by_number`."""

    def __init__(self, watched: list[Optimizer]) -> None:
        self.by_number: dict[int, Any] = {}
        self._watched = watched
        self._numbers: dict[Key, int] = {}
        self._passing: dict[Any, int] = {}  # by their code, those that have an optimizer of their own

    def number(self, function: Any, variables: Variables, values: dict[str, Any]) -> tuple[int, bool]:
        """With whether the latest anchor lacks it."""
        parts = {path: value for path, value in values.items() if type(value) not in SCALARS and _is_part(value)}
        code = variables.functions[0].__code__ if variables.functions else type(function)
        helpers = tuple(id(each.__code__) for each in variables.functions)
        key: Key = code, helpers, frozenset((path, weakref.ref(part)) for path, part in parts.items())
        if key not in self._numbers:
            if len(self._numbers) >= _MOST:  # as when each step makes a loss module of its own
                return max((number for other, number in self._numbers.items() if other[0] is code), default=-1), False
            self._numbers[key] = len(self._numbers)
            if any(isinstance(each, Optimizer) and unwrapped(each) not in self._watched for each in parts.values()):
                # The loop may have discarded the earlier optimizer. If that comes back, both stay.
                self.by_number.pop(self._passing.get(code, -1), None)
                self._passing[code] = self._numbers[key]
        number = self._numbers[key]
        is_new, self.by_number[number] = number not in self.by_number, function
        return number, is_new


def _is_part(value: Any) -> bool:
    return issubclass(type(value), (nn.Module, Optimizer))
