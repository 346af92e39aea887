"""`cudasafe run --recover`: start a script again for as long as each crash leaves a way to go on."""

import signal
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .._bundle.manifest import Manifest
from .._data.skip_list import SkipList
from .._report.announce import say
from .._util.signals import Terminated, unwinding
from .identity import Launch
from .job import Crash, Job
from .policy import against_restarting


@dataclass(frozen=True)
class ScriptRun:
    """How one start of the script ended."""

    status: int
    crashes: list[Crash]  # its new bundles
    interrupted_by: signal.Signals | None = None  # the signal that told it to end


StartScript = Callable[[Launch, SkipList], ScriptRun]  # it runs the script once, without those records
Prove = Callable[[SkipList, Path, Manifest], None]  # it may add the record to a bundle's report


def supervise(
    start: StartScript, max_restarts: int, max_skipped: int | None = None, prove: Prove = lambda *_: None
) -> int:
    """Run the script until the job finishes or must stop, and return its exit status."""
    homes: dict[str, str] = {}  # the dirpath of each job that has crashed, by the job's name
    try:
        with unwinding(passes_on=False):  # A signal may also come between two starts.
            return _keep_starting(start, prove, max_restarts, max_skipped, homes)
    except Terminated:
        return _end_interrupted(homes, signal.SIGTERM)
    except KeyboardInterrupt:
        return _end_interrupted(homes, signal.SIGINT)


def _keep_starting(
    start: StartScript, prove: Prove, max_restarts: int, max_skipped: int | None, homes: dict[str, str]
) -> int:
    name = uuid.uuid4().hex
    restarts = 0
    while True:
        jobs = [Job(Path(home), each) for each, home in homes.items()]
        began = {job.name: job.state.began for job in jobs if not job.state.resumes_itself}
        skips = next((job.skips for job in jobs if job.state.resumes_itself), SkipList())
        attempt = start(Launch(name, restarts, homes, max_skipped), skips)
        if attempt.interrupted_by:
            return _end_interrupted(homes, attempt.interrupted_by, attempt.status)
        status = attempt.status
        crashes = attempt.crashes
        if not (homes or crashes):  # Nothing has happened that is ours to sum up.
            return status
        # A start that takes up a job saves its own time as `began`.
        is_resumed = not began or any(Job(Path(homes[each]), each).state.began > at for each, at in began.items())
        if status == 0:
            reason = "the script caught its crash and exited 0" if crashes else None
            return _end(homes, "has finished", reason, status)
        settled = []
        for bundle, manifest in crashes:
            if manifest.setup.experiment:
                job = _job(manifest.setup.experiment, bundle, homes)
            elif manifest.setup.loop != "lightning":
                job = _job(name[:12], bundle, homes)
                job.state.resumes_itself = True
                job.state.max_skipped = max_skipped
                prove(skips, bundle, manifest)
            else:
                continue
            job.settle(bundle, manifest, None)
            settled.append(job)
        if any(job.state.stopped for job in settled):
            return _end(homes, "has stopped", None, status)
        if not settled:
            reason = "its crash came outside `fit`" if crashes else "it ended with no crash to recover from"
            return _end(homes, "has stopped", reason, status)
        if not is_resumed:
            reason = "it makes no progress: the restart was not the same job. Seed its data and its split"
            return _end(homes, "has stopped", reason, status)
        if limit := against_restarting(restarts, max_restarts):
            return _end(homes, "has stopped", f"{limit} (--max-restarts)", status)
        restarts += 1
        say(f"Starting the script again: restart {restarts} of at most {max_restarts}.")


def _job(name: str, bundle: Path, homes: dict[str, str]) -> Job:
    return Job(Path(homes.setdefault(name, str(bundle.parent))), name)


def _end_interrupted(homes: dict[str, str], number: signal.Signals, status: int = 0) -> int:
    """End with a status other than 0.

    Lightning exits with 0 after SIGTERM, which a scheduler would take for a job that has finished.
    """
    return _end(homes, f"was interrupted by {number.name}", None, status or 128 + number)


def _end(homes: dict[str, str], ending: str, reason: str | None, status: int) -> int:
    for job in (Job(Path(home), experiment) for experiment, home in homes.items()):
        if reason:
            job.tell(f"The job is not started again, because {reason}.")
        job.tell(job.summary(ending))
        if job.state.resumes_itself:  # no later start can take it up
            job.finish()
    if not homes:
        say(f"Summary: the job {ending} with no restart" + (f", because {reason}." if reason else "."))
    return status
