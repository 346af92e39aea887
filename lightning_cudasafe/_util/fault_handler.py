"""Borrow `faulthandler` for a while, and give it back as the user has set it. Standard library only.

It writes to one file only, and cannot be asked for its settings. So `follow_settings` wraps its functions, which then
note what the user asks for. While it is borrowed, the borrower passes each traceback on to the user's file.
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
class Settings:
    """One call of `faulthandler.enable`."""

    descriptor: int
    file: Any  # It is kept so that it stays open.
    options: dict[str, Any]


@dataclass(frozen=True)
class Borrower:
    """It takes the tracebacks, and is told whenever the user's own settings change."""

    descriptor: int
    on_change: Callable[[], None]


@dataclass
class _Output:
    """What we give to `faulthandler` as its file. That holds the only reference, so this dies when it is replaced."""

    descriptor: int

    def fileno(self) -> int:
        return self.descriptor


_users: Settings | None = None
_borrowers: list[Borrower] = []  # There are several when a hook runs a Trainer of its own.
_output: weakref.ref[_Output] | None = None


def follow_settings() -> None:
    """The sooner this is called, the fewer settings have to be guessed."""
    faulthandler.enable = _noting_enable
    faulthandler.disable = _noting_disable  # type: ignore[assignment]  # The stubs omit its result.
    faulthandler.is_enabled = _is_enabled_by_user


def users_descriptor() -> int | None:
    return _users.descriptor if _users else None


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
    _note(_settings(sys.stderr if file is None else file, options))


@wraps(_disable)
def _noting_disable() -> bool:
    was_enabled = _is_enabled_by_user()
    _note(None)
    return was_enabled


@wraps(_is_enabled)
def _is_enabled_by_user() -> bool:
    return _users is not None if _is_as_we_left_it() else _is_enabled()


def _note(settings: Settings | None) -> None:
    global _users
    has_changed = settings != _users
    _users = settings
    _apply()
    if has_changed:
        for borrower in list(_borrowers):
            borrower.on_change()


def _apply() -> None:
    global _output
    _disable()  # If it stayed on, it would not put back the signal handlers that Lightning's teardown resets.
    if _borrowers:
        output = _Output(_borrowers[-1].descriptor)
    elif _users:
        output = _Output(_users.descriptor)
    else:
        return
    _enable(output, **(_users.options if _users else {}))
    _output = weakref.ref(output)


def _is_as_we_left_it() -> bool:
    return _output is not None and _output() is not None


def _catch_up() -> None:
    """The user may have called the functions before they were wrapped, or under names that were bound before then."""
    global _users
    if not _is_as_we_left_it():
        _users = _settings(_file_in_use(), {}) if _is_enabled() else None


def _file_in_use() -> Any:
    """Disables it, because its file is the one that loses a reference then. A bare descriptor cannot be found."""
    # Up to Python 3.12 it shows its file to the garbage collector. From 3.12, each file shows its type.
    found = [*gc.get_referents(faulthandler), *gc.get_referrers(*_FILE_TYPES)]
    files = [each for each in found if hasattr(each, "fileno")]
    before = list(map(sys.getrefcount, files))
    _disable()
    after = list(map(sys.getrefcount, files))
    return next((file for file, old, new in zip(files, before, after, strict=True) if new < old), _STDERR)


def _settings(file: Any, options: dict[str, Any]) -> Settings | None:
    with suppress(ValueError, OSError):  # The user may have closed the file.
        return Settings(file if isinstance(file, int) else file.fileno(), file, options)
    return None
