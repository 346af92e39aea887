"""Files in memory, which unlike /dev/shm are not limited by a container's small mount. Standard library only."""

import ctypes
import os
import sys
import weakref
from collections.abc import Callable

_CLOSE_ON_EXEC = 1
_PUNCH_HOLE = 3  # with FALLOC_FL_KEEP_SIZE

# Not os.memfd_create: conda's Pythons lack it, even on a system that has it.
_library = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
_create = getattr(_library, "memfd_create", None)


def memory_file(name: str) -> int | None:
    """A new one's descriptor, or None where the system has none."""
    if _create is None:
        return None
    if (descriptor := _create(name.encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def close_in_forks(method: Callable[[], None]) -> None:
    """For a file that ranks share, which none may truncate. A persistent loader worker would keep its memory."""
    held = weakref.WeakMethod(method)
    os.register_at_fork(after_in_child=lambda: (close := held()) and close())


def give_back(descriptor: int, offset: int, length: int) -> bool:
    """Free the memory behind a part of one. A sandbox such as gVisor may not be able to."""
    return _library is not None and not _library.fallocate(
        descriptor, _PUNCH_HOLE, *map(ctypes.c_int64, (offset, length))
    )
