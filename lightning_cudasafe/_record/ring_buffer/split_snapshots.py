"""A snapshot whose large tensors lie in another rank's ring buffer, and how it is made whole. Standard library only."""

import errno
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..._bundle.byte_ranges import ByteRange, joined
from ..._bundle.manifest import SnapshotInfo
from .index import Entry


@dataclass(frozen=True)
class SplitSnapshot:
    """What a ring buffer lists in place of the SnapshotInfo, if local rank 0 holds the large tensors."""

    info: SnapshotInfo
    names: list[str]  # of those tensors
    entries: list[Entry]  # local rank 0's snapshot, and its frozen weights
    files: tuple[str, str]  # its index and ring buffer, by this rank's descriptors, which outlive local rank 0

    def lenders(self) -> list[ByteRange]:
        """Return the bytes of `entries`. This, or reading them, raises OSError once local rank 0 has dropped one."""
        index, ring_buffer = (open(path, "rb", 0) for path in self.files)  # noqa: SIM115 (the ranges own them)

        def pread(size: int, offset: int) -> bytes:
            data = os.pread(ring_buffer.fileno(), size, offset)
            if not all(entry.is_listed(index.fileno()) for entry in self.entries):
                raise OSError(errno.ESTALE, "the rank that kept the weights has moved on")
            return data

        pread(0, 0)
        return [ByteRange(pread, entry.offset, entry.length) for entry in self.entries]


def with_snapshots_joined(parts: Sequence[tuple[Any, ByteRange]]) -> list[tuple[Any, ByteRange]]:
    """Make each split snapshot whole. One whose weights are gone stays only if there is no other snapshot."""
    kept = []
    without_weights = []
    for info, data in parts:
        if not isinstance(info, SplitSnapshot):
            kept.append((info, data))
            continue
        try:
            kept.append((info.info, joined(data, info.lenders(), info.names)))
        except OSError:
            without_weights.append((replace(info.info, contents="no_weights"), data))
    return kept if any(isinstance(info, SnapshotInfo) for info, _ in kept) else kept + without_weights
