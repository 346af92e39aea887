"""The Lightning callback, which connects the Trainer's hooks to recording, diagnosis and recovery."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _attach
from ._bundle.jobs import manifests_in
from ._bundle.saving import bundles_in
from ._data.skip_list import SkipList, read_skip_list, with_the_commands
from ._diagnose.options import DEFAULT_TIME_LIMIT
from ._launch.after_crash import CrashHandler
from ._loops.lightning.continuation import Continuation
from ._loops.lightning.hooks import RecordingCallback
from ._loops.lightning.loggers import log_report
from ._loops.lightning.state import TrainerState, spawns_ranks
from ._loops.options import checked_options
from ._record.recent import Options, RecentStore
from ._record.recorder import Recorder
from ._recover.identity import supervisors_launch
from ._report import announce, delivery
from ._report.report import Report
from ._util.errors import explained
from ._util.portable import Portable

if TYPE_CHECKING:
    from ._loops.lightning.annotations import Trainer


class CudaSafeCallback(RecordingCallback):
    """Record enough that the first device-side assert can be explained, and explain it.

    Args:
        dirpath: Where bundles go: a folder, or a URL that fsspec can write to.
            The default is `cudasafe` under the Trainer's `default_root_dir`.
        diagnose: Whether to replay the bundle and print the report at once. If not, use `cudasafe replay`.
        time_limit: Seconds that this diagnosis may take.
        memory_budget: Bytes of host memory for all ranks of a machine.
            The default is a quarter of the job's limit, up to 64 GiB. No more than half of what is free is taken.
        anchor_every: Save the model every so many steps, instead of as often as 0.5% of the time allows.
        max_bundles: Once `dirpath` holds this many crashes as severe as the new one, the new one is not saved.
            No bundle is ever deleted.
        stop_on_nonfinite: Treat a NaN or infinite training loss as a fault: raise a RuntimeError, and explain it.
        on_report: Called with the Report, before the exception goes on.
        describe: After a crash, `describe(dataset, index)` says which record that is, as text or a dict.
            It gets the innermost dataset, behind `Subset` and `ConcatDataset`.
        skip: Records to keep out of every epoch: `{"by_loader": {"train": [17, 402]}}`, or a JSON file with that.
        recover: When the job is started again after a crash, go on from the rescued state without the guilty records.
        strict: Check each index, label and probability before its kernel, and raise `OperandError` at a bad one.
            The device stays alive. It waits for the device at each such op.
        max_skipped: The most records that recovery may skip. The default is 3, or 1 in 10,000 if that is more.

    Attributes:
        report: The latest Report, or None.
    """

    report: Report | None = None
    # A callback that an older release has pickled lacks the next three.
    _max_skipped: int | None = None
    _skips = SkipList()
    _recover = False
    _proven = SkipList()  # the records that the latest `fit` proved bad, which later stages skip too
    _marks: Mapping[str, dict[str, Any]] = {}  # of the datasets to which `skip` has been applied
    _runs: Mapping[int, Continuation] = {}  # by the Trainer's id

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        *,
        diagnose: bool = True,
        time_limit: float = DEFAULT_TIME_LIMIT,
        memory_budget: int | None = None,
        anchor_every: int | None = None,
        max_bundles: int = 10,
        stop_on_nonfinite: bool = False,
        on_report: Callable[[Report], Any] | None = None,
        describe: Callable[[Any, int], Any] | None = None,
        skip: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        recover: bool = False,
        strict: bool = False,
        max_skipped: int | None = None,
    ) -> None:
        self._max_skipped = max_skipped
        self._options = checked_options(
            dirpath,
            time_limit,
            memory_budget,
            anchor_every,
            max_bundles,
            stop_on_nonfinite,
            strict,
            max_skipped,
            on_report=on_report,
            describe=describe,
        )
        self._diagnose = diagnose
        self._time_limit = time_limit
        self._on_report = Portable(on_report)
        self._describe = Portable(describe)
        self._skips = SkipList() if skip is None else read_skip_list(skip)
        self._recover = bool(recover)
        self._since = time.time()  # spawned ranks' bundles from before then are not this callback's to diagnose

    def setup(self, trainer: Any, pl_module: object, stage: str) -> None:
        delivery.print_waiting()  # from an earlier run of a sweep that caught its exception
        self._close(trainer)
        if _first_in(trainer) is not self:
            return
        launch = supervisors_launch()
        run = Continuation(trainer, with_the_commands(self._skips), self._proven, self._marks)
        self._runs = {**self._runs, id(trainer): run}
        if self._recover or launch:
            run.recover(self._dirpath(trainer), launch, self._max_skipped)
        try:
            loop = TrainerState(trainer)
            options = self._options_for(trainer)
            if run.recovery:  # the limits of recovery bound its bundles
                recovered = sum(bool(each.setup.experiment) for _, each in manifests_in(self._dirpath(trainer)))
                options = replace(options, max_bundles=options.max_bundles + recovered)
            crash_handler = self._crash_handler(trainer, diagnose=self._diagnose and not spawns_ranks(trainer))
            options = replace(options, counts_here=crash_handler.diagnose)
            recorder = Recorder(loop, lambda: RecentStore(loop, options), partial(run.after_crash, crash_handler))
            self._open(trainer, recorder)
            run.connect(loop, recorder, options.anchor_every)
        except Exception as error:
            super()._close(trainer)
            announce.warn(f"Recording could not start ({explained(error)}). Training goes on.")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_runs": {}}

    def _close(self, trainer: "Trainer") -> None:
        super()._close(trainer)
        if run := self._runs.get(id(trainer)):
            self._runs = {key: other for key, other in self._runs.items() if other is not run}
            self._proven, self._marks = run.close()

    def _give_way(self, trainer: "Trainer") -> None:
        """Stop recording and recovering. Records stay skipped, so that a bisect finds the others."""
        super()._close(trainer)
        if run := self._runs.get(id(trainer)):
            run.stop_recovering()

    def on_exception(self, trainer: Any, pl_module: object, exception: BaseException) -> None:
        """Handle a crash. Spawned ranks leave the diagnosis to the user's process, by when they have freed the GPUs."""
        super().on_exception(trainer, pl_module, exception)
        if not (spawns_ranks(trainer) and isinstance(exception, Exception) and _first_in(trainer) is self):
            return
        try:
            for dirpath in (self._dirpath(trainer), Path(tempfile.gettempdir())):
                for folder, manifest in manifests_in(dirpath, self._since):
                    if manifest.setup.launcher == os.getpid() and not manifest.follows:
                        return self._crash_handler(trainer, self._diagnose)(folder, exception, {})
        except Exception as error:
            announce.say(f"The crash is saved, but it could not be diagnosed ({explained(error)}).")
        finally:
            self._since = time.time()

    def _dirpath(self, trainer: "Trainer") -> Path:
        return self._options.dirpath or TrainerState(trainer).default_dirpath

    def _options_for(self, trainer: "Trainer") -> Options:
        is_default = not (self._options.dirpath or self._options.url)
        root = trainer.default_root_dir
        url = f"{root}/cudasafe" if is_default and "://" in root else self._options.url
        return replace(self._options, url=url, describe=self._describe.function)

    def _crash_handler(self, trainer: "Trainer", diagnose: bool) -> CrashHandler:
        loggers = [partial(log_report, logger, trainer) for logger in trainer.loggers]
        listeners: list[Callable[[Report], object]] = [partial(setattr, self, "report"), *loggers]
        if self._on_report.function:
            listeners.append(self._on_report.function)
        is_last_word = diagnose or not (spawns_ranks(trainer) and multiprocessing.parent_process())
        return CrashHandler(diagnose, self._time_limit, self._options_for(trainer).url, listeners, is_last_word)


class _AttachedCallback(CudaSafeCallback):
    """What `cudasafe run` adds. If the script has a CudaSafeCallback, it only tells the command where to look."""

    def setup(self, trainer: Any, pl_module: object, stage: str) -> None:
        _attach.take_over()
        super().setup(trainer, pl_module, stage)
        first = _first_in(trainer)
        _attach.tell_command(first._dirpath(trainer), first._options_for(trainer).url, bundles_in)


def _first_in(trainer: "Trainer") -> CudaSafeCallback:
    """Return the Trainer's first CudaSafeCallback, which is the only one that records."""
    return next(callback for callback in trainer.callbacks if isinstance(callback, CudaSafeCallback))
