"""Have Linux itself refuse writes, TCP connections and signals. That also binds native code and child processes.

It stops file writes from Linux 5.19, truncation from 6.2, TCP connections from 6.7, and signals from 6.12.
"""

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# The numbers are those of <linux/landlock.h> and <linux/prctl.h>.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_VERSION = 1
_PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_REFER = 1 << 13  # from version 2
_TRUNCATE = 1 << 14  # from version 3
_CONNECT_TCP = 1 << 1  # from version 4
_SIGNAL = 1 << 1  # from version 6


def version() -> int:
    """Return the version of Landlock, or 0 where there is none."""
    return max(_call(_CREATE_RULESET, None, 0, _ASK_VERSION), 0) if sys.platform == "linux" else 0


def confine(writable: Iterable[str], *, files_only: bool = False) -> None:
    """Restrict this thread, and all that it starts. Version 1 is not used: it refuses every move between folders."""
    abi = version()
    if abi < 2:
        return
    on_files = _WRITE_FILE | (_TRUNCATE if abi >= 3 else 0)
    on_folders = on_files | _REMOVE_AND_MAKE | _REFER
    on_network = _CONNECT_TCP if abi >= 4 and not files_only else 0
    on_processes = _SIGNAL if abi >= 6 and not files_only else 0
    handled = struct.pack("=QQQ", on_folders, on_network, on_processes)
    ruleset = _call(_CREATE_RULESET, handled, len(handled), 0)
    if ruleset < 0:
        return
    for path in writable:
        with suppress(OSError):
            descriptor = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", on_folders if os.path.isdir(path) else on_files, descriptor)
            _call(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            os.close(descriptor)
    ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def open_for_writing() -> set[str]:
    """Return the files that this process has open for writing."""
    found = set()
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            if link.lstat().st_mode & stat.S_IWUSR and link.is_file():  # the link's own mode says how it was opened
                found.add(os.readlink(link))
    return found


def _call(number: int, *arguments: int | bytes | None) -> int:
    widened = [ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments)]
    return int(ctypes.CDLL(None).syscall(*widened))
