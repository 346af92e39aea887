"""Files in memory, which unlike /dev/shm are not limited by a container's small mount. Standard library only."""

import ctypes
import os
import sys

_CLOSE_ON_EXEC = 1

# Not os.memfd_create: conda's Pythons lack it, even on a system that has it.
_create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None) if sys.platform == "linux" else None


def memory_file(name: str) -> int | None:
    """A new one's descriptor, or None where the system has none."""
    if _create is None:
        return None
    if (descriptor := _create(name.encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)
