"""Replays in this very process, for a debugger or compute-sanitizer to look into."""

import atexit
import os
import pdb
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType, TracebackType

from .._bundle.bundle import read_report
from .._bundle.manifest import BundleError, Manifest
from .._diagnose.modes import modes_for
from .._diagnose.reproduce import matches, plans
from .._ops.failure import Failure
from .._replay import guard
from .._replay.fresh_model import as_model
from .._replay.imports import Imports, Size
from .._replay.spawn import REPLAY_ENVIRONMENT, import_path
from .._replay.trial import SHAPE_ONLY, Outcome, Replayer, Trial
from .._report.announce import say
from .._report.model import Verdict
from .._util.errors import frames_of
from .replay import open_for_replay


def run_once(folder: Path, device: str, model: str | None) -> None:
    """Run only the failing step, with no tracer. Raises whatever the step raises."""
    with _replayer(folder, device, model) as (replayer, manifest, _):
        report = read_report(folder)
        failing = [info for info in manifest.suspects if report and info.step == report.step]
        if device == SHAPE_ONLY:
            raise BundleError("A step that is not watched needs its weights, so --once does not take --device meta.")
        replayer.run_unwatched(replace(next(plans(manifest)), steps=failing or manifest.suspects, device=device))


def debug(folder: Path, device: str, model: str | None) -> Verdict:
    """Stop in pdb at the first failure on the CPU."""
    callers_folder = os.getcwd()
    with _replayer(folder, device, model) as (replayer, manifest, size):
        report = read_report(folder)
        if report and report.verdict != "reproduced":
            say(f"The diagnosis says {report.verdict}, so what fails on the CPU may not be what killed the run.")

        def is_credible(trial: Trial, failure: Failure) -> bool:
            return not trial.shape_only or matches(manifest.cause, failure)

        def stop_if_credible(trial: Trial, failure: Failure, error: BaseException) -> None:
            if is_credible(trial, failure):
                with guard.at_prompt(callers_folder):
                    _stop_at(failure, error)

        def run(trial: Trial) -> Outcome:
            with guard.undone():
                return replayer.run(trial, partial(stop_if_credible, trial))

        on_cpu = [mode for mode in modes_for(manifest, device, size) if mode.device == "cpu"]
        for trial in (mode.of(plan) for mode in on_cpu for plan in plans(manifest)):
            outcome = run(trial)
            if outcome.is_silent:
                outcome = run(replace(trial, halt_at_silent=True))
            if outcome.failure is not None and is_credible(trial, outcome.failure):
                return "reproduced" if matches(manifest.cause, outcome.failure) else "different_failure"
    if outcome.trial_error is not None:
        raise BundleError(f"The replay could not run: {outcome.trial_error}.")
    message = "Nothing fails on the CPU, so there is nowhere to stop."
    if outcome.unknown and len(on_cpu) == 1:
        message += f" Without the weights not all could be checked: {outcome.unknown}."
    say(message)
    return "not_reproduced"


@contextmanager
def _replayer(folder: Path, device: str, model: str | None) -> Iterator[tuple[Replayer, Manifest, Size]]:
    manifest, obstacle = open_for_replay(folder, has_model=model is not None)
    if obstacle is not None:
        raise BundleError(f"The replay cannot run: {obstacle}.")
    os.environ.update(REPLAY_ENVIRONMENT)
    imports = Imports(str(folder), import_path(manifest.setup), os.getcwd())
    scratch = tempfile.mkdtemp(prefix="cudasafe-")
    atexit.register(guard.unguarded, shutil.rmtree, scratch, ignore_errors=True)  # after the user's own exit hooks
    imports.load_framework(Path(scratch))
    size = imports.load_users_code(for_cpu=True) if device in ("cpu", SHAPE_ONLY) else None
    if not isinstance(size, Size):  # a package may refuse to import without its GPU
        size = imports.load_users_code(for_cpu=False)
    build = None if model is None else partial(as_model, model, os.getcwd())
    replayer = Replayer(folder, manifest.setup, manifest.cause, build)
    yield replayer, manifest, size if isinstance(size, Size) else Size()


def _stop_at(failure: Failure, error: BaseException) -> None:
    site = failure.site
    say(f"{site.op}: {failure.problem}" if site.op else failure.problem)
    if site.backward and site.source:
        say(f"It failed in the backward pass of {site.source.file}:{site.source.line}")
    frames = frames_of(error)
    first = next(at for at, (frame, _) in enumerate(frames) if not _is_ours(frame.f_globals.get("__name__", "")))
    frames = frames[first:]
    failing = site.source and (site.source.file, site.source.line)
    start = next((frame for frame, line in frames if (frame.f_code.co_filename, line) == failing), None)
    traceback = None
    for frame, line in frames:
        traceback = TracebackType(traceback, frame, frame.f_lasti, line)
    debugger = _Debugger(start)
    debugger.reset()
    debugger.interaction(None, traceback)


def _is_ours(module: str) -> bool:
    """Return whether the module is the tracer's, or one that torch wraps around the tracer."""
    return module.startswith(
        ("lightning_cudasafe._ops", "lightning_cudasafe._replay", "torch._dynamo", "torch._compile", "torch._ops")
    )


class _Debugger(pdb.Pdb):
    """Starts in the user's frame, from which `down` leads into the libraries."""

    def __init__(self, start: FrameType | None) -> None:
        super().__init__()
        self._start = start

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[tuple[FrameType, int]], int]:
        stack, innermost = super().get_stack(f, t)
        return stack, next((i for i, (frame, _) in enumerate(stack) if frame is self._start), innermost)
