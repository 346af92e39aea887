"""The training process's end of the sentinel: start it, point `faulthandler` at it, and undo both."""

import faulthandler
import gc
import io
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

_STDERR = 2
_FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO, socket.socket)
_PROGRAM = (
    f"import sys; sys.path.append(sys.argv[1]); from {__package__}.process import main; main(*map(int, sys.argv[2:]))"
)

_active: list["SentinelLink"] = []  # several when a hook runs a Trainer of its own


class SentinelLink:
    """Owns the sentinel's process, and `faulthandler` for as long as that lives."""

    def __init__(self, index_file: int, spool_files: list[int]) -> None:
        self._line, theirs = socket.socketpair()
        self._line.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)  # the kernel's minimum: a few writes
        self._sentinel: subprocess.Popen[bytes] | None = None
        self._previous = _disable_faulthandler()
        faulthandler.enable(self._line)  # had it stayed on, it would not put back the handlers that a teardown reset
        _active.append(self)
        try:
            with theirs:
                users = _active[0]._previous
                forward_to = -1 if users is None else _descriptor(users)
                numbers = [os.getpid(), index_file, theirs.fileno(), forward_to]
                self._sentinel = subprocess.Popen(
                    [sys.executable, "-ISB", "-c", _PROGRAM, str(Path(__file__).parents[3]), *map(str, numbers)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[file for file in (*numbers[1:], *spool_files) if file > _STDERR],
                    start_new_session=True,  # launchers and terminals signal whole process groups
                )
        except BaseException:
            self.close()
            raise

    def close(self, *, patience: float = 0) -> None:
        """`patience` is for a sentinel that is sealing."""
        if self not in _active:
            return
        if self._sentinel is not None:
            with suppress(subprocess.TimeoutExpired):
                self._sentinel.wait(patience)
            self._sentinel.kill()
            self._sentinel.wait()
        self._let_go()

    def _let_go(self) -> None:
        _active.remove(self)
        faulthandler.disable()
        if self._previous is not None:
            with suppress(ValueError, OSError):  # the user has closed the file
                faulthandler.enable(self._previous)
        self._line.close()


def _disable_faulthandler() -> Any:
    """Returns where it wrote, if it was on. It has no getter, but its file loses a reference."""
    if not faulthandler.is_enabled():
        return None
    # Up to Python 3.12 it shows its file to the garbage collector. From 3.12, each file shows its type.
    found = [*gc.get_referents(faulthandler), *gc.get_referrers(*_FILE_TYPES)]
    files = [each for each in found if hasattr(each, "fileno")]
    before = list(map(sys.getrefcount, files))
    faulthandler.disable()
    after = list(map(sys.getrefcount, files))
    return next((file for file, old, new in zip(files, before, after, strict=True) if new < old), _STDERR)


def _descriptor(file: Any) -> int:
    with suppress(AttributeError, ValueError, OSError):
        return int(file.fileno())
    return _STDERR


def _after_fork() -> None:
    """A loader worker's crash is not the training's."""
    for link in reversed(_active[:]):
        link._let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
