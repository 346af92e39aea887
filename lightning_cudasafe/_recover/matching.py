"""Find the crashed job that a start belongs to, or say why it belongs to none."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from .._data.skip_list import stage_of
from .._report.announce import say
from .._report.wording import listed
from .digest import short
from .identity import RESUME_VARIABLE, Facts, Identity
from .job import Job, jobs_in
from .readings import compare, loaders_to_compare, opens_no_file

CHECKPOINT = "the checkpoint that it starts from"

_MOST_NAMED = 3  # differences in a message


@dataclass
class Candidate:
    """A job that has crashed, with what sets this start apart from it so far."""

    job: Job
    is_restart: bool
    differences: list[str]
    doubt: str | None = None  # why its data cannot be compared


class Matching:
    """Compares this start with each crashed job. Data comes last, because the script must make its loaders for that."""

    def __init__(self, dirpath: Path, homes: Iterable[Path], identity: Identity, checkpoint: str | None) -> None:
        """`homes` are further folders with jobs. `checkpoint` is the file that the script resumes from by itself."""
        self._dirpath = dirpath
        self._identity = identity
        self._checkpoint = checkpoint
        jobs = [job for folder in dict.fromkeys([dirpath, *homes]) for job in jobs_in(folder)]
        jobs.sort(key=lambda job: job.state.began, reverse=True)
        self._taken = {job.name for job in jobs if job.has_crashed}
        self._candidates = [self._compared(job) for job in jobs if job.can_go_on(identity.launches)]

    def stages_needed(self) -> set[str]:
        """Return the stages whose loaders `choose` must be given."""
        left = [each.job for each in self._candidates if not each.differences]
        read = [name for job in left for name in loaders_to_compare(job.crashes)]
        stages = set(map(stage_of, read))
        if left:
            stages.add("train")
        return stages

    def choose(self, loaders: Mapping[str, object], data: Facts | None) -> Job:
        """Return the job that this start continues, or a new job. `data` is None if there are no loaders yet."""
        for candidate in self._candidates:
            job = candidate.job
            if job.name == os.environ.get(RESUME_VARIABLE) and not job.state.is_finished:
                job.tell(f"This start goes on with the job, as {RESUME_VARIABLE} says.")
                return job
        # An exact match comes before one that only the launcher vouches for.
        for candidate in sorted(self._candidates, key=lambda each: bool(self._other_settings(each.job))):
            if not candidate.differences:
                self._compare_data(candidate, loaders, data)
            if not candidate.differences and (candidate.is_restart or not candidate.doubt):
                if settings := self._other_settings(candidate.job):
                    candidate.job.tell(f"The launcher has restarted the job. It goes on, though {_differ(settings)}.")
                return candidate.job
        self._say_why()
        return Job(self._dirpath, self._new_name())

    def _compared(self, job: Job) -> Candidate:
        earlier = job.state.identity
        if earlier is None:
            return Candidate(job, False, ["the release of lightning_cudasafe"])
        is_restart = self._identity.is_restart_of(earlier)
        differences = self._script_for(job).differences(earlier.script, is_restart=is_restart)
        return Candidate(job, is_restart, differences or self._identity.other_numbers(earlier))

    def _script_for(self, job: Job) -> Facts:
        """Return this script's facts, with no difference for resuming from a checkpoint that the job wrote."""
        script = self._identity.script
        earlier = job.state.identity
        if earlier is None or self._checkpoint not in job.state.written:
            return script
        return replace(script, settings=script.settings | {CHECKPOINT: earlier.script.settings[CHECKPOINT]})

    def _other_settings(self, job: Job) -> list[str]:
        earlier = job.state.identity
        return self._script_for(job).differences(earlier.script, is_restart=False) if earlier else []

    def _compare_data(self, candidate: Candidate, loaders: Mapping[str, object], data: Facts | None) -> None:
        job = candidate.job
        is_restart = candidate.is_restart
        earlier = job.state.identity and job.state.identity.data  # a crash in the sanity check comes before it
        differences = data.differences(earlier, is_restart=is_restart) if data and earlier else []
        if differences:
            candidate.differences = differences
            return
        wanted = loaders_to_compare(job.crashes)
        if data is None or not wanted.issubset(loaders):
            candidate.doubt = "its loaders cannot be made before training begins"
        for name, loader in loaders.items():
            changed, compared, doubt = compare(name, loader, job.crashes)
            # If all differ, the items may depend on the epoch. We cannot tell, so a restart is trusted.
            if changed and not (is_restart and len(changed) == compared > 1):
                candidate.differences = [f"dataset index {index} of {name}" for index in changed]
                return
            if doubt and not is_restart and not opens_no_file(loader):
                candidate.doubt = f"the records of {name} may come from files, and {doubt}"

    def _say_why(self) -> None:
        crashed = [each for each in self._candidates if not each.job.state.is_finished]
        if not crashed:
            return
        nearest = min(crashed, key=lambda each: len(each.differences))
        name = nearest.job.name
        if nearest.differences:
            reason = _differ(nearest.differences)
        else:
            reason = f"its data cannot be compared: {nearest.doubt}"
        say(
            f"This run starts anew. It is not taken for the job {name} that crashed in {nearest.job.dirpath}, "
            f"because {reason}. To go on with that job even so, set {RESUME_VARIABLE}={name}"
        )

    def _new_name(self) -> str:
        """Name a new job. A start that was killed before any crash gets its old name, so folders do not pile up."""
        names = (short(self._identity.script, number) for number in count())
        return next(name for name in names if name not in self._taken)


def _differ(names: list[str]) -> str:
    return f"it differs in {listed(names, _MOST_NAMED)}"
