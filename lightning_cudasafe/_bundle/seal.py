"""Write a bundle: whole or not at all, and for its owner only. Standard library only."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from .manifest import MANIFEST, Manifest


def seal(dirpath: Path, manifest: Manifest, files: Mapping[str, Iterable[bytes]]) -> Path:
    dirpath.mkdir(parents=True, exist_ok=True)
    created = datetime.fromisoformat(manifest.created).astimezone()
    folder = dirpath / f"{created:%Y%m%d-%H%M%S}-rank{manifest.rank}-{manifest.run_id[:6]}"
    if (folder / MANIFEST).exists():  # the sentinel, after a process that sealed its bundle and then died
        return folder
    partial = Path(tempfile.mkdtemp(prefix=f".partial-{manifest.run_id}-", dir=dirpath))
    try:
        checks = {name: _write(partial / name, chunks) for name, chunks in files.items()}
        _write(partial / MANIFEST, [replace(manifest, files=checks).to_json().encode()])
        partial.rename(folder)
    except OSError:
        if not (folder / MANIFEST).exists():  # else the process and its sentinel raced, and the other won
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return folder


def remove_partial(dirpath: Path, run_id: str) -> None:
    """What a process left that died while it was sealing."""
    for partial in dirpath.glob(f".partial-{run_id}-*"):
        shutil.rmtree(partial, ignore_errors=True)


def add_file(folder: Path, name: str, text: str) -> None:
    """Add to a sealed bundle. A file that is already there stays as it is."""
    if (folder / name).exists():
        return
    partial = folder / f".partial-{os.getpid()}-{name}"
    try:
        _write(partial, [text.encode()])
        partial.rename(folder / name)
    finally:
        partial.unlink(missing_ok=True)


def _write(path: Path, chunks: Iterable[bytes]) -> list[int]:
    """Returns the file's size and CRC-32."""
    size = checksum = 0
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        for chunk in chunks:
            file.write(chunk)
            size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    return [size, checksum]
