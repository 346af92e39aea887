"""The training process's end of the sentinel: start it, point `faulthandler` at it, and undo both."""

import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from ..._base import fault_handler
from ..._report import announce

_STDERR = 2
_TIME_TO_DIE = 5  # seconds

# It forks and leaves, so that the sentinel is no child of the training process, whose `os.wait()` would wait for it.
_PROGRAM = f"""
import os, sys
if sentinel := os.fork():
    os.write(int(sys.argv[4]), b"%d" % sentinel)
    os._exit(0)
sys.path.append(sys.argv[1])
from {__package__}.process import main
main(*map(int, sys.argv[2:]))
"""

_active: list["SentinelLink"] = []  # several when a hook runs a Trainer of its own


class SentinelLink:
    """Owns the sentinel's process, and borrows `faulthandler` for as long as that lives."""

    def __init__(self, index_file: int, spool_files: list[int]) -> None:
        self._index_file = index_file
        self._spool_files = spool_files
        self._sentinel: int | None = None
        self._line = socket.socket(socket.AF_UNIX)  # This reserves the descriptor that each sentinel's line takes.
        self._borrower = fault_handler.Borrower(self._line.fileno(), self._restart)
        fault_handler.borrow(self._borrower)
        _active.append(self)
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def close(self, *, patience: float = 0) -> None:
        """`patience` is for a sentinel that is sealing."""
        if self in _active:
            self._stop(patience)
            self._let_go()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(True)  # After `socket.setdefaulttimeout`, a crashing thread would not be held.
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)  # the kernel's minimum: a few writes
            os.dup2(ours.fileno(), self._line.fileno(), inheritable=False)
            numbers = [os.getpid(), self._index_file, theirs.fileno(), _forwarding_descriptor()]
            subprocess.run(
                [sys.executable, "-ISB", "-c", _PROGRAM, str(Path(__file__).parents[3]), *map(str, numbers)],
                stdin=subprocess.DEVNULL,
                stdout=None if numbers[-1] == 1 else subprocess.DEVNULL,
                pass_fds=[file for file in (*numbers[1:], *self._spool_files) if file > _STDERR],
                start_new_session=True,  # launchers and terminals signal whole process groups
            )
        process_id = os.read(self._line.fileno(), 32)
        if not process_id:
            raise OSError("its process did not start")
        self._sentinel = int(process_id)

    def _stop(self, patience: float = 0) -> None:
        sentinel = self._sentinel
        self._sentinel = None
        if sentinel is None or self._has_hung_up(patience):  # Its process id may be another's by now.
            return
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(sentinel, signal.SIGKILL)
            self._has_hung_up(_TIME_TO_DIE)
            os.waitpid(sentinel, 0)  # The first process of a container adopts every orphan.

    def _restart(self) -> None:
        """The user has changed the settings of `faulthandler`, and a sentinel has only the file that it inherited."""
        self._stop()
        try:
            self._start()
        except OSError as error:
            announce.warn(f"The sentinel could not be set up ({error}), so an abort may leave no bundle.")
            self._let_go()

    def _has_hung_up(self, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._line, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def _let_go(self) -> None:
        _active.remove(self)
        fault_handler.give_back(self._borrower)
        self._line.close()


def _forwarding_descriptor() -> int:
    """Where the user's own `faulthandler` writes, or -1 if that is off or its file has been closed."""
    descriptor = fault_handler.users_descriptor()
    with suppress(OSError):
        if descriptor is not None:
            os.fstat(descriptor)
            return descriptor
    return -1


def _after_fork() -> None:
    """A loader worker's crash is not the training's."""
    for link in reversed(_active[:]):
        link._let_go()


fault_handler.follow_settings()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
