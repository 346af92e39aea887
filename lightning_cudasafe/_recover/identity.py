"""Tell whether a start belongs to a job that crashed earlier. Standard library only.

Everything must be the same, unless a launcher says that it has restarted that job. Then the settings may differ, as a
run's name, its folder or unseeded weights do from one start to the next.

Slurm requeues a whole batch script, which may hold a sweep, so the numbers among the settings are compared then too.
"""

import os
import platform
import time
from dataclasses import dataclass, field

from .. import _attach

LAUNCH_VARIABLE = "CUDASAFE_LAUNCH"
RESUME_VARIABLE = "CUDASAFE_RESUME"

_SLURM = "slurm "
_STARTED = time.time_ns()


@dataclass(frozen=True)
class Launch:
    """What `cudasafe run --recover` tells the script."""

    name: str
    restarts: int = 0
    homes: dict[str, str] = field(default_factory=dict)  # each job's dirpath, since Hydra changes it at each start
    max_skipped: int | None = None


@dataclass
class Facts:
    """The digests that identify a run, each under the words that name it in a message."""

    fixed: dict[str, str] = field(default_factory=dict)  # these must be the same in any case
    settings: dict[str, str] = field(default_factory=dict)
    numbers: dict[str, str] = field(default_factory=dict)  # the numbers in the settings, except seeds and times

    def differences(self, other: "Facts", *, is_restart: bool) -> list[str]:
        """Return the names of the facts that differ. Settings may differ in a restart."""
        settings = [] if is_restart else _differing(self.settings, other.settings)
        return list(dict.fromkeys([*_differing(self.fixed, other.fixed), *settings]))


@dataclass
class Identity:
    """What one start of a job was like."""

    script: Facts
    launches: dict[str, int]  # by launcher, a number that grows with each restart
    fit: int  # counts the runs of one process
    data: Facts | None = None  # once the loaders have been made

    def is_restart_of(self, earlier: "Identity") -> bool:
        return bool(self._restarted_by(earlier)) and self.fit == earlier.fit

    def other_numbers(self, earlier: "Identity") -> list[str]:
        """Return the names of the numbers that differ, unless a launcher has restarted the very same command.

        Slurm restarts a whole batch script, which may hold several runs. The other launchers restart one command.
        """
        is_same_command = any(not name.startswith(_SLURM) for name in self._restarted_by(earlier))
        return [] if is_same_command else _differing(self.script.numbers, earlier.script.numbers)

    def _restarted_by(self, earlier: "Identity") -> list[str]:
        return [name for name, count in self.launches.items() if count > earlier.launches.get(name, count)]


def supervisors_launch() -> Launch | None:
    launch = _attach.option("launch")
    return Launch(**launch) if launch else None


def launches(supervisor: Launch | None) -> dict[str, int]:
    """Return the restart count of each launcher of this process. They may nest, as torchrun does in a Slurm job."""
    found = {supervisor.name: supervisor.restarts} if supervisor else {}
    if job := os.environ.get("SLURM_JOB_ID"):
        found[f"{_SLURM}{job}"] = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if count := os.environ.get("TORCHELASTIC_RESTART_COUNT"):
        # Each machine's agent has a count of its own, and the run's id is "none" by default. So the agent is named.
        found[f"torchrun {platform.node()} {os.getppid()} {os.environ.get('TORCHELASTIC_RUN_ID')}"] = int(count)
    if name := os.environ.get(LAUNCH_VARIABLE):
        found[f"named {name}"] = _STARTED
    return found


def _differing(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
