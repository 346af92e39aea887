"""Run each trial in a fork: it may segfault, hang or kill the device, and it does not pay for imports."""

import ctypes
import gc
import os
import pickle
import select
import signal
import sys
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

import torch

from . import guard
from .spawn import NO_LIMIT
from .trial_error import TrialError

T = TypeVar("T")

CAN_FORK = sys.platform == "linux"

_THREADS = torch.get_num_threads()
_PR_SET_PDEATHSIG = 1


def prepare_to_fork() -> None:
    if CAN_FORK:
        torch.set_num_threads(1)  # an OpenMP pool that has been used hangs its forks


def isolated(function: Callable[[], T], timeout: float = NO_LIMIT) -> T | TrialError:
    """Call the function in a fork, and undo its changes to the guard's view afterwards.

    Where forking is unsafe, this is a plain call, and only the time limit of the whole process applies.
    """
    with guard.undone():
        return _in_a_fork(function, timeout) if CAN_FORK else function()


def _in_a_fork(function: Callable[[], T], timeout: float) -> T | TrialError:
    reading, writing = os.pipe()
    pid = os.fork()
    if pid == 0:
        _serve(function, writing)
    os.close(writing)
    try:
        answer = _read_all(reading, time.monotonic() + timeout)
    finally:
        os.close(reading)
        os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        result: T = pickle.loads(answer or b"")
    except (EOFError, pickle.UnpicklingError):
        return TrialError.of_ending(status, timeout if answer is None else None)
    return result


def _serve(function: Callable[[], object], descriptor: int) -> NoReturn:
    try:
        gc.freeze()  # or the first full collection would copy every page
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        torch.set_num_threads(_THREADS)
        pipe = os.fdopen(descriptor, "wb")
        os.register_at_fork(after_in_child=pipe.close)  # or a process that the step forks would keep it open
        try:
            answer = pickle.dumps(function())
        except BaseException as error:
            answer = pickle.dumps(TrialError.of(error))
        pipe.write(answer)
        pipe.flush()
    finally:
        os._exit(0)  # no destructors: they abort on a dead device


def _read_all(descriptor: int, deadline: float) -> bytes | None:
    """Read to the end of the pipe, or return None at the deadline."""
    chunks = []
    while select.select([descriptor], [], [], max(deadline - time.monotonic(), 0))[0]:
        chunks.append(os.read(descriptor, 2**20))
        if not chunks[-1]:
            return b"".join(chunks)
    return None
