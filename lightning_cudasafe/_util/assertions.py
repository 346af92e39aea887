"""Read the line that a failed kernel prints. The driver writes it to C's `stderr`, and the exception lacks it.

That stream is given a buffer of ours and flushes it at each line's end, so the latest line stays there to be read.
"""

import ctypes
import re
import sys
from functools import cache

from .errors import leak

_SIZE = 4096
_BY_LINE = 1
_ASSERTION = re.compile(r"Assertion `([^\n]+?)` failed")
_buffers: list[ctypes.Array[ctypes.c_char]] = []


@cache
def listen_for_assertions() -> None:
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        _buffers.append(buffer := ctypes.create_string_buffer(_SIZE))
        leak(buffer)  # C writes to it until the process has gone
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stderr"), buffer, _BY_LINE, ctypes.c_size_t(_SIZE))


def printed_assertion() -> str | None:
    found = (_ASSERTION.search(buffer.raw.decode(errors="replace")) for buffer in _buffers)
    return next((each[1] for each in found if each), None)
