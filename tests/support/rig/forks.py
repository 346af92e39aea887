"""Run a function in a fork. A dead device stays dead, and CUDA does not work in a fork of a process that used it.

So pytest's own process only imports, and every test gets a fresh copy of it.
"""

import os
import pickle
import random
import sys
import tempfile
from contextlib import nullcontext

import pytest

from .our_warnings import unexpected_ones_fail


def in_fork(function, *arguments, may_warn=False):
    """Returns its result, and fails or skips as it does. It also fails at a warning of ours that it did not expect."""
    with tempfile.TemporaryFile() as file:
        state = random.getstate()
        if (pid := os.fork()) == 0:
            try:
                random.setstate(state)
                file.write(pickle.dumps(_ending(function, arguments, may_warn)))
                for stream in (file, sys.stdout, sys.stderr):
                    stream.flush()
            finally:
                os._exit(0)  # no destructors: they abort on a dead device
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        file.seek(0)
        ending, value = pickle.loads(file.read() or pickle.dumps(("failed", f"its process ended with status {status}")))
    if ending == "skipped":
        pytest.skip(value)
    if ending == "failed":
        pytest.fail(value, pytrace=False)
    return value


def _ending(function, arguments, may_warn):
    try:
        with nullcontext() if may_warn else unexpected_ones_fail():
            return "returned", function(*arguments)
    except pytest.skip.Exception as skip:
        return "skipped", skip.msg
    except BaseException:
        # Without the arguments' values, which may lie on a dead device.
        return "failed", str(pytest.ExceptionInfo.from_current().getrepr(style="short", funcargs=False))
