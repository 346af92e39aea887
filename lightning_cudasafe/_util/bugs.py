"""Tell our own bugs from the user's errors, and keep their tracebacks. Standard library only."""

import os
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any, TypeVar

PACKAGE = __name__.partition(".")[0]
DEMO = f"{PACKAGE}._loops.lightning.old_demo"  # its code counts as the user's

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])

_passing_on: set[CodeType] = set()


def passes_on(function: F) -> F:
    """Mark a function that makes the user's call for them, so that what torch raises under it counts as theirs."""
    _passing_on.add(function.__code__)
    return function


@passes_on
def call_for_user(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    return function(*args, **kwargs)


def is_our_bug(error: BaseException) -> bool:
    """Return whether our code raised the error, itself or through torch or the standard library."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = getattr(frame.f_globals.get("__spec__"), "name", None) or frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if frame.f_code in _passing_on or module == DEMO:
            return False
        if package != "torch" and package not in sys.stdlib_module_names:
            return package == PACKAGE
    return False


def is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.replace(os.sep, "/").split("/"))


@cache
def is_users(path: str) -> bool:
    """Whether a file of code is neither installed nor Python's own."""
    return bool(path) and not (is_installed(path) or path.startswith((sysconfig.get_path("stdlib"), "<frozen")))


@cache
def logged(text: str, folder: str | None = None) -> str:
    """Write a traceback to a file that only its owner can read, and return a phrase that names the file."""
    try:
        with tempfile.NamedTemporaryFile(
            "w", prefix="cudasafe-", suffix=".log", dir=folder, delete=False, errors="replace"
        ) as log:
            log.write(text)
    except OSError:
        return "its traceback could not be saved"
    return f"its traceback is in {log.name}"
