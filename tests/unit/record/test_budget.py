"""How host memory is shared out."""

import os
from pathlib import Path

import pytest

from lightning_cudasafe._record import memory_budget
from lightning_cudasafe._record.memory_budget import MemoryBudget, memory_limit

GIB = 2**30
MEMINFO = {"/proc/meminfo": "MemAvailable: 4000000000 kB\n"}
V2 = {
    "/proc/self/cgroup": "0::/slurm/job/task\n",
    "/sys/fs/cgroup/slurm/job/task/memory.max": "max\n",
    "/sys/fs/cgroup/slurm/job/memory.max": f"{8 * GIB}\n",
    "/sys/fs/cgroup/slurm/job/memory.current": f"{8 * GIB}\n",
    "/sys/fs/cgroup/slurm/job/memory.stat": f"anon 1\nactive_file {GIB // 2}\ninactive_file {GIB // 2}\n",
}
V1 = {
    "/proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/abc\n",
    "/sys/fs/cgroup/memory/memory.limit_in_bytes": f"{8 * GIB}\n",
    "/sys/fs/cgroup/memory/memory.usage_in_bytes": f"{8 * GIB}\n",
    "/sys/fs/cgroup/memory/memory.stat": f"inactive_file 5\ntotal_inactive_file {GIB}\n",
}
HIGH = V2 | {"/sys/fs/cgroup/slurm/job/memory.max": "max", "/sys/fs/cgroup/slurm/job/memory.high": str(8 * GIB)}


def on_machine(monkeypatch, files):
    """With 4 TiB, and these as the kernel's files."""
    monkeypatch.setattr(memory_budget, "_read", lambda *path: (MEMINFO | files).get(str(Path(*path)), ""))
    monkeypatch.setattr(os, "sysconf", lambda name: 2**21)


def looked(budget):
    budget.look()
    return budget.batches + budget.snapshots


@pytest.mark.parametrize(
    ("total", "ranks", "batches", "snapshots"),
    [(1000, 1, 250, 750), (1000, 2, 125, 375), (1000, 0, 250, 750), (7, 2, 0, 3), (100 * GIB, 1, 2 * GIB, 98 * GIB)],
)
def test_batches_get_a_quarter_of_a_ranks_share_up_to_2_gib(total, ranks, batches, snapshots):
    budget = MemoryBudget(total, ranks)
    assert (budget.batches, budget.snapshots) == (batches, snapshots)


def test_the_default_is_a_quarter_of_what_the_job_may_use_up_to_a_ceiling(monkeypatch):
    assert 0 < memory_limit() <= os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    on_machine(monkeypatch, {})
    assert looked(MemoryBudget(None, 8)) == 8 * GIB
    on_machine(monkeypatch, V2 | {"/sys/fs/cgroup/slurm/job/memory.current": "0"})
    assert looked(MemoryBudget(None, 1)) == 2 * GIB


@pytest.mark.parametrize("files", [V1, V2, HIGH], ids=["v1", "v2", "high"])
@pytest.mark.parametrize("total", [None, 6 * GIB])
def test_it_takes_half_of_what_is_free_in_a_cgroup_and_counts_the_cache_as_free(monkeypatch, files, total):
    on_machine(monkeypatch, files)
    assert looked(MemoryBudget(total, 1)) == GIB // 2
    assert looked(MemoryBudget(total, 2)) == GIB // 4
    assert looked(MemoryBudget(total, 1, held=lambda: GIB)) == GIB


@pytest.mark.parametrize("asked", [{"MEM_PER_NODE": "8192"}, {"MEM_PER_CPU": "2048", "CPUS_ON_NODE": "4"}])
def test_slurms_limit_counts_where_no_cgroup_shows_it(monkeypatch, asked):
    me = os.getpid()
    for name, value in asked.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    rollups = {f"/proc/{process}/smaps_rollup": f"Pss_Anon:  {size << 20} kB\n" for process, size in ((me, 4), (7, 3))}
    on_machine(monkeypatch, rollups | {f"/proc/{me}/task/{me}/children": "7 "})
    assert looked(MemoryBudget(None, 1)) == GIB // 2
