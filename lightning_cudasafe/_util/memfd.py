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
    """Create a file in memory and return its descriptor, or None where the system has no such files."""
    if _create is None:
        return None
    descriptor = _create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def close_in_forks(method: Callable[[], None]) -> None:
    """Call a `close` method in each fork of this process, for as long as its object lives.

    A persistent loader worker would otherwise keep the memory of a file that ranks share, which none may truncate.
    """
    held = weakref.WeakMethod(method)

    def close_if_alive() -> None:
        if close := held():
            close()

    os.register_at_fork(after_in_child=close_if_alive)


def give_back(descriptor: int, offset: int, length: int) -> bool:
    """Free the memory behind a part of a file, and return whether that worked. Under gVisor it may not."""
    if _library is None:
        return False
    return bool(_library.fallocate(descriptor, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(length)) == 0)
