"""Choose the GPU for this process and those that it starts: a real one if there is one, and else the stand-in."""

import os
import subprocess
import sys

import standin

REAL, STANDIN = "real", "standin"

_HAS_DRIVER = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"


def choose(*, wants_standin=False):
    """Call before torch is imported. Raises standin.BuildError if there is neither."""
    if not standin.is_active() and (wants_standin or not _has_real_gpu()):
        standin.activate()
    return STANDIN if standin.is_active() else REAL


def _has_real_gpu():
    """Asked in another process, because CUDA does not work in the forks of one that has asked."""
    return subprocess.run([sys.executable, "-IS", "-c", _HAS_DRIVER], capture_output=True).returncode == 0


def trail_by(launches):
    """How late the stand-in reports a fault. Call before the first launch. A real GPU keeps its own pace."""
    os.environ["STANDIN_LAG"] = str(launches)


def hide():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
