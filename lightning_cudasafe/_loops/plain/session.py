"""Record the steps of a loop that has no hooks, from the start of a block to its end."""

import pickle
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ... import _attach
from ..._bundle.manifest import CAUGHT, Feed
from ..._bundle.saving import bundles_in
from ..._data.datasets import difference, mark_of
from ..._data.indices import LoaderIndices
from ..._data.skip_list import SkipList, stage_of
from ..._data.skipping import Skipped, Skipping, misfit, refusal
from ..._diagnose.options import DEFAULT_TIME_LIMIT
from ..._launch.after_crash import CrashHandler
from ..._record.place import Place
from ..._record.recent import Options, RecentStore
from ..._record.recorder import Recorder, warn_of_stopping
from ..._record.ring_buffer.index import FORWARD
from ..._report import announce, delivery
from ..._report.report import Report
from ..._util.bugs import passes_on
from ..._util.device import Device
from ..._util.errors import explained, leak
from ..._util.patches import Patches
from .loaded_batches import LoadedBatches
from .losses import LossTap
from .state import PlainState

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    """The options of `watch`."""

    options: Options
    diagnose: bool = True
    time_limit: float = DEFAULT_TIME_LIMIT
    on_report: Callable[[Report], Any] | None = None
    skips: SkipList = field(default_factory=SkipList)
    recover: bool = False
    max_skipped: int | None = None


@dataclass
class Noted:
    """What is recorded of a step."""

    batch: Any
    feeds: list[Feed]
    place: Place
    call: dict[str, Any]
    may_snapshot: bool = False
    must_snapshot: bool = False


def agreed_with_command(options: Options, state: PlainState) -> Options:
    """Under `cudasafe run`, use its `--dirpath` as the default, and tell it where bundles go."""
    if not (options.dirpath or options.url) and (given := _attach.option("dirpath")):
        options = replace(options, url=given) if "://" in given else replace(options, dirpath=Path(given))
    _attach.tell_command(options.dirpath or state.default_dirpath, options.url, bundles_in)
    return options


class Session:
    """Listens to loaders and losses. It makes a Recorder at the first step, because only then is the device known."""

    def __init__(
        self, loop: str, settings: Settings, name_of: Callable[[Any], str | None], keep: Callable[[Report], Any]
    ) -> None:
        """`loop` is as in a manifest. `name_of` names a starting loader for skip lists. `keep` gets the report."""
        self._settings = settings
        self._name_of = name_of
        self._keep = keep
        self.patches = Patches()
        self._running = ExitStack()
        if settings.skips.count:  # first, so that the recorded indices are those that were loaded
            Skipping(self.patches, self._skipped_in)
        self.indices = LoaderIndices(watches_all=True)
        self.patches.callback(self.indices.close)
        self.loaded_batches = LoadedBatches(self.indices, self.patches)
        self.recorder: Recorder | None = None
        self.is_over = self.is_in_step = False
        self._marks: dict[str, dict[str, Any]] = {}  # of the dataset that each name has stood for
        self.on_backward: Callable[[], object] = bool  # also outside a step
        self._raised: int | None = None  # the id of the exception that ended the latest step
        self.after_crash: Callable[[Path], object] = bool
        if visitor := _attach.option("visitor"):  # a trial run, in which nothing is recorded
            self.is_over = True
            _attach.imported(visitor)().connect(self.patches, loop, name_of, self.indices, settings.skips)

    @property
    def skipped_names(self) -> set[str]:
        """The names in the skip list that have been applied to a loader."""
        return set(self._marks)

    def start(self, state: PlainState) -> None:
        """Start a Recorder. This is called again if the loop moves to another device."""
        self._running.close()
        settings = self._settings
        options = agreed_with_command(self._settings.options, state)
        listeners = [self._keep, *filter(None, [settings.on_report])]
        crash_handler = CrashHandler(settings.diagnose, settings.time_limit, options.url, listeners, options.has_steps)
        options = replace(options, counts_here=settings.diagnose)
        self._device = Device(state.device)

        def on_bundle(folder: Path, *crash: Any) -> None:
            crash_handler(folder, *crash)
            self.after_crash(folder)

        self.recorder = Recorder(state, partial(RecentStore, state, options), on_bundle, self.indices)
        self._running.enter_context(self.recorder.running())
        if options.has_steps:
            LossTap(self.patches, self._begin_backward, is_ours=lambda: self.indices.thread.is_own)

    @passes_on
    def step(self, note: Callable[[], Noted], run: Callable[[], T]) -> T:
        """Record and run a step. One that begins within another counts as a part of that one."""
        if self.is_over or self.is_in_step:
            return run()
        self.begin_step(note)
        try:
            result = run()
        except BaseException as error:
            self.end_step(error)
            raise
        self.end_step()
        return result

    def begin_step(self, note: Callable[[], Noted]) -> None:
        """Record the step that `note` describes, which may call `start`. If we fail, only the recording ends."""
        self.indices.thread.is_own = True
        try:
            noted = note()
            call = pickle.dumps(noted.call)
        except Exception as error:
            return self.give_up(error)
        recorder = self.recorder
        assert recorder is not None
        try:
            self._forget_exception()
            if noted.must_snapshot:
                recorder.demand_snapshot()
            recorder.begin_step(
                noted.batch, noted.place, noted.may_snapshot, feeds=noted.feeds, call=call, phase=FORWARD
            )
        except BaseException as error:  # the device's, or a loss that is not finite
            self.close(error)
            raise
        self.is_in_step = True

    def end_step(self, error: BaseException | None = None) -> None:
        """End a step. An error that has killed the device is handled at once, since the loop may catch it and go on."""
        self.is_in_step = False
        if self.recorder is None or self.is_over:
            return
        if error is None:
            self.recorder.end_step()
        elif self._device.sticky_error(patience=0):
            self.close(error)
        else:
            self._raised = id(error)

    def give_up(self, error: Exception) -> None:
        if self.recorder and self._device.sticky_error(patience=0):
            self.close(error)
            raise error
        warn_of_stopping(explained(error))
        self.is_over = True
        if self.recorder:
            self.recorder.stop()

    def close(self, error: BaseException | None) -> None:
        """End the recording, and handle the `error`. With none, wait for the device, and raise if that has died."""
        self.is_over = True
        self.is_in_step = False
        with self.patches:
            if self.recorder is None:
                return
            error = _behind(error)
            if id(error) != self._raised:
                self._forget_exception()
            if sticky := self._device.sticky_error(patience=0):
                leak(self, error)
            if isinstance(error, SystemExit) and sticky:  # the loop has caught it, and gives up
                self._running.__exit__(type(sticky), sticky, None)
                delivery.print_waiting()
            self._running.__exit__(None if error is None else type(error), error, getattr(error, "__traceback__", None))
            if not sticky:  # Both refer back to this session, and a cycle would keep the model's memory taken.
                self.recorder = None
                self.on_backward = bool

    def _forget_exception(self) -> None:
        if self._raised is not None and self.recorder:
            self._raised = None
            self.recorder.loop_event(CAUGHT)
            self.recorder.end_step()

    def _begin_backward(self, loss: Any) -> None:
        self.on_backward()
        if self.is_in_step and self.recorder:
            self.recorder.begin_backward(loss)

    def _skipped_in(self, loader: Any) -> Skipped | None:
        skips = self._settings.skips
        name = None if self.indices.is_other_runs_thread() else self._name_of(loader)
        if name is None or name not in skips.names:
            return None
        if not (problem := misfit(skips, name, loader)):
            mark = self._marks.setdefault(name, mark_of(loader.dataset))
            if difference(loader.dataset, mark):
                problem = "two datasets go by that name. Give `run.batches` a `stage` for the one that is not meant"
        if problem:
            raise ValueError(refusal(name, problem))
        return Skipped(skips.by_loader[name], is_training=stage_of(name) == "train")


def warn_of_unused(names: list[str], passes: set[str]) -> None:
    """Warn of skip-list names that no loader had. Raising would keep the script from saving what it has trained."""
    for name in names:
        others = f"only {', '.join(map(repr, sorted(passes)))}" if passes else "and none was seen at all"
        announce.insist(f"The skip list's records of {name!r} were not skipped: no pass had that name, {others}.")


def _behind(error: BaseException | None) -> BaseException | None:
    """Return the step's error if the loop answered it with one of its own, or by exiting. Otherwise return `error`."""
    inner = error
    while isinstance(inner, (Exception, SystemExit)) and not isinstance(inner, (RuntimeError, IndexError)):
        inner = inner.__context__
    return inner if isinstance(inner, (RuntimeError, IndexError)) else error
