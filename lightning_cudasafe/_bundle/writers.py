"""Name the process that writes a file, so that another can tell later whether it has ended. Standard library only."""

import hashlib
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

WRITER = r"[0-9a-f]{12}p[0-9]{1,7}"  # the form of a name: the machine, and the process id


def this_writer() -> str:
    return f"{_machine() or '0' * 12}p{os.getpid()}"


def has_ended(writer: str | None) -> bool | None:
    """None if that cannot be seen from here, as for a process of another machine or container."""
    machine, _, process = (writer or "").partition("p")
    if machine != _machine() or not process.isdecimal():
        return None
    try:
        os.kill(int(process), 0)
        state = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except ProcessLookupError:
        return True
    except (OSError, OverflowError):  # It is another user's, or it has ended just now.
        return None
    return state == b"Z"


def _machine() -> str | None:
    """It is the same for two processes only if a process id means the same to both."""
    if sys.platform == "linux":
        with suppress(OSError):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            facts = [platform.node(), boot, os.readlink("/proc/self/ns/pid")]
            return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]
    return None
