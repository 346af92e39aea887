"""Borrow `faulthandler` for a while, and give it back as the user has set it. Standard library only.

It writes to one file only, and cannot be asked for its settings. So `follow_settings` wraps its functions, which then
note what the user asks for. While it is borrowed, the borrower passes each traceback on to the user's file.

If `faulthandler.enable` was called before `follow_settings`, which runs as the callback or `watch` is imported, its
`all_threads=False` is lost.
"""

import faulthandler
import gc
import io
import socket
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any

_STDERR = 2
_FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO, socket.socket)

_enable = faulthandler.enable
_disable = faulthandler.disable
_is_enabled = faulthandler.is_enabled


@dataclass(frozen=True)
class _EnableCall:
    """The arguments of one call of `faulthandler.enable`."""

    descriptor: int
    file: object  # It is kept so that it stays open.
    options: dict[str, Any]


@dataclass(frozen=True)
class Borrower:
    """The descriptor that gets the tracebacks, and a function to call whenever the user's own settings change."""

    descriptor: int
    on_change: Callable[[], None]


@dataclass
class _HandlerFile:
    """The file that we give to `faulthandler`, which holds the only reference. So it is freed once it is replaced."""

    descriptor: int

    def fileno(self) -> int:
        return self.descriptor


_users_call: _EnableCall | None = None
_borrowers: list[Borrower] = []  # There are several when a hook runs a Trainer of its own.
_output: weakref.ref[_HandlerFile] | None = None


def follow_settings() -> None:
    """Wrap the functions of `faulthandler`. The sooner this is called, the fewer settings have to be guessed."""
    faulthandler.enable = _noting_enable
    faulthandler.disable = _noting_disable  # type: ignore[assignment]  # The stubs omit its result.
    faulthandler.is_enabled = _is_enabled_by_user


def users_descriptor() -> int | None:
    return _users_call.descriptor if _users_call else None


def borrow(borrower: Borrower) -> None:
    _catch_up()
    _borrowers.append(borrower)
    _apply()


def give_back(borrower: Borrower) -> None:
    _catch_up()
    _borrowers.remove(borrower)
    _apply()


@wraps(_enable)
def _noting_enable(*args: Any, **kwargs: Any) -> None:
    _enable(*args, **kwargs)  # Wrong arguments raise here, as they would without us.
    options = dict(zip(("file", "all_threads", "c_stack"), args, strict=False)) | kwargs
    file = options.pop("file", None)
    _note(_enable_call(sys.stderr if file is None else file, options))


@wraps(_disable)
def _noting_disable() -> bool:
    was_enabled = _is_enabled_by_user()
    _note(None)
    return was_enabled


@wraps(_is_enabled)
def _is_enabled_by_user() -> bool:
    return _users_call is not None if _is_as_we_left_it() else _is_enabled()


def _note(settings: _EnableCall | None) -> None:
    global _users_call
    has_changed = settings != _users_call
    _users_call = settings
    _apply()
    if has_changed:
        for borrower in list(_borrowers):
            borrower.on_change()


def _apply() -> None:
    """Point `faulthandler` at the latest borrower's descriptor, or else at the user's."""
    global _output
    _disable()  # If it stayed on, it would not put back the signal handlers that Lightning's teardown resets.
    if _borrowers:
        output = _HandlerFile(_borrowers[-1].descriptor)
    elif _users_call:
        output = _HandlerFile(_users_call.descriptor)
    else:
        return
    _enable(output, **(_users_call.options if _users_call else {}))
    _output = weakref.ref(output)


def _is_as_we_left_it() -> bool:
    return _output is not None and _output() is not None


def _catch_up() -> None:
    """Find out the user's settings, if they were made past our wrappers.

    The user may have called the functions before they were wrapped, or under names that were bound before then.
    """
    global _users_call
    if not _is_as_we_left_it():
        _users_call = _enable_call(_file_in_use(), {}) if _is_enabled() else None


def _file_in_use() -> object:
    """Disable `faulthandler`, and return the file that loses a reference by that.

    A bare descriptor cannot be found in this way, so stderr is assumed.
    """
    # Up to Python 3.12 it shows its file to the garbage collector. From 3.12, each file shows its type.
    found = [*gc.get_referents(faulthandler), *gc.get_referrers(*_FILE_TYPES)]
    files = [each for each in found if hasattr(each, "fileno")]
    before = list(map(sys.getrefcount, files))
    _disable()
    after = list(map(sys.getrefcount, files))
    return next((file for file, old, new in zip(files, before, after, strict=True) if new < old), _STDERR)


def _enable_call(file: Any, options: dict[str, Any]) -> _EnableCall | None:
    with suppress(ValueError, OSError):  # The user may have closed the file.
        return _EnableCall(file if isinstance(file, int) else file.fileno(), file, options)
    return None
