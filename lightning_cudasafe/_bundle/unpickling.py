"""Load a bundle's pickle. One object that cannot be rebuilt costs only the steps that use it."""

import io
import pickle
from collections.abc import Callable
from typing import Any, ClassVar

from .._util.bugs import is_our_bug, passes_on
from .._util.errors import error_code, is_out_of_memory
from .identities import readdress
from .manifest import OPTIONAL
from .migrate import present_name


class _Moved:
    """A mixin for unpicklers, which finds the classes that have moved since a bundle was written."""

    @passes_on
    def find_class(self, module: str, name: str) -> object:
        return super().find_class(*present_name(module, name))  # type: ignore[misc]


class _Strict(_Moved, pickle.Unpickler):
    """The fast unpickler, which fails if any object cannot be rebuilt."""


class _Forgiving(_Moved, pickle._Unpickler):
    """An unpickler that puts a stand-in where an object cannot be rebuilt.

    It is the one written in Python, because only that lets its instructions be replaced.
    """

    stack: list[object]
    memo: dict[int, object]
    stand_in: Callable[[str], object]

    _is_optional = False

    @passes_on
    def find_class(self, module: str, name: str) -> object:
        self._is_optional |= name == OPTIONAL
        try:
            return super().find_class(module, name)
        except Exception:
            if not self._is_optional:
                raise
            return self.stand_in(name)

    def _create(self, load: Callable[[], None]) -> None:
        below = self.stack[:-2]
        maker = self.stack[-2]
        if not _succeeds(load, self._is_optional):
            kind = getattr(maker, "__name__", None) or getattr(maker, "_kind", "object")
            self.stack[:] = [*below, self.stand_in(kind)]

    def _reduce(self) -> None:
        self._create(super().load_reduce)  # type: ignore[misc]

    def _new(self) -> None:
        self._create(super().load_newobj)  # type: ignore[misc]

    def _build(self) -> None:
        """Set an object's state, directly if need be. A delegating `__getattr__` recurses while the object is empty."""
        target, state = self.stack[-2:]
        if not _succeeds(super().load_build, self._is_optional):  # type: ignore[misc]
            object.__getattribute__(target, "__dict__").update(state if isinstance(state, dict) else {})

    dispatch: ClassVar[Any] = pickle._Unpickler.dispatch | {
        pickle.REDUCE[0]: _reduce,
        pickle.NEWOBJ[0]: _new,
        pickle.BUILD[0]: _build,
    }


@passes_on
def unpickle(structure: bytes, stand_in: Callable[[str], object]) -> Any:
    """Load a pickle, with `stand_in(name)` for each object that cannot be rebuilt.

    A second pickle may follow the first, with the places of the objects whose addresses the first one holds.
    """
    file = io.BytesIO(structure)
    unpickler: _Strict | _Forgiving = _Strict(file)
    try:
        value = unpickler.load()
    except Exception as error:
        if not (_is_forgivable(error) or OPTIONAL.encode() in structure):
            raise
        file.seek(0)
        unpickler = _Forgiving(file)
        unpickler.stand_in = stand_in
        value = unpickler.load()
    if file.tell() < len(structure):
        readdress(unpickler.memo.copy(), pickle.load(file))
    return value


@passes_on
def _succeeds(load: Callable[[], None], is_optional: bool) -> bool:
    try:
        load()
    except Exception as error:
        if not (_is_forgivable(error) or (is_optional and not is_out_of_memory(error))):
            raise
        return False
    return True


def _is_forgivable(error: Exception) -> bool:
    """Return whether a stand-in may hide this error. Missing code, memory or a device must be reported instead."""
    is_from_device = error_code(error) is not None or "CUDA" in str(error)
    return not (isinstance(error, ImportError) or is_from_device or is_out_of_memory(error) or is_our_bug(error))
