"""Read an exception: its message, its error code, and the user's line."""

import ctypes
import linecache
import re
import sys
import traceback
from collections.abc import Iterable
from functools import cache
from types import FrameType

import torch

from .._report.model import Source
from .._report.wording import first_line
from . import bugs

_LONGEST_GIST = 300  # characters
_NO_MEMORY = re.compile("out of memory|STATUS_ALLOC_FAILED")
_FRAMEWORKS = {
    "torch",
    "triton",
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
    "lightning_utilities",
    "accelerate",
}


class Refused(PermissionError):
    """A replay was kept from the user's files or from the network."""


def gist(error: BaseException) -> str:
    return first_line(str(error))[:_LONGEST_GIST]


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {gist(error)}"


def explained(error: BaseException) -> str:
    """Describe a failure in our own work in one line, and save its traceback to a file that the line names."""
    return f"{headline(error)}; {bugs.logged(''.join(traceback.format_exception(error)))}"


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or bool(_NO_MEMORY.search(str(error)))


def error_code(error: BaseException | None) -> int | None:
    return getattr(error, "error_code", None)


def leak(*objects: object) -> None:
    """Keep objects alive for ever. Freeing pinned memory on a dead device aborts the process, even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """Return the frames and line numbers of an error's traceback, innermost first."""
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def users_line(frames: Iterable[tuple[FrameType, int]]) -> Source | None:
    """Return the innermost line of the user's own code, or else of a library that is not the framework."""
    found = None
    for frame, line in frames:
        owner = owner_of(frame)
        if owner == "user":
            found = (frame.f_code.co_filename, line)
            break
        if owner == "library" and found is None:
            found = (frame.f_code.co_filename, line)
    return found and Source(*found, linecache.getline(*found).strip())


def owner_of(frame: FrameType) -> str:
    """Return whose code a frame runs: "user", "library" or "framework"."""
    module = frame.f_globals.get("__name__", "")
    return "framework" if _is_framework(module) else _owner(frame.f_code.co_filename, module)


@cache
def _is_framework(module: str) -> bool:
    return module != bugs.DEMO and module.partition(".")[0] in (*_FRAMEWORKS, bugs.PACKAGE)


@cache
def _owner(file: str, module: str) -> str:
    if module == bugs.DEMO:
        return "user"
    if file.startswith("<eval_with_key>") or "torchinductor_" in file:  # a compiler wrote it
        return "framework"
    # A library may write a module of its own to a temporary folder, as PyTorch Geometric does.
    package = getattr(sys.modules.get(module.partition(".")[0]), "__file__", None) if "." in module else None
    if bugs.is_installed(file) or bugs.is_installed(package or ""):
        return "library"
    return "user" if bugs.is_users(file) else "framework"
