"""Under `recover` each rank writes its loop position to disk, because a rank that did not crash leaves no bundle.

A position holds the rank's random states and up to 4 MiB of other state.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from .._bundle import revive
from .._bundle.manifest import read_manifest
from .._bundle.pickling import take_apart
from .._bundle.run_state import LoopPosition
from .._bundle.saving import put_file
from .._report.announce import warn
from .job import RANKS, folder_of

# A rank holds only snapshots from its recent batches and a few older ones, so markers beyond these are removed.
_RECENT_BATCHES = 64
_OLDER_SNAPSHOTS = 4
_LATEST = 3  # loop positions that stay in any case, because another rank may be behind


class LoopPositionFiles:
    """Writes one rank's loop positions, and marker files that tell the other ranks which steps it has snapshots of."""

    def __init__(self, dirpath: Path, experiment: str, rank: int) -> None:
        ranks = folder_of(dirpath, experiment) / RANKS
        self._rank = rank
        self._folder = ranks / str(rank)
        self._marks = ranks / "anchored"
        self._written: list[int] = []
        self._snapshotted: list[int] = []

    def write(self, loop_position: LoopPosition, has_snapshot: bool) -> None:
        """Write a loop position, which waits for the device. A failing disk only makes a resumed run less exact."""
        batches = loop_position["batches"]
        chunks = take_apart(loop_position, {}).buffers()
        try:
            if not self._written:  # those of an earlier start belong to a crash that has been dealt with
                self._start()
            if has_snapshot:
                self._mark(batches).touch()
                self._snapshotted.append(batches)
            put_file(self._folder, _name(batches), chunks)
            self._written.append(batches)
            self._prune(batches)
        except OSError as error:
            warn(f"{self._folder} cannot be written to ({error.strerror}), so this rank would resume with other draws.")

    def _start(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        for folder in (self._folder, self._marks):
            folder.mkdir(parents=True, exist_ok=True)
        for mark in self._marks.glob(f"*.{self._rank}"):
            mark.unlink()

    def _prune(self, batches: int) -> None:
        snapshotted = self._snapshotted
        while len(snapshotted) > _OLDER_SNAPSHOTS and snapshotted[_OLDER_SNAPSHOTS] < batches - _RECENT_BATCHES:
            self._mark(snapshotted.pop(0)).unlink(missing_ok=True)
        wanted = {mark.stem for mark in self._marks.iterdir()}
        for old in [each for each in self._written[:-_LATEST] if str(each) not in wanted]:
            (self._folder / _name(old)).unlink(missing_ok=True)
            self._written.remove(old)

    def _mark(self, batches: int) -> Path:
        return self._marks / f"{batches}.{self._rank}"


def read(bundle: Path, batches: int, besides: int) -> list[LoopPosition]:
    """Return the loop positions that every rank except `besides` wrote after that many batches."""
    setup = read_manifest(bundle).setup
    if not setup.experiment:
        return []
    found = []
    for rank in range(setup.world_size):
        file = folder_of(bundle.parent, setup.experiment) / RANKS / str(rank) / _name(batches)
        with suppress(OSError):
            if rank != besides and file.exists():
                found.append(revive.load(file))
    return found


def _name(batches: int) -> str:
    return f"bookmark-{batches:08d}.safetensors"
