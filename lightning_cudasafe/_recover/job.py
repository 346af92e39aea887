"""One job across its restarts: what each crash calls for, and the log of what was done. Imports no torch."""

import json
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from .._bundle import jobs
from .._bundle.manifest import BundleError, Feed, Manifest, loader_name
from .._bundle.resume import CannotResume, first_spoiled
from .._bundle.saving import put_file
from .._data.skip_list import SkipList
from .._report import delivery
from .._report.from_json import from_plain
from .._report.model import Value
from .._report.report import Report
from .._report.wording import counted, position, printable
from . import policy
from .identity import Identity
from .rescue import diagnosed, remove_checkpoint, write_checkpoint

LOG = "recovery.log"
RANKS = "ranks"

_STATES = ".recovery"
_STATE = "job.json"
_CHECKPOINT = "resume.ckpt"
_TIME_TO_SAVE = 600  # seconds
_TIME_TO_RESCUE = 900  # the user's hooks run, and the other ranks are waiting


class Crash(NamedTuple):
    """A bundle's folder, with its manifest."""

    bundle: Path
    manifest: Manifest


class Checkpoint(NamedTuple):
    """A file or a folder to resume from."""

    path: str
    global_step: int


class Stop(NamedTuple):
    """The crash after which a job does not go on."""

    bundle: str
    reason: str


class _Accused(NamedTuple):
    """The records that a report blames, and the loader that gave them."""

    loader: str  # its name in skip lists
    indices: list[int]
    feed: Feed


def folder_of(dirpath: Path, name: str) -> Path:
    return dirpath / _STATES / name


def jobs_in(dirpath: Path) -> list["Job"]:
    """Return the jobs in a folder, with their crashes. A job whose state was deleted is known by its bundles."""
    crashes: dict[str, list[Crash]] = {file.parent.name: [] for file in dirpath.glob(f"{_STATES}/*/{_STATE}")}
    found = map(Crash._make, jobs.manifests_in(dirpath))
    for crash in sorted(found, key=lambda crash: crash.manifest.saved_at):
        experiment = crash.manifest.setup.experiment
        if experiment and not crash.manifest.follows:
            crashes.setdefault(experiment, []).append(crash)
    return [Job(dirpath, name, own) for name, own in crashes.items()]


@dataclass
class Spoiled:
    """The checkpoints that a crashed attempt wrote after the culprit's step."""

    since: float
    until: float
    global_step: int


@dataclass
class State:
    """What a job keeps across its restarts, in `job.json`."""

    identity: Identity | None = None  # of its latest start. The first release kept none
    by_loader: dict[str, list[int]] = field(default_factory=dict)
    datasets: dict[str, dict[str, Any]] = field(default_factory=dict)
    values: list[Value | None] = field(default_factory=list)  # the bad value of each skipped record
    max_skipped: int | None = None
    handled: list[str] = field(default_factory=list)  # the run ids of the crashes that `settle` has dealt with
    listing: str | None = None  # the file for `skip=`, which outlives this state
    restarts: int = 0
    steps_lost: int = 0
    reached: int | None = None  # the global step of the latest crash, until a start has gone back from it
    is_undercounted: bool = False  # a start ended without a bundle, so its lost steps are not known
    rescued: int | None = None  # the global step of our checkpoint
    is_unused: bool = False  # no start has resumed from our checkpoint yet
    saved: Checkpoint | None = None  # the latest one that the user's code saved
    written: list[str] = field(default_factory=list)  # every checkpoint that its Trainers have saved
    spoiled: list[Spoiled] = field(default_factory=list)
    transient: int | None = None  # the global step of the latest fault that did not reproduce
    stopped: Stop | None = None
    began: float = 0  # the time of the latest start
    is_finished: bool = False
    made_dirpath: bool = False
    cannot_rescue: str | None = None  # why no state can be rescued, if that is known beforehand
    resumes_itself: bool = False  # the script has no Trainer of ours to resume, so `cudasafe run` keeps its list


class Job:
    """Keeps one job's state in its folder, and writes its lines in the log beside the bundles."""

    def __init__(self, dirpath: Path, name: str, crashes: Sequence[Crash] = ()) -> None:
        self.dirpath = dirpath
        self.crashes = crashes  # oldest first
        self.name = name
        self.folder = folder_of(dirpath, name)
        self.checkpoint = self.folder / _CHECKPOINT
        self.told: list[str] = []
        try:
            self.state = from_plain(State, json.loads((self.folder / _STATE).read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            self.state = State()
        except (OSError, ValueError, TypeError) as error:
            raise BundleError(f"{self.folder / _STATE} cannot be read ({error}). Delete it to go on.") from error

    @property
    def has_crashed(self) -> bool:
        return bool(self.state.handled or self.crashes)

    @property
    def skips(self) -> SkipList:
        return SkipList(self.state.by_loader, self.state.datasets)

    def save(self) -> None:
        self.state.made_dirpath |= not self.dirpath.exists()
        self.folder.mkdir(parents=True, exist_ok=True)
        put_file(self.folder, _STATE, [json.dumps(asdict(self.state), indent=2).encode()])

    def tell(self, event: str) -> None:
        """Report an event on the screen, to `logging`, and in the log file."""
        self.told.append(event)
        delivery.tell(event)
        with suppress(OSError), (self.dirpath / LOG).open("a", encoding="utf-8") as log:
            log.write(f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S %z}  job {self.name}  {printable(event)}\n")

    def can_go_on(self, launches: Collection[str]) -> bool:
        """Return whether a new start may continue this job.

        A job is over once it has finished, its folder is deleted, or the bundle that stopped it is gone.
        Only a script that fits several models in turn, and is restarted for a later one, needs its list again.
        """
        state = self.state
        if not (self.folder / _STATE).exists():
            return False
        if state.is_finished:
            return state.identity is not None and not state.identity.launches.keys().isdisjoint(launches)
        return Path(state.stopped.bundle).exists() if state.stopped else self.has_crashed

    def take_over(self, identity: Identity, max_skipped: int | None) -> None:
        """Make this start the job's latest, and drop the state that does not carry over to it."""
        state = self.state
        if state.is_finished:
            state = State(
                by_loader=state.by_loader,
                datasets=state.datasets,
                values=state.values,
                handled=state.handled,
                listing=state.listing,
            )
        elif not self.has_crashed:
            state = State(made_dirpath=state.made_dirpath)
        elif state.stopped and max_skipped != state.max_skipped:  # its last crash is judged again, by the new limit
            state = replace(state, stopped=None, handled=state.handled[:-1])
        self.state = replace(state, identity=identity, max_skipped=max_skipped)

    def settle(self, bundle: Path, manifest: Manifest, max_restarts: int | None) -> None:
        """Decide what a crash calls for, and prepare the next start. With no `max_restarts`, the caller counts."""
        if manifest.run_id in self.state.handled or self.state.stopped:
            return
        jobs.wait_for(bundle, _TIME_TO_SAVE)  # after an abort, the crash writer may still be at work
        state = self.state
        try:
            report = diagnosed(bundle)
            reason = self._reason_to_stop(manifest, report)
        except BundleError as error:
            reason = f"its bundle cannot be used ({str(error).removesuffix('.')})"
        reason = reason or policy.against_restarting(state.restarts, max_restarts)
        if reason is None:
            if policy.is_proven(report):
                self._skip(bundle, manifest, report)
            else:
                self._retry(bundle, manifest)
            self._rescue(bundle, manifest, report)
            state.restarts += 1
            state.reached = (report.step or manifest.cause.step).global_step
        else:
            state.stopped = Stop(str(bundle), reason)
            self.tell(f"The job stops after the crash in {bundle}, because {reason}.")
        state.handled.append(manifest.run_id)
        self.save()

    def count_lost_steps(self, resumed_at: int) -> None:
        """Add the steps that a start repeats after a crash, once it is known where that start resumes."""
        state = self.state
        if state.reached is None:
            state.is_undercounted = True
        else:
            state.steps_lost += max(state.reached - resumed_at, 0)
        state.reached = None

    def is_spoiled(self, checkpoint: str, global_step: int) -> bool:
        """Return whether a crashed attempt wrote this checkpoint after its culprit's step."""
        with suppress(OSError):
            written = Path(checkpoint).stat().st_mtime
            return any(
                each.since <= written <= each.until and global_step > each.global_step for each in self.state.spoiled
            )
        return False

    def summary(self, ending: str) -> str:
        state = self.state
        restarts = counted(state.restarts, "restart")
        if state.resumes_itself:
            done = f"{restarts}, with no state rescued"
        else:
            at_least = "at least " if state.is_undercounted else ""
            done = f"{restarts}, with {at_least}{counted(state.steps_lost, 'step')} repeated"
        listing = f" The list for skip= is {self.dirpath / state.listing}." if state.listing else ""
        log = self.dirpath / LOG
        return f"Summary: the job {ending} after {done} and {self.skips} skipped.{listing} The log is {log}."

    def finish(self) -> None:
        """Mark the job as finished and remove its checkpoint. A job that never crashed leaves nothing behind."""
        if self.state.handled:
            self.state = replace(self.state, is_finished=True, rescued=None)
            self.save()
            remove_checkpoint(self.checkpoint)
            shutil.rmtree(self.folder / RANKS, ignore_errors=True)
            return
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):
            self.folder.parent.rmdir()
            if self.state.made_dirpath:
                self.dirpath.rmdir()

    def _reason_to_stop(self, manifest: Manifest, report: Report) -> str | None:
        state = self.state
        if not policy.is_proven(report):
            return policy.against_retrying(manifest, report, state.transient)
        accused = _accused(manifest, report)
        known = state.by_loader.get(accused.loader, ())
        values = state.values + [None] * (self.skips.count - len(state.values))
        return policy.against_skipping(report, accused.loader, known, values, accused.feed.length, state.max_skipped)

    def _skip(self, bundle: Path, manifest: Manifest, report: Report) -> None:
        assert report.culprit is not None
        state = self.state
        name, indices, feed = _accused(manifest, report)
        known = set(state.by_loader.get(name, ()))
        state.values += [report.value] * len(set(indices) - known)
        state.by_loader[name] = sorted(known.union(indices))
        within = dict(zip(map(str, feed.indices or ()), feed.within or (), strict=False))
        state.datasets.setdefault(name, {"length": feed.length, "within": within, "columns": feed.columns or {}})
        state.listing = state.listing or f"skipped-{manifest.run_id[:6]}.json"
        with suppress(OSError):
            put_file(self.dirpath, state.listing, [json.dumps(vars(self.skips), indent=2).encode()])
        records = dict(zip_longest(indices, report.culprit.records))  # a batch may hold an index twice
        for index, record in records.items():
            fields = "".join(f", {key}={value!r}" for key, value in record.fields.items()) if record else ""
            which = f" (index {record.index} of {record.dataset}{fields})" if record else ""
            why = f"{report.op}: {report.problem}, in {position(report.culprit.step)}"
            self.tell(f"Skipping dataset index {index} of {name}{which} from now on. {why}. The proof is in {bundle}.")

    def _retry(self, bundle: Path, manifest: Manifest) -> None:
        self.state.transient = manifest.cause.step.global_step
        self.tell(f"The fault in {bundle} was not reproduced, so it is retried once, and nothing is skipped for it.")

    def _rescue(self, bundle: Path, manifest: Manifest, report: Report) -> None:
        state = self.state
        first = first_spoiled(manifest, report)
        if first is not None:
            state.spoiled.append(Spoiled(state.began, manifest.saved_at + 1, first.step.global_step))
        if manifest.cause.step.stage == "sanity_check":  # nothing has been lost
            return
        if state.resumes_itself:
            self.tell(
                "No state was rescued. The script starts from its first line, and resumes only if it does so itself."
            )
            return
        try:
            if state.cannot_rescue:
                raise CannotResume(state.cannot_rescue)
            self.folder.mkdir(parents=True, exist_ok=True)
            resume = write_checkpoint(bundle, self.checkpoint, _TIME_TO_RESCUE)
            state.rescued = resume.global_step
            state.is_unused = True
        except (BundleError, OSError) as error:
            reason = error.reason if isinstance(error, CannotResume) else str(error).removesuffix(".")
            self.tell(f"The run's state could not be rescued ({reason}), so it goes on from an earlier one.")


def _accused(manifest: Manifest, report: Report) -> _Accused:
    culprit = report.culprit
    assert culprit and culprit.dataset_indices
    feed = manifest.feed_of(culprit)
    loader = loader_name(culprit.step.stage, culprit.step.dataloader_idx, feed.path)
    return _Accused(loader, culprit.dataset_indices, feed)
