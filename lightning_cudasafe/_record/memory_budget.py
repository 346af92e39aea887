"""How much host memory the recorder may use, given the limits on the job and what is free under each."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_MOST_FOR_BATCHES = 2 * 2**30  # all of it is written at a crash
_CEILING = 64 * 2**30  # of the default, for a machine
_DEFAULT_DIVISOR = 4  # by default, the recorder may use this fraction of the job's memory
_BATCHES_DIVISOR = 4  # and batches this fraction of a rank's equal share
_ASSUMED_MEMORY = 16 * 2**30  # where the system does not say
_CGROUP_FILES = {  # by controller: its limits, its usage, and the prefix of its statistics
    "": (("memory.max", "memory.high"), "memory.current", ""),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


class MemoryBudget:
    """One rank's bytes for batches and for snapshots. They shrink when the job itself needs the memory."""

    def __init__(self, total: int | None, local_ranks: int, held: Callable[[], int] = lambda: 0) -> None:
        """`total` is for the machine. `held` tells how much this rank has taken."""
        self._ranks = max(local_ranks, 1)
        self.held = held
        if total is None:
            total = min(memory_limit(self._ranks) // _DEFAULT_DIVISOR, _CEILING)
        self._allowed = total // self._ranks
        self._weight = 1.0  # of an equal share
        self._share_out(self._allowed)

    def favour_local_rank_zero(self, *, is_local_rank_zero: bool) -> None:
        """Give local rank 0, which keeps the weights for the others, half of what each of them would have had."""
        self._weight = (self._ranks + 1) / 2 if is_local_rank_zero else 1 / 2
        self._allowed = int(self._allowed * self._weight)

    def look(self) -> None:
        """Update the budget from the memory that is free. Call this before taking more.

        Half of what would be free without the recorder stays free, for the job's own peaks.
        """
        held = self.held()
        free = min(limit.free for limit in limits(self._ranks, held))
        free = int(free * self._weight) // self._ranks
        self._share_out(min(self._allowed, max(free + held, 0) // 2))

    @property
    def is_squeezed(self) -> bool:
        return self.batches + self.snapshots < self._allowed

    @property
    def remedy(self) -> str:
        return "The job has little memory free." if self.is_squeezed else "Raise `memory_budget`."

    def _share_out(self, total: int) -> None:
        self.batches = min(int(total / self._weight) // _BATCHES_DIVISOR, _MOST_FOR_BATCHES)
        self.snapshots = total - self.batches


def memory_limit(local_ranks: int = 1) -> int:
    return min(limit.size for limit in limits(local_ranks))


class Limit(NamedTuple):
    """One limit on memory and what is free under it, in bytes, for all ranks of this machine."""

    size: int
    free: int


def limits(local_ranks: int = 1, held: int = 0) -> list[Limit]:
    """Return every limit that applies: the machine's, the cgroups', Slurm's and that of `ulimit -v`.

    `held` is what this rank has in files in memory, which a process's own figures leave out.
    """
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else _ASSUMED_MEMORY
    found = [Limit(physical, _figures("/proc/meminfo").get("MemAvailable", physical)), *_cgroups()]
    allotted = _slurm_limit()
    if allotted and all(limit.size > allotted for limit in found):  # else a cgroup is counting
        found.append(Limit(allotted, allotted - (_anonymous_memory(os.getpid()) + held) * local_ranks))
    if (space := address_space()) is not None:  # each rank has its own
        used = _figures("/proc/self/status").get("VmSize", 0) + held
        found.append(Limit(space * local_ranks, (space - used) * local_ranks))
    return found


def address_space() -> int | None:
    """Return the bytes that `ulimit -v` allows, or None if it sets no limit."""
    if sys.platform != "linux":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def _cgroups() -> Iterator[Limit]:
    """Yield the limits of our cgroup (v1 or v2) and its ancestors: Slurm sets the limit on the job, above its tasks."""
    for line in _read("/proc/self/cgroup").splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        names, usage, prefix = _CGROUP_FILES[controller]
        for level in (Path(group), *Path(group).parents):
            folder = f"/sys/fs/cgroup/{controller}{level}"
            texts = [_read(folder, name).strip() for name in names]
            sizes = [int(text) for text in texts if text.isdigit()]
            if sizes:
                stat = _figures(folder, "memory.stat")
                cache = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                used = int(_read(folder, usage) or 0) - cache
                yield Limit(min(sizes), min(sizes) - used)


def _slurm_limit() -> int:
    """Return the bytes that Slurm has allotted, or 0 for no limit.

    It is needed because a container that a daemon has started is outside the job's cgroup.
    """

    def number(name: str) -> int:
        text = os.environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdigit() else 0

    return (number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE")) * 2**20


def _anonymous_memory(process: int) -> int:
    """Return the bytes that a process and its loader workers use. Pages that they share count once."""
    own = _figures(f"/proc/{process}/smaps_rollup").get("Pss_Anon") or _figures(f"/proc/{process}/status").get("VmRSS")
    children = [int(child) for child in _read(f"/proc/{process}/task/{process}/children").split()]
    children = [child for child in children if _rank(child) == _rank(process)]  # rank 0 may have started the others
    return (own or 0) + sum(map(_anonymous_memory, children))


def _rank(process: int) -> list[str]:
    return re.findall(r"\0LOCAL_RANK=(\d+)", _read(f"/proc/{process}/environ"))


def _figures(*path: str) -> dict[str, int]:
    """Parse a file of `name: number` lines, such as /proc/meminfo, into bytes by name."""
    rows = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", _read(*path), re.MULTILINE)
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in rows}


def _read(*path: str) -> str:
    with suppress(OSError):
        return Path(*path).read_text(errors="replace")
    return ""
