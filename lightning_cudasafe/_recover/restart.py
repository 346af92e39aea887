"""What a Trainer's job does as it starts and as it ends, whichever framework it is of. Imports no torch."""

import os
import time
from pathlib import Path

from .._bundle.bundle import earlier_report
from .._report import announce
from .._util.errors import explained
from .job import Checkpoint, Job, Stop
from .policy import MAX_RESTARTS


def go_on(job: Job, given: Checkpoint | None, *, is_supervised: bool) -> str | None:
    """Deal with the job's last crash, and return a checkpoint to load in place of `given`, the script's own."""
    for bundle, manifest in job.crashes:
        job.settle(bundle, manifest, None if is_supervised else MAX_RESTARTS)
    if job.state.stopped:
        raise _stop(job, job.state.stopped)
    checkpoint = _choose(job, given) if job.state.restarts else None
    if job.skips.count and not job.state.restarts:
        job.tell(f"Skipping {job.skips}, as proven earlier in this launch.")
    job.state.began = time.time() - 1  # a file's time is coarse
    job.state.is_unused = False
    save(job)
    return checkpoint


def note_checkpoint(job: Job, path: str, global_step: int) -> None:
    """Remember a checkpoint of the user's, so that a job that is preempted long after a crash resumes from it."""
    job.state.saved = Checkpoint(os.path.abspath(path), global_step)
    job.state.written = list(dict.fromkeys([*job.state.written, os.path.realpath(path)]))
    save(job)


def finish(job: Job, *, is_supervised: bool) -> None:
    if job.state.restarts and not is_supervised:
        job.tell(job.summary("has finished"))
    try:
        job.finish()
    except OSError as error:
        announce.warn(f"The job could not be marked as finished ({explained(error)}). Delete {job.folder}.")


def save(job: Job) -> None:
    try:
        job.save()
    except OSError as error:
        announce.warn(f"{job.folder} cannot be written to ({error.strerror}), so the job may not recover.")


def _choose(job: Job, given: Checkpoint | None) -> str | None:
    """Return the path of the latest sound checkpoint, or None if there is none or it is the script's own."""
    state = job.state
    has_rescued = state.rescued is not None and job.checkpoint.exists()
    ours = [Checkpoint(str(job.checkpoint), state.rescued or 0)] if has_rescued else []
    theirs = [given] if given else []
    if state.saved and os.path.exists(state.saved.path) and not state.is_unused:
        theirs.append(state.saved)
    sound = [each for each in theirs if not job.is_spoiled(*each)]
    if given and given not in sound:
        if not (ours or sound):
            raise RuntimeError(
                f"The checkpoint {given.path} was written after the culprit's step, and there is no earlier one to "
                "go on from. Give an earlier one as ckpt_path or resume_from_checkpoint."
            )
        job.tell(f"The checkpoint {given.path} is passed over: it was written after the culprit's step.")
    if not (ours or sound):
        job.count_lost_steps(resumed_at=0)
        job.tell(f"Restart {state.restarts} begins at the beginning, with {job.skips} skipped.")
        return None
    best = max([*ours, *sound], key=lambda each: each.global_step)
    job.count_lost_steps(resumed_at=best.global_step)
    source = "the rescued state" if best in ours else f"your own checkpoint {best.path}"
    job.tell(
        f"Restart {state.restarts} resumes from {source} at global step {best.global_step}, with {job.skips} skipped."
    )
    return None if best == given else best.path


def _stop(job: Job, stop: Stop) -> Exception:
    """Print the summary of a job that has stopped, and return the error to raise."""
    summary = job.summary("has stopped")
    if job.told:
        job.tell(summary)
    else:
        announce.say(summary)
    error = RuntimeError(
        f"This job does not go on after its crash, because {stop.reason}. "
        f"Correct the model, or to start it again as it is, move or delete {stop.bundle}"
    )
    if report := earlier_report(Path(stop.bundle)):
        error.add_note(f"\n{report}")
    return error
