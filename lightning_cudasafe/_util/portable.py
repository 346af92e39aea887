"""A function of the user's that never stops its holder from being sent to another process."""

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle


class Portable:
    """A lambda travels by value. One that cannot travel is None in the other process."""

    def __init__(self, function: Callable[..., Any] | None) -> None:
        self.function = function
        self._is_travelling = False

    def __deepcopy__(self, memo: Any) -> "Portable":
        return self

    def __reduce__(self) -> Any:
        if self._is_travelling:  # it refers to its own holder
            raise pickle.PicklingError
        self._is_travelling = True
        try:
            return _arrive, (cloudpickle.dumps(self.function),)
        except Exception:
            return Portable, (None,)
        finally:
            self._is_travelling = False


def _arrive(pickled: bytes) -> Portable:
    return Portable(pickle.loads(pickled))
