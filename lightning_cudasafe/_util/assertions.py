"""Read the line that a failed kernel prints. The driver writes it to C's `stderr`, and the exception lacks it.

That stream is given a buffer of ours and flushes it at each line's end, so the latest line stays there to be read.
"""

import ctypes
import re
import sys
from functools import cache

from .errors import leak

_SIZE = 4096
_LINE_BUFFERED = 1  # C's _IOLBF
_ASSERTION = re.compile(r"Assertion `([^\n]+?)` failed")
_buffers: list[ctypes.Array[ctypes.c_char]] = []


@cache
def listen_for_assertions() -> None:
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        buffer = ctypes.create_string_buffer(_SIZE)
        _buffers.append(buffer)
        leak(buffer)  # C writes to it until the process has gone
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stderr"), buffer, _LINE_BUFFERED, ctypes.c_size_t(_SIZE))


def printed_assertion() -> str | None:
    """Return the condition that a failed kernel has printed, if it is still in the buffer."""
    for buffer in _buffers:
        if match := _ASSERTION.search(buffer.raw.decode(errors="replace")):
            return match[1]
    return None
