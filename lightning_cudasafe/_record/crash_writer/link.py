"""The training process's end of the crash writer: start it, point `faulthandler` at it, and undo both."""

import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from ..._report import announce
from ..._util import fault_handler

_STDOUT = 1
_STDERR = 2
_TIME_TO_DIE = 5  # seconds

# It forks and exits. If the crash writer were a child of the training process, `os.wait()` would wait for it.
_PROGRAM = f"""
import os, sys
if writer := os.fork():
    os.write(int(sys.argv[4]), b"%d" % writer)
    os._exit(0)
sys.path.append(sys.argv[1])
from {__package__}.process import main
main(*map(int, sys.argv[2:]))
"""

_active: list["CrashWriterLink"] = []  # several when a hook runs a Trainer of its own


def warn_of_no_crash_writer(reason: object) -> None:
    announce.warn(f"The crash writer could not be set up ({reason}), so an abort may leave no bundle.")


class CrashWriterLink:
    """Starts the crash writer's process, and points `faulthandler` at its socket for as long as it lives."""

    def __init__(self, index_file: int, ring_buffer_files: list[int]) -> None:
        self._index_file = index_file
        self._ring_buffer_files = ring_buffer_files
        self._crash_writer: int | None = None
        self._socket = socket.socket(socket.AF_UNIX)  # It reserves one descriptor, which a restart reuses.
        self._borrower = fault_handler.Borrower(self._socket.fileno(), self._restart)
        fault_handler.borrow(self._borrower)
        _active.append(self)
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def close(self, *, patience: float = 0) -> None:
        """Stop the crash writer. If it is saving a bundle, it has `patience` seconds to finish."""
        if self in _active:
            self._stop(patience)
            self._release()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(True)  # After `socket.setdefaulttimeout`, a crashing thread would not be held.
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)  # the kernel's minimum: a few writes
            os.dup2(ours.fileno(), self._socket.fileno(), inheritable=False)
            forward_to = _forwarding_descriptor()
            files = [self._index_file, theirs.fileno(), forward_to]
            arguments = [Path(__file__).parents[3], os.getpid(), *files]  # where the package is, and those of `main`
            subprocess.run(
                [sys.executable, "-ISB", "-c", _PROGRAM, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=None if forward_to == _STDOUT else subprocess.DEVNULL,
                pass_fds=[file for file in (*files, *self._ring_buffer_files) if file > _STDERR],
                start_new_session=True,  # launchers and terminals signal whole process groups
            )
        process_id = os.read(self._socket.fileno(), 32)
        if not process_id:
            raise OSError("its process did not start")
        self._crash_writer = int(process_id)

    def _stop(self, patience: float = 0) -> None:
        crash_writer = self._crash_writer
        self._crash_writer = None
        if crash_writer is None or self._has_hung_up(patience):  # Its process id may be another's by now.
            return
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(crash_writer, signal.SIGKILL)
            self._has_hung_up(_TIME_TO_DIE)
            os.waitpid(crash_writer, 0)  # The first process of a container adopts every orphan.

    def _restart(self) -> None:
        """Start anew after the user has changed `faulthandler`'s settings: the old process cannot inherit a file."""
        self._stop()
        try:
            self._start()
        except OSError as error:
            warn_of_no_crash_writer(error)
            self._release()

    def _has_hung_up(self, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def _release(self) -> None:
        _active.remove(self)
        fault_handler.give_back(self._borrower)
        self._socket.close()


def _forwarding_descriptor() -> int:
    """Return where the user's own `faulthandler` writes, or -1 if that is off or its file has been closed."""
    descriptor = fault_handler.users_descriptor()
    with suppress(OSError):
        if descriptor is not None:
            os.fstat(descriptor)
            return descriptor
    return -1


def _after_fork() -> None:
    """Detach a forked child from the crash writer, since a loader worker's crash is not the training's."""
    for link in reversed(_active[:]):
        link._release()


fault_handler.follow_settings()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
