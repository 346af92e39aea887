"""Write a bundle: whole or not at all, and for its owner only. Standard library only."""

import json
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from .manifest import MANIFEST, Manifest


def seal(dirpath: Path, manifest: Manifest, files: Mapping[str, Iterable[bytes]]) -> Path:
    dirpath.mkdir(parents=True, exist_ok=True)
    folder = dirpath / f"{time.strftime('%Y%m%d-%H%M%S')}-rank{manifest.rank}-{manifest.run_id[:6]}"
    partial = Path(tempfile.mkdtemp(prefix=".partial-", dir=dirpath))
    try:
        checks = {name: _write(partial / name, chunks) for name, chunks in files.items()}
        _write(partial / MANIFEST, [json.dumps(asdict(replace(manifest, files=checks))).encode()])
        partial.rename(folder)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    return folder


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
