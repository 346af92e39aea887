"""Turn records into a bundle under `dirpath`, in the training process or the sentinel. Standard library only."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .manifest import FORMAT_VERSION, MANIFEST, AnchorRecord, Cause, FrozenRecord, Manifest, Setup, StepRecord, now
from .seal import seal

Records = Sequence[tuple[StepRecord | AnchorRecord | FrozenRecord, Iterable[bytes]]]


class TooManyBundles(Exception):
    pass


@dataclass(frozen=True)
class PendingBundle:
    """Where a run's bundle goes, and what its manifest says besides the records."""

    dirpath: Path
    max_bundles: int
    run_id: str
    rank: int
    setup: Setup
    started: float
    cause: Cause | None = None
    created: str = ""

    def because(self, cause: Cause) -> "PendingBundle":
        return replace(self, cause=cause, created=now())

    def seal(self, records: Callable[[], Records], on_unwritable: Callable[[str], None]) -> tuple[Path, Manifest]:
        try:
            return self._seal_in(self.dirpath, records())
        except OSError as error:
            on_unwritable(f"{self.dirpath} cannot be written to ({error}), so the temporary folder will be tried.")
            return self._seal_in(Path(tempfile.gettempdir()), records())

    def _seal_in(self, dirpath: Path, records: Records) -> tuple[Path, Manifest]:
        assert self.cause is not None
        ours = f"-rank{self.rank}-{self.run_id[:6]}"
        if (held := sum(not folder.name.endswith(ours) for folder in sealed_in(dirpath))) >= self.max_bundles:
            raise TooManyBundles(
                f"This crash was not saved: {dirpath} already holds {held} {'bundle' if held == 1 else 'bundles'}, "
                f"and max_bundles={self.max_bundles} keeps a restart loop from filling the disk. "
                "Delete some, or raise `max_bundles`."
            )
        steps = [record for record, _ in records if isinstance(record, StepRecord)]
        anchors = [record for record, _ in records if isinstance(record, AnchorRecord)]
        manifest = Manifest(
            FORMAT_VERSION, self.run_id, self.rank, self.created, self.cause, self.setup, steps, anchors
        )
        return seal(dirpath, manifest, {record.file: data for record, data in records}), manifest


def sealed_in(dirpath: Path) -> list[Path]:
    return [file.parent for file in dirpath.glob(f"[!.]*-rank*/{MANIFEST}")]
