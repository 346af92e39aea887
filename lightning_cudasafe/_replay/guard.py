"""Keep the user's hooks from the user's files, and a whole replay from the network.

A hook often saves something before it gets to the fault, so the usual ways to write lead nowhere. An audit hook
refuses the others.
"""

import builtins
import io
import os
import re
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from .._base.bugs import passes_on
from .._base.errors import Refused
from .._base.patches import Patches

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGES = {  # audit events, with how many of their first arguments are paths that they change
    **dict.fromkeys(("os.mkdir", "os.remove", "os.rmdir", "os.truncate", "os.chmod", "os.chown", "os.utime"), 1),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink"), 2),
    "sqlite3.connect": 1,
}
_COMPILERS_CACHES = re.compile(r"/(\.triton|torch_extensions|torchinductor_[^/]+)(/|$)")  # a step may compile a kernel
_INTERNET = (socket.AF_INET, socket.AF_INET6)
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
_PROCESSES = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.kill", "os.killpg")
_SKIPPED = {  # functions, with the places of the arguments that they write to
    "os": {"mkdir": [0], "remove": [0], "unlink": [0], "rmdir": [0], "rename": [0, 1], "replace": [0, 1]},
    "shutil": {"rmtree": [0], "copyfile": [1], "copy": [1], "copy2": [1], "copytree": [1], "move": [0, 1]},
    "cv2": {"imwrite": [0]},
    "safetensors.torch": {"serialize_file": [1]},
}


class _State:
    """An audit hook cannot be removed, so it asks here whether it applies."""

    is_offline = allows_processes = False
    scratch: str | None = None  # while it is set, the only folder that may be written to


@contextmanager
def offline() -> Iterator[None]:
    _install()
    with Patches() as patches:
        patches.set(_State, "is_offline", True)
        yield


@contextmanager
def as_if_in(home: str) -> Iterator[None]:
    """A replay works in a scratch folder. A step still finds the run's files, and the folders that it had made."""
    scratch = os.path.join(os.getcwd(), "")

    def find(path: Any, writes: bool) -> Any:
        if not isinstance(path, (str, os.PathLike)) or not (full := os.path.abspath(path)).startswith(scratch):
            return path
        if writes:
            os.makedirs(os.path.dirname(full), exist_ok=True)
        return path if writes or os.path.exists(full) else os.path.join(home, full.removeprefix(scratch))

    @passes_on
    def open_file(original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return original(find(file, not set(mode).isdisjoint("wax+")), mode, *args, **kwargs)

    with Patches() as patches:
        for module in (builtins, io):
            patches.wrap(module, "open", open_file)
        patches.wrap(torch.serialization, "_open_zipfile_writer", passes_on(lambda make, to: make(find(to, True))))
        yield


@contextmanager
def read_only(scratch: str, *, allows_processes: bool = False) -> Iterator[None]:
    with offline(), Patches() as patches:
        patches.set(_State, "allows_processes", allows_processes)
        patches.set(_State, "scratch", os.path.realpath(scratch))
        patches.set(tempfile, "tempdir", scratch)
        for home in (builtins, io):
            patches.wrap(home, "open", _open)
        patches.wrap(os, "open", _open_descriptor)
        patches.wrap(torch.serialization, "_open_zipfile_writer", _open_zip)  # it writes from C++
        for name in ("abort", "_exit"):
            patches.set(os, name, partial(_refuse, "end its process"))
        for module in _SKIPPED.keys() & sys.modules.keys():
            for name in _SKIPPED[module].keys() & vars(sys.modules[module]).keys():
                patches.wrap(sys.modules[module], name, partial(_unless_outside, _SKIPPED[module][name]))
        yield


def _is_outside(path: Any) -> bool:
    if _State.scratch is None or not isinstance(path, (str, bytes, os.PathLike)):
        return False
    real = os.path.realpath(os.fsdecode(path))
    if _COMPILERS_CACHES.search(real):
        return False
    return real != os.devnull and not f"{real}{os.sep}".startswith(f"{_State.scratch}{os.sep}")


@passes_on
def _open(original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if set(mode) & set("wax") and _is_outside(file):
        file, mode = os.devnull, mode.replace("x", "w")
    return original(file, mode, *args, **kwargs)


@passes_on
def _open_descriptor(original: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    if flags & _WRITES and _is_outside(path):
        return original(os.devnull, os.O_RDWR)
    return original(path, flags, *args, **kwargs)


@passes_on
def _open_zip(original: Callable[[Any], Any], target: Any) -> Any:
    return original(os.devnull if _is_outside(target) else target)


@passes_on
def _unless_outside(places: list[int], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    paths = [args[place] for place in places if place < len(args)]
    return None if any(map(_is_outside, paths)) else original(*args, **kwargs)


@passes_on
def _refuse(what: str, *_: Any) -> None:
    raise Refused(f"a replay may not {what}")


@cache
def _install() -> None:
    sys.addaudithook(_audit)


@passes_on
def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _State.is_offline:
        return
    if event in _LOOKUPS or (event in ("socket.connect", "socket.sendto") and arguments[0].family in _INTERNET):
        _refuse("reach the network")
    if _State.scratch is None:
        return
    if not _State.allows_processes and (event in _PROCESSES or event == "socket.connect"):
        _refuse("start or reach other processes from a hook")
    changed = arguments[: bool(arguments[2] & _WRITES)] if event == "open" else arguments[: _CHANGES.get(event, 0)]
    if any(map(_is_outside, changed)):
        _refuse("change your files")
