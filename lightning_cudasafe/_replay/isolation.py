"""Run each trial in a fork: it may segfault, hang or kill the device, and it does not pay for imports."""

import gc
import os
import pickle
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import TypeVar

import torch

from .process import NO_LIMIT, describe_exit

T = TypeVar("T")

CAN_FORK = sys.platform == "linux"
_THREADS = torch.get_num_threads()


class TrialDied(Exception):
    pass


def prepare_to_fork() -> None:
    if CAN_FORK:
        torch.set_num_threads(1)  # an OpenMP pool that has been used hangs its forks


def isolated(function: Callable[[], T], timeout: float = NO_LIMIT) -> T:
    """Where forking is unsafe, this is a plain call, and the limit on the whole process is the only one."""
    if not CAN_FORK:
        return function()
    gc.freeze()  # or the fork's first full collection would copy every page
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
    if answer is None:
        raise TrialDied(f"it did not finish in {timeout:.0f} s")
    try:
        result: T = pickle.loads(answer)
    except (EOFError, pickle.UnpicklingError):
        raise TrialDied(f"its process {describe_exit(status)}") from None
    return result


def _serve(function: Callable[[], object], descriptor: int) -> None:
    try:
        torch.set_num_threads(_THREADS)
        with open(descriptor, "wb", closefd=False) as pipe:
            pickle.dump(function(), pipe)
        os._exit(0)  # no destructors: they abort on a dead device
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _read_all(descriptor: int, deadline: float) -> bytes | None:
    chunks = []
    while select.select([descriptor], [], [], max(deadline - time.monotonic(), 0))[0]:
        chunks.append(os.read(descriptor, 2**20))
        if not chunks[-1]:
            return b"".join(chunks)
    return None
