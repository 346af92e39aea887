"""`recover=True`: at the start of `fit`, deal with the job's last crash, and load the best checkpoint that there is.

Lightning chooses its checkpoint before any hook runs, so this takes over at its private connector.
"""

import inspect
import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ..._bundle.run_state import LoopPosition
from ..._data.datasets import has_indices, mark_of
from ..._data.skip_list import SkipList
from ..._recover import restart
from ..._recover.experiment import Experiment
from ..._recover.identity import Facts, Identity, Launch, launches
from ..._recover.job import Job
from ..._recover.matching import Matching
from ..._recover.peers import LoopPositionFiles
from ..._recover.readings import save_readings
from ..._util import rng
from ..._util.patches import Patches
from .experiment import add_optimizers, experiment_of
from .loaders import TrainerSkips, named
from .loggers import log_text
from .state import lightning_package

if TYPE_CHECKING:
    from .annotations import Trainer

T = TypeVar("T")

_TAG = "recovery"
_MODES = {"train": "max_size_cycle", "validate": "sequential"}  # in which Lightning combines several loaders

_fits = itertools.count()


class _Decision(NamedTuple):
    """What rank 0 tells the others about the job."""

    job_name: str
    has_crashed: bool
    skips: SkipList
    checkpoint: str | None  # to load in place of the script's own


class Recovery:
    """Recovers the job in one call of `fit`. Rank 0 decides and keeps the files, and tells the others."""

    def __init__(
        self,
        trainer: "Trainer",
        patches: Patches,
        dirpath: Path,
        skips: TrainerSkips,
        launch: Launch | None,
        max_skipped: int | None,
    ) -> None:
        self.job_name: str | None = None
        self.has_crashed = False  # in an earlier start of this job
        self._max_skipped = launch.max_skipped if launch and launch.max_skipped is not None else max_skipped
        self._trainer = trainer
        self._dirpath = dirpath
        self._skips = skips
        self._launch = launch
        self._fit = next(_fits)
        self._job: Job | None = None
        self._files: LoopPositionFiles | None = None
        self._experiment: Experiment | None = None
        self._data: Facts | None = None
        self._own_checkpoint: Any = None  # the script's `ckpt_path`
        self._loops: dict[str, Any] = {"train": trainer.fit_loop, "validate": trainer.fit_loop.epoch_loop.val_loop}
        patches.wrap(trainer._checkpoint_connector, "resume_start", self._before_loading)
        patches.wrap(trainer._checkpoint_connector, "resume_end", self._after_loading)
        patches.wrap(trainer.strategy, "setup", self._after_setup)
        patches.wrap(trainer, "save_checkpoint", self._save_checkpoint)
        patches.wrap(trainer.fit_loop, "run", self._run)
        patches.wrap(trainer.fit_loop._data_source, "dataloader", self._describe_data)
        for loop in self._loops.values():
            patches.wrap(loop, "setup_data", self._mark_datasets)

    def describe_job(self) -> dict[str, Any]:
        """Return the fields that recovery sets in a bundle's Setup."""
        return {"experiment": self.job_name, "max_skipped": self._max_skipped}

    def after_crash(self, bundle: Path) -> None:
        """Save readings of the accused records, on the rank that wrote the bundle."""
        with suppress(OSError):
            save_readings(bundle, self._loaders_in_use())

    def save_loop_position(self, loop_position: LoopPosition, has_snapshot: bool) -> None:
        if self._files:
            self._files.write(loop_position, has_snapshot)

    def _before_loading(self, resume_start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        connector = self._trainer._checkpoint_connector
        strategy = self._trainer.strategy
        if self.job_name is not None:  # `_after_setup` is loading our choice
            return self._load(resume_start, args[0])
        self._describe()
        resume_start(*args, **kwargs)
        self._own_checkpoint = connector._ckpt_path
        instead = self._start() if strategy.restore_checkpoint_after_setup else None
        if instead:
            self._load(resume_start, instead)

    def _load(self, resume_start: Callable[..., None], path: str) -> None:
        """Load this job's own file, without `weights_only`, because hyperparameters may be of any class."""
        if "weights_only" in inspect.signature(self._trainer.strategy.load_checkpoint).parameters:
            resume_start(path, weights_only=False)
        else:
            resume_start(path)

    def _after_loading(self, resume_end: Callable[[], None]) -> None:
        """Name the script's checkpoint again, because ModelCheckpoint never deletes the file in `trainer.ckpt_path`."""
        resume_end()
        if self._own_checkpoint:
            self._trainer._checkpoint_connector._ckpt_path = self._own_checkpoint

    def _after_setup(self, setup: Callable[["Trainer"], None], trainer: "Trainer") -> None:
        """Start recovery after the strategy's setup, which makes the optimizers. They are a part of the experiment."""
        self._describe()  # some strategies load after this
        setup(trainer)
        instead = None if trainer.strategy.restore_checkpoint_after_setup else self._start()
        if instead:
            trainer._checkpoint_connector._restore_modules_and_callbacks(instead)

    def _describe(self) -> None:
        if self._trainer.is_global_zero and self._experiment is None:
            self._experiment = experiment_of(self._trainer)

    def _describe_data(self, make_loaders: Callable[[], T]) -> T:
        """Describe the loaders the first time that the script makes them. Those of later epochs may be others."""
        loaders = make_loaders()
        if self._experiment and self._data is None:
            self._data = self._experiment.data(self._by_name("train", loaders))
            if self._job and self._job.state.identity and not self._job.state.identity.data:
                self._job.state.identity.data = self._data
                restart.save(self._job)
        return loaders

    def _start(self) -> str | None:
        """Find the job, and return a checkpoint to load in place of the script's own, which must be known by now."""
        trainer = self._trainer
        loaders = self._make_loaders(self._from_rank_zero(self._find_candidates))
        decision = self._from_rank_zero(lambda: self._decide(loaders))
        self.job_name = decision.job_name
        self.has_crashed = decision.has_crashed
        self._skips.proven = decision.skips
        if trainer.world_size > 1:
            self._files = LoopPositionFiles(self._dirpath, str(self.job_name), trainer.global_rank)
        fetcher = trainer.fit_loop._data_fetcher
        if self._skips.proven.count and fetcher is not None:
            iter(fetcher)  # `estimated_stepping_batches` has started the loaders before the list was known
        return decision.checkpoint

    def _find_candidates(self) -> list[str]:
        """Find the jobs that this start may continue, and return the stages whose loaders are needed to choose."""
        assert self._experiment is not None
        checkpoint = self._own_checkpoint and os.path.realpath(self._own_checkpoint)
        global_step = self._trainer._checkpoint_connector._loaded_checkpoint.get("global_step", 0)
        add_optimizers(self._experiment, self._trainer)
        self._identity = Identity(self._experiment.script(checkpoint, global_step), launches(self._launch), self._fit)
        homes = map(Path, self._launch.homes.values()) if self._launch else ()
        self._matching = Matching(self._dirpath, homes, self._identity, checkpoint)
        return sorted(self._matching.stages_needed())

    def _make_loaders(self, stages: list[str]) -> dict[str, Any]:
        """Make the loaders ahead of Lightning, after a crash. Every rank does so, since the hook may hold a barrier."""
        connector = import_module(f"{lightning_package(self._trainer)}.trainer.connectors.data_connector")
        device = self._trainer.strategy.root_device
        loaders: dict[str, Any] = {}
        for stage in stages:
            states = rng.StateReader(device).read()
            with suppress(Exception):  # the hook may need what a later one sets up
                loaders |= self._by_name(stage, connector._request_dataloader(self._loops[stage]._data_source))
            rng.set_states(states, device)
        return loaders

    def _by_name(self, stage: str, loaders: object) -> dict[str, Any]:
        combined = import_module(f"{lightning_package(self._trainer)}.utilities").CombinedLoader
        return named(stage, loaders if isinstance(loaders, combined) else combined(loaders, _MODES[stage]))

    def _loaders_in_use(self) -> dict[str, Any]:
        found = [named(stage, loop._combined_loader) for stage, loop in self._loops.items()]
        return {name: loader for loaders in found for name, loader in loaders.items()}

    def _from_rank_zero(self, decide: Callable[[], T]) -> T:
        """Call `decide` on rank 0, and return its result or raise its error on every rank."""
        decision: Any = None
        if self._trainer.is_global_zero:
            try:
                decision = decide()
            except Exception as error:  # the other ranks must not wait for ever
                decision = error
        decision = self._trainer.strategy.broadcast(decision)
        if isinstance(decision, Exception):
            raise decision
        return decision

    def _decide(self, loaders: dict[str, Any]) -> _Decision:
        job = self._matching.choose(loaders, self._data)
        self._job = job
        job.take_over(replace(self._identity, data=self._data), self._max_skipped)
        connector = self._trainer._checkpoint_connector
        loaded = connector._loaded_checkpoint
        given = restart.Checkpoint(str(connector._ckpt_path), loaded.get("global_step", 0)) if loaded else None
        checkpoint = restart.go_on(job, given, is_supervised=self._launch is not None)
        if job.told:
            for logger in self._trainer.loggers:
                with suppress(Exception):  # the job's own file has the same text
                    log_text(logger, self._trainer, _TAG, "\n".join(job.told))
        return _Decision(job.name, job.has_crashed, job.skips, checkpoint)

    def _run(self, run: Callable[[], None]) -> None:
        run()
        self._trainer.strategy.barrier()  # the others have written their last files
        if self._job:
            restart.finish(self._job, is_supervised=self._launch is not None)

    def _save_checkpoint(self, save: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        save(path, *args, **kwargs)
        is_weights_only = kwargs.get("weights_only") or any(args[:1])
        if self._job and not is_weights_only and "://" not in str(path):
            restart.note_checkpoint(self._job, path, self._trainer.global_step)

    def _mark_datasets(self, setup_data: Callable[[], None]) -> None:
        """Mark the datasets, so that a later start can tell whether its skipped indices are still the same records."""
        setup_data()
        job = self._job
        if job is None:
            return
        for name, loader in self._loaders_in_use().items():
            if not has_indices(loader) or name in job.state.by_loader:
                continue
            mark = mark_of(loader.dataset)
            if job.state.datasets.get(name) != mark:
                job.state.datasets[name] = mark
                restart.save(job)
