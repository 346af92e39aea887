"""Write a bundle's files: each whole or not at all, and for its owner only. Standard library only."""

import hashlib
import os
import platform
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from .manifest import MANIFEST, Manifest, read_manifest

Files = Mapping[str, Iterable[bytes]]


WRITER = r"[0-9a-f]{12}p[0-9]{1,7}"  # what `this_writer` returns: the machine, and the process id


def folder_of(dirpath: Path, manifest: Manifest) -> Path:
    created = datetime.fromisoformat(manifest.created).astimezone()
    return dirpath / f"{created:%Y%m%d-%H%M%S}-rank{manifest.rank}-{manifest.run_id[:6]}"


def save_bundle(dirpath: Path, manifest: Manifest, files: Files) -> Path:
    dirpath.mkdir(parents=True, exist_ok=True)
    folder = folder_of(dirpath, manifest)
    partial = Path(tempfile.mkdtemp(prefix=f".partial-{manifest.run_id}-{this_writer()}-", dir=dirpath))
    try:
        extend(partial, manifest, files)
        partial.rename(folder)
    except OSError:
        if not (folder / MANIFEST).exists():  # else the process and its crash writer raced, and the other won
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return folder


@contextmanager
def holding(folder: Path, *, wait: bool = True) -> Iterator[Manifest]:
    """Lock a bundle and give its manifest. A process and its crash writer may both be adding to it.

    Without `wait`, it raises BlockingIOError if another process holds the lock.
    """
    with ExitStack() as undo:
        try:
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            undo.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except (OSError, ImportError):  # some file systems have no locks
            pass
        yield read_manifest(folder)


def extend(folder: Path, manifest: Manifest, files: Files) -> Manifest:
    """Add `files`, and then the manifest that names them. Until that moment the bundle is as it was."""
    checks = dict(manifest.files)
    try:
        for name, chunks in files.items():
            checks[name] = put_file(folder, name, chunks)
        manifest = replace(manifest, files={name: checks[name] for name in manifest.data_files}, writer=this_writer())
        put_file(folder, MANIFEST, [manifest.to_json().encode()])
    except OSError:  # a full disk needs the room for the report
        for name in files:
            (folder / name).unlink(missing_ok=True)
        raise
    for name in checks.keys() - manifest.files.keys():
        (folder / name).unlink(missing_ok=True)
    return manifest


def remove_partial(folder: Path, run_id: str) -> None:
    """Remove the half-written files of a process that died while it was saving this bundle."""
    for partial in folder.parent.glob(f".partial-{run_id}-*"):
        shutil.rmtree(partial, ignore_errors=True)
    with holding(folder):
        for partial in folder.glob(".partial-*"):
            partial.unlink(missing_ok=True)


def add_file(folder: Path, name: str, text: str) -> None:
    """Add to a saved bundle. A file that is already there stays as it is."""
    if not (folder / name).exists():
        put_file(folder, name, [text.encode()])


def put_file(folder: Path, name: str, chunks: Iterable[bytes | memoryview]) -> list[int]:
    """Write a file whole or not at all, and return its size and CRC-32."""
    partial = folder / f".partial-{this_writer()}-{name}"
    size = 0
    checksum = 0
    try:
        with open(partial, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            for chunk in chunks:
                file.write(chunk)
                size += len(chunk)
                checksum = zlib.crc32(chunk, checksum)
        partial.replace(folder / name)
    finally:
        partial.unlink(missing_ok=True)
    return [size, checksum]


def bundles_in(folder: Path) -> list[Path]:
    """Return a folder's bundles, oldest first. One that is still being written starts with a dot, and is left out."""
    return sorted(file.parent for file in folder.glob(f"[!.]*/{MANIFEST}"))


def this_writer() -> str:
    """Return a name for this process, by which `has_ended` can look it up."""
    return f"{_machine() or '0' * 12}p{os.getpid()}"


def has_ended(writer: str | None) -> bool | None:
    """Return whether a writer has ended, or None if it cannot be seen, as on another machine or in a container."""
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
    """Return an id that is equal for two processes only if a process id means the same to both."""
    if sys.platform == "linux":
        with suppress(OSError):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            facts = [platform.node(), boot, os.readlink("/proc/self/ns/pid")]
            return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]
    return None
