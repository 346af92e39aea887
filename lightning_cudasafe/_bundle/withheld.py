"""Load the placeholders of withheld values, and note when a trial reads one. Standard library only.

Pickles in bundles name `revive`, so that is part of the format.
"""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from .._util.bugs import PACKAGE, is_users
from .._util.secret_rules import MARK
from .._util.secrets import is_withheld

_NAME = re.compile(rf"{MARK}([\w-]*)>")
_OPERATORS = "add contains eq format ge getitem gt hash iter le len lt mod mul ne repr rmod rmul str bytes"


class Reads:
    """The names of the withheld values that a trial has read, grouped by the hook that read them."""

    def __init__(self) -> None:
        self.running_hook: Callable[[], str | None] = lambda: None
        self._by_hook: dict[str | None, set[str]] = {}

    def add(self, names: list[str]) -> None:
        self._by_hook.setdefault(self.running_hook(), set()).update(names)

    def names(self, skipped_hooks: Collection[str] = ()) -> frozenset[str]:
        """Return the names that were read outside `skipped_hooks`.

        A hook that could not run, such as one that posts to a webhook, already counts as left out.
        """
        return frozenset().union(*(names for hook, names in self._by_hook.items() if hook not in skipped_hooks))


_reads: list[Reads] = []  # one for each trial under way


def revive(value: str | bytes) -> str | bytes:
    """Return a placeholder that notes when it is read.

    Outside a trial it stays plain, so that a checkpoint that holds it loads with `weights_only`.
    """
    if not _reads:
        return value
    return _Text(value) if isinstance(value, str) else _Bytes(value)


def revive_constants(constant: Any) -> Any:
    """Apply `revive` to the placeholders among the constants of code, since marshal saves only plain strings."""
    if type(constant) is CodeType:
        return constant.replace(co_consts=revive_constants(constant.co_consts)) if _reads else constant
    if type(constant) in (tuple, frozenset):
        return type(constant)(map(revive_constants, constant))
    return revive(constant) if is_withheld(constant) else constant


@contextmanager
def noting_reads() -> Iterator[Reads]:
    """Note the withheld values that are both loaded and read within the block."""
    environment: Any = os.environ
    decode = environment.decodevalue
    environment.decodevalue = lambda raw: revive_constants(decode(raw))
    _reads.append(Reads())
    try:
        yield _reads[-1]
    finally:
        _reads.pop()
        environment.decodevalue = decode


def _is_read_by_step(frame: FrameType | None) -> bool:
    """Return whether a read from this frame is the step's.

    It is not if we read the value ourselves, or if a library does as it rebuilds an object that holds it.
    """
    is_by_library = False
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package == PACKAGE:
            return is_by_library and module != f"{PACKAGE}._bundle.unpickling"
        if package not in sys.stdlib_module_names or package == "__main__":
            if is_users(frame.f_code.co_filename):
                return True
            is_by_library = True
        frame = frame.f_back
    return is_by_library


def _plain(value: str | bytes) -> str | bytes:
    return str.__str__(value) if isinstance(value, str) else bytes.__getitem__(value, slice(None))


def _noting(method: Callable[..., object]) -> Callable[..., object]:
    def noted(self: str | bytes, *args: Any, **kwargs: Any) -> object:
        plain = _plain(self)
        if _reads and _is_read_by_step(sys._getframe(1)):
            _reads[-1].add(_NAME.findall(str(plain) if isinstance(plain, str) else repr(plain)) or ["bytes"])
        return method(plain, *args, **kwargs)

    return noted


def _with_noting_methods(base: type) -> type:
    """Return a subclass of `str` or `bytes` whose methods note that the value was read."""
    names = [name for name in vars(base) if name[0] != "_" and name not in ("maketrans", "fromhex")]
    names += [f"__{name}__" for name in _OPERATORS.split() if hasattr(base, f"__{name}__")]
    methods: dict[str, object] = {name: _noting(getattr(base, name)) for name in names}
    methods |= {
        "__radd__": _noting(lambda plain, other: other + plain),
        "__int__": _noting(int),
        "__float__": _noting(float),
        "__bool__": lambda self: True,  # as the secret was, so asking whether there is one reads nothing
        "__reduce_ex__": lambda self, protocol: (revive, (_plain(self),)),
        "__copy__": lambda self: self,
        "__deepcopy__": lambda self, memo: self,
        "__slots__": (),
    }
    return type("Withheld", (base,), methods)


_Text = _with_noting_methods(str)
_Bytes = _with_noting_methods(bytes)
