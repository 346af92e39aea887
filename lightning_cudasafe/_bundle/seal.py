"""Write a bundle: whole or not at all, and for its owner only. Standard library only."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path

from .manifest import MANIFEST, Manifest


def seal(dirpath: Path, manifest: Manifest, files: Mapping[str, Iterable[bytes]]) -> Path:
    dirpath.mkdir(parents=True, exist_ok=True)
    folder = dirpath / f"{time.strftime('%Y%m%d-%H%M%S')}-rank{manifest.rank}-{manifest.run_id[:6]}"
    partial = Path(tempfile.mkdtemp(prefix=".partial-", dir=dirpath))
    try:
        for name, chunks in files.items():
            _write(partial / name, chunks)
        _write(partial / MANIFEST, [json.dumps(asdict(manifest)).encode()])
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


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.writelines(chunks)
