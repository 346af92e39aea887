"""Choose a leader among the ranks of a job that fail together. Standard library only.

The first to fail leads: it alone saves weights and diagnoses. The ranks agree through their folder, since a collective
would hang.
"""

import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .manifest import BundleError, Manifest, read_manifest
from .saving import bundles_in, this_writer

AT_WORK = ".at-work"
_LONGEST_CLAIM = 10  # seconds; an older claim was left by a rank that was killed
_POLL = 0.02  # seconds
_SLOW_POLL = 0.1
_CLOCK_SKEW = 600  # seconds, at most, between this machine and the file system
_HEARTBEAT = 2  # seconds between a leader's touches of AT_WORK
_SILENCE = 30  # seconds without one, after which the leader counts as dead


def manifests_in(dirpath: Path, since: float = 0) -> Iterator[tuple[Path, Manifest]]:
    """Yield each readable bundle in a folder that was saved from the time `since` on, with its manifest."""
    for folder in bundles_in(dirpath):
        with suppress(OSError, BundleError):
            if folder.stat().st_mtime < since - _CLOCK_SKEW:
                continue
            manifest = read_manifest(folder)
            if manifest.saved_at >= since:
                yield folder, manifest


def leader_of(dirpath: Path, job: str | None, since: float) -> Path | None:
    """Return the leader's bundle, or None. A restarted job has the same name, so only one from `since` on counts."""
    found = manifests_in(dirpath, since) if job else ()
    return next((folder for folder, manifest in found if manifest.setup.job == job and not manifest.follows), None)


@contextmanager
def claiming_lead(dirpath: Path, job: str | None, since: float) -> Iterator[Path | None]:
    """Give the leader's bundle. If there is none, the block must save it, and the other ranks wait for that."""
    claim = dirpath / f".claim-{job}"
    deadline = time.monotonic() + _LONGEST_CLAIM
    while job and leader_of(dirpath, job, since) is None and time.monotonic() < deadline:
        with suppress(FileExistsError):
            claim.mkdir(parents=True)
            with suppress(FileNotFoundError):  # A rank that has waited too long removes the claim.
                (claim / this_writer()).touch()
            break
        time.sleep(_POLL)
    try:
        yield leader_of(dirpath, job, since)
    finally:
        shutil.rmtree(claim, ignore_errors=True)


def begin_work(folder: Path) -> None:
    """Mark a leader's bundle as in progress, and keep touching the mark until `end_work` removes it."""

    def beat() -> None:
        with suppress(OSError):  # until the file is gone
            while True:
                time.sleep(_HEARTBEAT)
                os.utime(folder / AT_WORK)

    (folder / AT_WORK).touch(0o600)
    threading.Thread(target=beat, daemon=True).start()


def end_work(folder: Path) -> None:
    with suppress(OSError):
        (folder / AT_WORK).unlink()


def wait_for(leader: Path, seconds: float) -> None:
    """Wait while the leader is at work on its bundle, because a launcher ends every rank once one has exited."""
    deadline = time.monotonic() + seconds
    time.sleep(_SLOW_POLL)  # the bundle is marked just after it is saved
    last_beat = None
    last_change = time.monotonic()
    with suppress(OSError):
        while (now := time.monotonic()) < min(deadline, last_change + _SILENCE):
            beat = (leader / AT_WORK).stat().st_mtime_ns
            if beat != last_beat:
                last_beat = beat
                last_change = now
            time.sleep(_SLOW_POLL)
