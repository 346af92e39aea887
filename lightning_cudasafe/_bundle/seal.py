"""Write a bundle's files: each whole or not at all, and for its owner only. Standard library only."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from .manifest import MANIFEST, Manifest, read_manifest
from .writers import this_writer

Files = Mapping[str, Iterable[bytes]]


def folder_of(dirpath: Path, manifest: Manifest) -> Path:
    created = datetime.fromisoformat(manifest.created).astimezone()
    return dirpath / f"{created:%Y%m%d-%H%M%S}-rank{manifest.rank}-{manifest.run_id[:6]}"


def seal(dirpath: Path, manifest: Manifest, files: Files) -> Path:
    dirpath.mkdir(parents=True, exist_ok=True)
    folder = folder_of(dirpath, manifest)
    partial = Path(tempfile.mkdtemp(prefix=f".partial-{manifest.run_id}-{this_writer()}-", dir=dirpath))
    try:
        extend(partial, manifest, files)
        partial.rename(folder)
    except OSError:
        if not (folder / MANIFEST).exists():  # else the process and its sentinel raced, and the other won
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return folder


@contextmanager
def holding(folder: Path, *, wait: bool = True) -> Iterator[Manifest]:
    """Its present manifest, for one writer at a time: a process and its sentinel may both be at work.

    Without `wait`, it raises BlockingIOError if another holds it.
    """
    with ExitStack() as undo:
        try:
            import fcntl

            undo.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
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
    """What a process left that died while it was sealing."""
    for partial in folder.parent.glob(f".partial-{run_id}-*"):
        shutil.rmtree(partial, ignore_errors=True)
    with holding(folder):
        for partial in folder.glob(".partial-*"):
            partial.unlink(missing_ok=True)


def add_file(folder: Path, name: str, text: str) -> None:
    """Add to a sealed bundle. A file that is already there stays as it is."""
    if not (folder / name).exists():
        put_file(folder, name, [text.encode()])


def put_file(folder: Path, name: str, chunks: Iterable[bytes]) -> list[int]:
    """Returns its size and CRC-32."""
    partial, size, checksum = folder / f".partial-{this_writer()}-{name}", 0, 0
    try:
        with open(partial, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            for chunk in chunks:
                file.write(chunk)
                size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
        partial.replace(folder / name)
    finally:
        partial.unlink(missing_ok=True)
    return [size, checksum]


def bundles_in(folder: Path) -> list[Path]:
    """Oldest first. One that is still being written has a name that starts with a dot."""
    return sorted(file.parent for file in folder.glob(f"[!.]*/{MANIFEST}"))
