"""Write a bundle: whole or not at all, and for its owner only. Standard library only."""

import os
import shutil
import tempfile
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from .manifest import FORMAT_VERSION, MANIFEST, AnchorRecord, Cause, FrozenRecord, Manifest, Setup, StepRecord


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


Records = Sequence[tuple[StepRecord | AnchorRecord | FrozenRecord, Iterable[bytes]]]


class TooManyBundles(Exception):
    """`max_bundles` is reached. Its message is for the user."""


@dataclass(frozen=True)
class PendingBundle:
    """Where a run's bundle goes, and what its manifest says besides the records."""

    dirpath: Path
    max_bundles: int
    rank: int
    setup: Setup
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.time)
    cause: Cause | None = None
    created: str = ""

    def because(self, cause: Cause) -> "PendingBundle":
        return replace(self, cause=cause, created=datetime.now(UTC).isoformat(timespec="seconds"))

    def manifest(self, steps: list[StepRecord], anchors: list[AnchorRecord]) -> Manifest:
        assert self.cause is not None
        return Manifest(FORMAT_VERSION, self.run_id, self.rank, self.created, self.cause, self.setup, steps, anchors)

    def seal(self, records: Callable[[], Records], on_unwritable: Callable[[str], None]) -> tuple[Path, Manifest]:
        try:
            return self._seal_in(self.dirpath, records())
        except OSError as error:
            on_unwritable(f"{self.dirpath} cannot be written to ({error}), so the temporary folder will be tried.")
            return self._seal_in(Path(tempfile.gettempdir()), records())

    def _seal_in(self, dirpath: Path, records: Records) -> tuple[Path, Manifest]:
        ours = f"-rank{self.rank}-{self.run_id[:6]}"
        if (
            held := sum(not folder.name.endswith(ours) for folder in bundles_in(dirpath) if "-rank" in folder.name)
        ) >= self.max_bundles:
            raise TooManyBundles(
                f"This crash was not saved: {dirpath} already holds {held} {'bundle' if held == 1 else 'bundles'}, "
                f"and max_bundles={self.max_bundles} keeps a restart loop from filling the disk. "
                "Delete some, or raise `max_bundles`."
            )
        steps = [record for record, _ in records if isinstance(record, StepRecord)]
        manifest = self.manifest(steps, [record for record, _ in records if isinstance(record, AnchorRecord)])
        return seal(dirpath, manifest, {record.file: data for record, data in records}), manifest


def bundles_in(folder: Path) -> list[Path]:
    """Oldest first. One that is still being written has a name that starts with a dot."""
    return sorted(file.parent for file in folder.glob(f"[!.]*/{MANIFEST}"))
