"""Tell the failures that get a bundle from those that pass untouched, and find the user's line."""

import ctypes
import linecache
import re
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import PurePath
from types import FrameType

import torch

from .._bundle.manifest import Cause
from .._report.model import Source, Step
from .._report.wording import first_line

_NOT_OURS = re.compile(
    r"out of memory|can't allocate memory|DataLoader worker|DataLoader timed out|"
    r"Connection (closed|reset) by peer|NCCL|gloo/|CUDNN_STATUS_NOT_SUPPORTED"
)
_NO_MEMORY = re.compile("out of memory|STATUS_ALLOC_FAILED")
_FRAMEWORKS = {"torch", "triton", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"}
_OUR_PACKAGE = __name__.partition(".")[0]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class NonfiniteLoss(RuntimeError):
    """Stops a run under `stop_on_nonfinite`."""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def gist(error: BaseException) -> str:
    return first_line(str(error))[:300]


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {gist(error)}"


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or bool(_NO_MEMORY.search(str(error)))


def error_code(error: BaseException | None) -> int | None:
    return getattr(error, "error_code", None)


def cause_of(error: BaseException, sticky: RuntimeError | None, phase: str, step: Step) -> Cause:
    """`sticky` is the device's own error, if it has died."""
    kind = "device_fault" if sticky else "nonfinite_loss" if isinstance(error, NonfiniteLoss) else "exception"
    frames = frames_of(error)
    source, compiled, device_error = users_line(frames), is_compiled(frames), gist(sticky) if sticky else None
    return Cause(
        kind, type(error).__name__, str(error), phase, step, source, compiled, device_error, error_code(sticky)
    )


def could_be_bad_value(error: BaseException) -> bool:
    """Whether this is how a device-side assert looks when a host check catches it first."""
    communication = getattr(torch.distributed, "DistError", ())
    if is_out_of_memory(error) or isinstance(error, (NotImplementedError, RecursionError, communication)):
        return False
    return isinstance(error, (RuntimeError, IndexError)) and not _NOT_OURS.search(str(error))


def leak(*objects: object) -> None:
    """Freeing pinned memory on a dead device aborts the process, even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """Innermost first."""
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def is_compiled(frames: Iterable[tuple[FrameType, int]]) -> bool:
    """Whether these frames run compiled or scripted code, whose errors are not worded as eager ops' are."""
    compilers = ("torch._dynamo.", "torch._inductor.", "torch._functorch._aot_autograd.")
    return any(frame.f_globals.get("__name__", "").startswith(compilers) for frame, _ in frames)


def users_line(frames: Iterable[tuple[FrameType, int]]) -> Source | None:
    """The innermost line of the user's own code, or else of a library that is not the framework."""
    found = None
    for frame, line in frames:
        owner = owner_of(frame)
        if owner == "user" or (owner == "library" and found is None):
            found = (frame.f_code.co_filename, line)
        if owner == "user":
            break
    return found and Source(*found, linecache.getline(*found).strip())


def owner_of(frame: FrameType) -> str:
    """Whose code it runs: "user", "library" or "framework"."""
    return _owner(frame.f_code.co_filename, frame.f_globals.get("__name__", ""))


@cache
def _owner(file: str, module: str) -> str:
    installed = not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)
    package = module.partition(".")[0]
    if module == f"{_OUR_PACKAGE}._demo":
        return "user"
    if package in _FRAMEWORKS or package == _OUR_PACKAGE:
        return "framework"
    if installed:
        return "library"
    return "framework" if file.startswith((_STANDARD_LIBRARY, "<frozen")) else "user"
