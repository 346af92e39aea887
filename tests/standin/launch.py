"""The environment in which a process, and every process that it starts, has the stand-in GPU."""

import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from .build import PRELOADED, libraries


@contextmanager
def environment(**settings: str) -> Iterator[dict[str, str]]:
    """Processes that are given the same one share the device's memory."""
    with tempfile.TemporaryDirectory(prefix="standin-") as state:
        yield os.environ | {"LD_PRELOAD": _preload(), "STANDIN_STATE": state} | settings


def activate() -> None:
    """Give it to this process too. Libraries that are loaded later find its symbols first, so torch must come later."""
    assert "torch" not in sys.modules, "torch has already been imported"
    for name in PRELOADED:
        ctypes.CDLL(str(libraries() / name), ctypes.RTLD_GLOBAL)
    os.environ["LD_PRELOAD"] = _preload()


def _preload() -> str:
    paths = [str(libraries() / name) for name in PRELOADED] + os.environ.get("LD_PRELOAD", "").split()
    return " ".join(dict.fromkeys(paths))
