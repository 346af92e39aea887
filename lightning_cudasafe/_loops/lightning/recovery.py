"""`recover=True`: at the start of `fit`, deal with the job's last crash, and load the best checkpoint that there is.

Lightning chooses its checkpoint before any hook runs, so this takes over at its private connector.
"""

import inspect
import itertools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from ..._base import rng
from ..._base.errors import explained
from ..._base.patches import Patches
from ..._bundle.bundle import earlier_report
from ..._capture.datasets import has_indices, mark_of
from ..._recovery.identity import Facts, Identity, Launch, launches
from ..._recovery.job import MAX_RESTARTS, Job
from ..._recovery.matching import Matching
from ..._recovery.peers import BookmarkFiles
from ..._recovery.readings import save_readings
from ..._recovery.skip_list import SkipList
from ..._report import announce
from .bookmark import Bookmark
from .experiment import Experiment
from .loaders import TrainerSkips, named
from .loggers import log_text
from .state import lightning_package

_TAG = "recovery"
_MODES = {"train": "max_size_cycle", "validate": "sequential"}  # in which Lightning combines several loaders

_fits = itertools.count()


class Recovery:
    """Owns the job's part in one `fit`. Rank 0 decides and keeps the files, and tells the others."""

    def __init__(
        self,
        trainer: Any,
        patches: Patches,
        dirpath: Path,
        skips: TrainerSkips,
        launch: Launch | None,
        max_skipped: int | None,
    ) -> None:
        self.job_name: str | None = None
        self.has_crashed = False  # in an earlier start of this job
        self._max_skipped = launch.max_skipped if launch and launch.max_skipped is not None else max_skipped
        self._trainer, self._dirpath, self._skips, self._launch = trainer, dirpath, skips, launch
        self._fit = next(_fits)
        self._job: Job | None = None
        self._files: BookmarkFiles | None = None
        self._experiment: Experiment | None = None
        self._data: Facts | None = None
        self._given: Any = None  # the script's `ckpt_path`
        self._loops = {"train": trainer.fit_loop, "validate": trainer.fit_loop.epoch_loop.val_loop}
        patches.wrap(trainer._checkpoint_connector, "resume_start", self._before_loading)
        patches.wrap(trainer._checkpoint_connector, "resume_end", self._after_loading)
        patches.wrap(trainer.strategy, "setup", self._after_setup)
        patches.wrap(trainer, "save_checkpoint", self._save_checkpoint)
        patches.wrap(trainer.fit_loop, "run", self._run)
        patches.wrap(trainer.fit_loop._data_source, "dataloader", self._describe_data)
        for loop in self._loops.values():
            patches.wrap(loop, "setup_data", self._mark_datasets)

    def describe_job(self) -> dict[str, Any]:
        """The fields of a bundle's Setup."""
        return {"experiment": self.job_name, "max_skipped": self._max_skipped}

    def after_crash(self, bundle: Path) -> None:
        """On the rank that wrote the bundle."""
        with suppress(OSError):
            save_readings(bundle, self._loaders_in_use())

    def keep(self, bookmark: Bookmark, has_anchor: bool) -> None:
        if self._files:
            self._files.write(bookmark, has_anchor)

    def _before_loading(self, resume_start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        connector, strategy = self._trainer._checkpoint_connector, self._trainer.strategy
        if self.job_name is not None:  # `_after_setup` is loading our choice
            return self._load(resume_start, args[0])
        self._describe()
        resume_start(*args, **kwargs)
        self._given = connector._ckpt_path
        if strategy.restore_checkpoint_after_setup and (instead := self._start()):
            self._load(resume_start, instead)

    def _load(self, resume_start: Callable[..., None], path: str) -> None:
        """It is this job's own file, and hyperparameters may be of any class."""
        is_guarded = "weights_only" in inspect.signature(self._trainer.strategy.load_checkpoint).parameters
        resume_start(path, **{"weights_only": False} if is_guarded else {})

    def _after_loading(self, resume_end: Callable[[], None]) -> None:
        """ModelCheckpoint never deletes the file that `trainer.ckpt_path` names."""
        resume_end()
        if self._given:
            self._trainer._checkpoint_connector._ckpt_path = self._given

    def _after_setup(self, setup: Callable[[Any], None], trainer: Any) -> None:
        """Only now are the optimizers there, which are a part of the experiment."""
        self._describe()  # some strategies load after this
        setup(trainer)
        if not trainer.strategy.restore_checkpoint_after_setup and (instead := self._start()):
            trainer._checkpoint_connector._restore_modules_and_callbacks(instead)

    def _describe(self) -> None:
        if self._trainer.is_global_zero and self._experiment is None:
            self._experiment = Experiment(self._trainer)

    def _describe_data(self, make_loaders: Callable[[], Any]) -> Any:
        """The first time that the script makes them. Those of later epochs may be others."""
        loaders = make_loaders()
        if self._experiment and self._data is None:
            self._data = self._experiment.data(self._by_name("train", loaders))
            if self._job and self._job.state.identity and not self._job.state.identity.data:
                self._job.state.identity.data = self._data
                self._save(self._job)
        return loaders

    def _start(self) -> str | None:
        """Once the script's own checkpoint is known. Returns the one to load in its place."""
        trainer = self._trainer
        loaders = self._make_loaders(self._agreed(self._find_candidates))
        self.job_name, self.has_crashed, self._skips.proven, instead = self._agreed(lambda: self._decide(loaders))
        if trainer.world_size > 1:
            self._files = BookmarkFiles(self._dirpath, str(self.job_name), trainer.global_rank)
        if self._skips.proven.count and (fetcher := trainer.fit_loop._data_fetcher) is not None:
            iter(fetcher)  # `estimated_stepping_batches` has started the loaders before the list was known
        return instead

    def _find_candidates(self) -> list[str]:
        """Returns the stages whose loaders are needed to choose among them."""
        assert self._experiment is not None
        checkpoint = self._given and os.path.realpath(self._given)
        global_step = self._trainer._checkpoint_connector._loaded_checkpoint.get("global_step", 0)
        self._identity = Identity(self._experiment.script(checkpoint, global_step), launches(self._launch), self._fit)
        homes = map(Path, self._launch.homes.values()) if self._launch else ()
        self._matching = Matching(self._dirpath, homes, self._identity, checkpoint)
        return sorted(self._matching.stages_needed())

    def _make_loaders(self, stages: list[str]) -> dict[str, Any]:
        """Ahead of Lightning, and only after a crash. Every rank makes them, since the hook may hold a barrier."""
        connector = import_module(f"{lightning_package(self._trainer)}.trainer.connectors.data_connector")
        device = self._trainer.strategy.root_device
        loaders: dict[str, Any] = {}
        for stage in stages:
            states = rng.StateReader(device).read()
            with suppress(Exception):  # the hook may need what a later one sets up
                loaders |= self._by_name(stage, connector._request_dataloader(self._loops[stage]._data_source))
            rng.set_states(states, device)
        return loaders

    def _by_name(self, stage: str, loaders: Any) -> dict[str, Any]:
        combined = import_module(f"{lightning_package(self._trainer)}.utilities").CombinedLoader
        return named(stage, loaders if isinstance(loaders, combined) else combined(loaders, _MODES[stage]))

    def _loaders_in_use(self) -> dict[str, Any]:
        found = [named(stage, loop._combined_loader) for stage, loop in self._loops.items()]
        return {name: loader for loaders in found for name, loader in loaders.items()}

    def _agreed(self, decide: Callable[[], Any]) -> Any:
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

    def _decide(self, loaders: dict[str, Any]) -> tuple[str, bool, SkipList, str | None]:
        """The job's name, whether it has crashed, its records to skip, and the checkpoint to load."""
        self._job = job = self._matching.choose(loaders, self._data)
        job.take_over(replace(self._identity, data=self._data), self._max_skipped)
        for bundle, manifest in job.crashes:
            if manifest.run_id not in job.state.handled and not job.state.stopped:
                job.settle(bundle, manifest, None if self._launch else MAX_RESTARTS)
        if job.state.stopped:
            raise self._stop(job, *job.state.stopped)
        checkpoint = self._choose(job) if job.state.restarts else None
        if job.skips.count and not job.state.restarts:
            job.tell(f"Skipping {job.skips}, as proven earlier in this launch.")
        job.state.began, job.state.is_unused = time.time() - 1, False  # a file's time is coarse
        self._save(job)
        for logger in self._trainer.loggers if job.told else ():
            with suppress(Exception):  # the file has it all
                log_text(logger, self._trainer, _TAG, "\n".join(job.told))
        return job.name, job.has_crashed, job.skips, checkpoint

    def _choose(self, job: Job) -> str | None:
        """The latest sound checkpoint, unless that is the one which the script has loaded."""
        state, connector = job.state, self._trainer._checkpoint_connector
        ours = [(str(job.checkpoint), state.rescued)] if state.rescued is not None and job.checkpoint.exists() else []
        given = (
            [(str(connector._ckpt_path), connector._loaded_checkpoint.get("global_step", 0))]
            if connector._loaded_checkpoint
            else []
        )
        saved = [(state.saved[0], state.saved[1])] if state.saved and os.path.exists(state.saved[0]) else []
        sound = [each for each in (*given, *saved * (not state.is_unused)) if not job.is_spoiled(*each)]
        for path, step in given:
            if job.is_spoiled(path, step):
                if not (ours or sound):
                    raise RuntimeError(
                        f"The checkpoint {path} was written after the culprit's step, and there is no earlier one to "
                        "go on from. Give an earlier one as ckpt_path."
                    )
                job.tell(f"The checkpoint {path} is passed over: it was written after the culprit's step.")
        if not (ours or sound):
            job.count_lost_steps(resumed_at=0)
            job.tell(f"Restart {state.restarts} begins at the beginning, with {job.skips} skipped.")
            return None
        path, step = best = max([*ours, *sound], key=lambda each: each[1])
        job.count_lost_steps(resumed_at=step)
        source = "the rescued state" if best in ours else f"your own checkpoint {path}"
        job.tell(f"Restart {state.restarts} resumes from {source} at global step {step}, with {job.skips} skipped.")
        return None if best in given else path

    def _stop(self, job: Job, bundle: str, reason: str) -> Exception:
        summary = job.summary("has stopped")
        job.tell(summary) if job.told else announce.say(summary)
        error = RuntimeError(
            f"This job does not go on after its crash, because {reason}. "
            f"Correct the model, or to start it again as it is, move or delete {bundle}"
        )
        if report := earlier_report(Path(bundle)):
            error.add_note(f"\n{report}")
        return error

    def _run(self, run: Callable[[], None]) -> None:
        run()
        self._trainer.strategy.barrier()  # the others have written their last files
        if job := self._job:
            if job.state.restarts and not self._launch:
                job.tell(job.summary("has finished"))
            try:
                job.finish()
            except OSError as error:
                announce.warn(f"The job could not be marked as finished ({explained(error)}). Delete {job.folder}.")

    def _save_checkpoint(self, save: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        """A job that is preempted long after a crash must not go back to that."""
        save(path, *args, **kwargs)
        if self._job and not (kwargs.get("weights_only") or any(args[:1])) and "://" not in str(path):
            state = self._job.state
            state.saved = os.path.abspath(path), self._trainer.global_step
            state.written = list(dict.fromkeys([*state.written, os.path.realpath(path)]))
            self._save(self._job)

    def _mark_datasets(self, setup_data: Callable[[], None]) -> None:
        """So that a later start can tell whether the indices that it is to skip are still the same records."""
        setup_data()
        if (job := self._job) is None:
            return
        for name, loader in self._loaders_in_use().items():
            is_open = has_indices(loader) and name not in job.state.by_loader
            if is_open and job.state.datasets.get(name) != (mark := mark_of(loader.dataset)):
                job.state.datasets[name] = mark
                self._save(job)

    def _save(self, job: Job) -> None:
        try:
            job.save()
        except OSError as error:
            announce.warn(f"{job.folder} cannot be written to ({error.strerror}), so the job may not recover.")
