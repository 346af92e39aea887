"""How much host memory capture may use, and for what."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_MOST_FOR_BATCHES = 2 * 2**30  # all of it is written at a crash
_ASSUMED_MEMORY = 16 * 2**30  # where the system does not say


@dataclass(frozen=True)
class Budget:
    """One rank's bytes."""

    batches: int
    anchors: int


def share_out(total: int | None, local_ranks: int) -> Budget:
    """`total` is for the machine, and defaults to a quarter of the memory that the job may use."""
    per_rank = (memory_limit() // 4 if total is None else total) // max(local_ranks, 1)
    batches = min(per_rank // 4, _MOST_FOR_BATCHES)
    return Budget(batches, per_rank - batches)


def memory_limit() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else _ASSUMED_MEMORY
    return min([physical, *_cgroup_limits()])


def _cgroup_limits() -> list[int]:
    """Of our cgroup and its ancestors, in either version: Slurm sets the limit on the job, above its tasks."""
    limits = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for level in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # absent, or "max"
                    limits.append(int(Path(f"/sys/fs/cgroup/{controllers}{level}", name).read_text()))
    return limits
