"""Hold a function of the user's so that it never stops its holder from being pickled for another process."""

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle


class Portable:
    """A function that is pickled by value, even a lambda. If it cannot be pickled, it is None in the other process."""

    def __init__(self, function: Callable[..., Any] | None) -> None:
        self.function = function
        self._is_being_pickled = False

    def __deepcopy__(self, memo: object) -> "Portable":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        if self._is_being_pickled:  # it refers to its own holder
            raise pickle.PicklingError
        self._is_being_pickled = True
        try:
            return _unpickled, (cloudpickle.dumps(self.function),)
        except Exception:
            return Portable, (None,)
        finally:
            self._is_being_pickled = False


def _unpickled(pickled: bytes) -> Portable:
    return Portable(pickle.loads(pickled))
