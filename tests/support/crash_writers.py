"""Find a process's crash writers, which are not its children."""

from contextlib import suppress
from pathlib import Path


def crash_writers_of(process):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            words = file.read_bytes().split(b"\0")
            if len(words) > 5 and b"crash_writer.process" in words[3] and words[5] == b"%d" % process:
                found.append(int(file.parent.name))
    return found
