"""`cudasafe run --recover`: start a script again for as long as each crash leaves a way to go on."""

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._bundle.manifest import Manifest
from .._report.announce import say
from .._report.wording import counted
from .job import Job

Crashes = list[tuple[Path, Manifest]]


def supervise(start: Callable[[dict[str, Any]], tuple[int, Crashes]], max_restarts: int) -> int:
    """`start` runs the script once, and gives its status and its new bundles. Returns the last status."""
    name, homes, restarts = uuid.uuid4().hex, dict[str, str](), 0
    while True:
        awaited = {each: Job(Path(home), each).state.began for each, home in homes.items()}
        status, crashes = start({"name": name, "homes": homes})
        is_resumed = not awaited or any(Job(Path(homes[each]), each).state.began > at for each, at in awaited.items())
        if status == 0:
            return _end(homes, "has finished", "the script caught its crash and exited 0" if crashes else None, status)
        settled = [_settle(bundle, manifest, homes) for bundle, manifest in crashes if manifest.setup.experiment]
        if any(job.state.stopped for job in settled):
            return _end(homes, "has stopped", None, status)
        if not settled:
            reason = "its crash came outside `fit`" if crashes else "it ended with no crash to recover from"
            if any(manifest.setup.loop != "lightning" for _, manifest in crashes):
                reason = "only a Lightning run can be recovered"
            return _end(homes, "has stopped", reason, status)
        if not is_resumed:
            reason = "it makes no progress: each start is another experiment. Seed its data and its split"
            return _end(homes, "has stopped", reason, status)
        if restarts >= max_restarts:
            reason = f"it has reached the limit of {counted(max_restarts, 'restart')} (--max-restarts)"
            return _end(homes, "has stopped", reason, status)
        restarts += 1
        say(f"Starting the script again: restart {restarts} of at most {max_restarts}.")


def _settle(bundle: Path, manifest: Manifest, homes: dict[str, str]) -> Job:
    experiment = str(manifest.setup.experiment)
    job = Job(Path(homes.setdefault(experiment, str(bundle.parent))), experiment)
    if manifest.run_id not in job.state.handled and not job.state.stopped:
        job.settle(bundle, manifest, None)
    return job


def _end(homes: dict[str, str], ending: str, reason: str | None, status: int) -> int:
    for job in (Job(Path(home), experiment) for experiment, home in homes.items()):
        if reason:
            job.tell(f"The job is not started again, because {reason}.")
        job.tell(job.summary(ending))
    if not homes:
        say(f"Summary: the job {ending} with no restart" + (f", because {reason}." if reason else "."))
    return status
