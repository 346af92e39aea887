"""What `watch` returns for a Hugging Face Trainer: taps on its methods, which a subclass may have overridden."""

import math
import re
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from ... import _attach
from ..._bundle.containers import ROOT
from ..._bundle.jobs import manifests_in
from ..._bundle.manifest import loader_name
from ..._data.lengths import known_length
from ..._data.skip_list import SkipList, stage_of, with_the_commands
from ..._data.skipping import misfit, refusal
from ..._record.recent import Options
from ..._record.recorder import Place
from ..._recover.identity import supervisors_launch
from ..._report import announce, delivery
from ..._report.model import Step
from ..._report.report import Report
from ..._util.bugs import passes_on
from ..._util.patches import Patches
from ..plain.session import Noted, Session, Settings, warn_of_unused
from .recovery import HuggingFaceRecovery
from .state import HuggingFaceState, default_dirpath, evaluation_datasets

_UNUSED = "Nothing is recorded unless `trainer.train()` is called inside a `with watch(trainer):` block."
_NAME = re.compile(r"train|(validate|predict)( \d+)?")
_attached: dict[int, "TrainerRun"] = {}  # by `cudasafe run`, under their Trainers' ids
_tapped: set[int] = set()  # the ids of the Trainers that are being watched

_RESUME = "resume_from_checkpoint"


def is_hugging_faces(value: Any) -> bool:
    return any((kind.__module__, kind.__name__) == ("transformers.trainer", "Trainer") for kind in type(value).__mro__)


@cache
def attach(kind: type) -> Patches:
    """For `cudasafe run`, watch each Trainer during its outermost call.

    In between it carries nothing of ours, since the script may yet patch its class, copy it or drop it.
    """
    patches = Patches()
    for name in ("train", "evaluate", "predict", "evaluation_loop"):
        patches.wrap_all(kind, name, partial(_watch_call, name))
    return patches


@passes_on
def _watch_call(name: str, method: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if id(trainer) in _tapped:
        return method(*args, **kwargs)
    if id(trainer) not in _attached:
        settings = Settings(Options(None, None, None), skips=with_the_commands(SkipList()))
        _attached[id(trainer)] = TrainerRun(None, settings)
        weakref.finalize(trainer, _attached.pop, id(trainer))
    return _attached[id(trainer)].run_once(trainer, name, method, *args, **kwargs)


class TrainerRun:
    """Records each `train`, `evaluate` and `predict` for as long as its `with` block lasts.

    Attributes:
        report: The latest Report, or None.
    """

    def __init__(self, trainer: Any, settings: Settings) -> None:
        for name in settings.skips.names:
            if not _NAME.fullmatch(name):
                raise ValueError(refusal(name, "a Trainer's loaders are 'train', 'validate' and 'predict'"))
        self.report: Report | None = None
        self._passes: set[str] = set()  # the names that loaders have had
        self._skipped_names: set[str] = set()
        self._trainer: Any = trainer
        self._given = settings
        self._settings = settings  # with what the latest `train` has recovered from
        self._patches = Patches()
        self._session: Session | None = None
        self._recovery: HuggingFaceRecovery | None = None
        self._stage = "train"
        self._was_last = True
        self._if_unused = weakref.finalize(self, announce.insist, _UNUSED)

    def __enter__(self) -> "TrainerRun":
        self._tap()
        self._has_run = False
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._untap()
        if not self._has_run and error is None:
            announce.insist(_UNUSED)
        if error is None:
            # One list may serve several blocks, so a stage that did not run counts only if nothing was skipped.
            stages = set(map(stage_of, self._passes))
            unused = [name for name in self._settings.skips.names if name not in self._skipped_names]
            if self._skipped_names:
                unused = [name for name in unused if stage_of(name) in stages]
            warn_of_unused(unused, self._passes)

    @passes_on
    def run_once(self, trainer: Any, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Watch the Trainer for this one call of its method `name`."""
        self._trainer = trainer
        wrapper = self._tap()[name]
        if name == "evaluation_loop":  # a subclass has an `evaluate` or a `predict` that does not call the original
            wrapper = partial(self._run, "predict" if kwargs.get("description") == "Prediction" else "validate")
            method = partial(self._evaluate, method)
        try:
            return wrapper(method, *args, **kwargs)
        finally:
            self._untap()

    def _tap(self) -> dict[str, Callable[..., Any]]:
        """Wrap the Trainer's methods, and return the wrappers by name."""
        self._if_unused.detach()
        wrappers: dict[str, Callable[..., Any]] = {
            "train": self._train,
            "evaluate": partial(self._run, "validate"),
            "predict": partial(self._run, "predict"),
            "get_train_dataloader": self._see_loader,
            "evaluation_loop": self._evaluate,
            "training_step": partial(self._step, "training_step"),
            "prediction_step": partial(self._step, "prediction_step"),
        }
        for name, wrapper in wrappers.items():
            self._patches.wrap_own(self._trainer, name, wrapper)
        _tapped.add(id(self._trainer))
        return wrappers

    def _untap(self) -> None:
        self._patches.close()
        _tapped.discard(id(self._trainer))
        self._trainer = None  # the script may keep this object, and want to free its model

    @passes_on
    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run `train`, with recovery if that is asked for.

        Several ranks rescue no state, so under `cudasafe run --recover` the command keeps their list.
        """
        trainer = self._trainer
        settings = self._given
        launch = supervisors_launch()
        if settings.recover and trainer.args.world_size > 1 and not launch:
            raise ValueError(
                "`recover=True` needs a single process. Use: cudasafe run --recover -m torch.distributed.run"
            )
        is_trial = kwargs.get("trial") is not None or _attach.option("scratch")
        if not (settings.recover or launch) or trainer.args.world_size > 1 or is_trial or self._session:
            return self._run("train", train, *args, **kwargs)
        given = _attach.option("dirpath")
        dirpath = settings.options.dirpath
        if dirpath is None:
            dirpath = Path(given) if given and "://" not in given else default_dirpath(trainer)
        recovery = HuggingFaceRecovery(trainer, dirpath, launch, settings.max_skipped)
        with Patches() as patches:
            own = args[0] if args else kwargs.get(_RESUME)
            checkpoint = recovery.start(own, patches)
            if checkpoint != own:
                if args:
                    args = (checkpoint, *args[1:])
                else:
                    kwargs[_RESUME] = checkpoint
            recovered = sum(bool(each.setup.experiment) for _, each in manifests_in(dirpath))
            # Recovery has limits of its own, so its bundles do not count against `max_bundles`.
            options = replace(settings.options, max_bundles=settings.options.max_bundles + recovered)
            self._settings = replace(settings, options=options, skips=settings.skips.joined(recovery.job.skips))
            patches.set(self, "_recovery", recovery)
            result = self._run("train", train, *args, **kwargs)
        recovery.finish()
        return result

    @passes_on
    def _run(self, stage: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run one of the Trainer's stages. Each outermost call has its own session: the next may have another model."""
        if self._session:
            before = self._stage
            self._stage = stage
            try:
                return method(*args, **kwargs)
            finally:
                self._stage = before
        if stage == "train":
            self._check_evaluation_skips()
        delivery.print_waiting()
        _attach.take_over()
        self._has_run = True
        self._stage = stage
        self._entry = stage
        self._names: dict[int, str] = {}  # of loaders, by their datasets' ids
        self._length: int | None = None
        self._was_last = True
        self._count = 0  # steps of any stage
        self._in_window = 0  # training steps in the present window of accumulation
        self._evaluation = 0  # the number of the loader that is being evaluated
        self._evaluated = 0  # its batches so far
        self._evaluations: dict[str, list[tuple[Any, ...]]] = {}  # by stage, what each has evaluated
        self._session = session = Session(
            HuggingFaceState.loop, self._settings, self._name_of, partial(setattr, self, "report")
        )
        if self._recovery:
            session.after_crash = self._recovery.after_crash
        session.indices.ahead = self._trainer.args.gradient_accumulation_steps + 2  # it fetches a whole window
        try:
            result = method(*args, **kwargs)
        except BaseException as error:
            session.close(error)
            raise
        finally:
            self._session = None
            self._skipped_names |= session.skipped_names
            vars(self).pop("_state", None)
        session.close(None)
        return result

    def _check_evaluation_skips(self) -> None:
        """Check the evaluation lists before training, since the first evaluation may come only at its end."""
        skips = SkipList(self._settings.skips.by_loader)  # without marks, because the Trainer drops columns
        for name, dataset in evaluation_datasets(self._trainer).items():
            if dataset is not None and name in skips.names and (problem := misfit(skips, name, DataLoader(dataset))):
                raise ValueError(refusal(name, problem))

    @passes_on
    def _see_loader(self, get: Callable[[], Any]) -> Any:
        loader = get()
        if self._session:
            self._names[id(getattr(loader, "dataset", None))] = "train"
            self._passes.add("train")
            with suppress(TypeError):
                self._length = len(loader)
        return loader

    @passes_on
    def _evaluate(self, loop: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._session:
            return loop(dataloader, *args, **kwargs)
        before = self._names
        self._evaluated = 0
        stage = "predict" if self._stage == "predict" else "validate"
        dataset = getattr(dataloader, "dataset", None)
        # The Trainer may make a dataset anew for each evaluation, so that is known by its prefix and its length.
        key = kwargs.get("metric_key_prefix"), known_length(dataset)
        known = self._evaluations.setdefault(stage, [])
        if key not in known:
            known.append(key)
        self._evaluation = known.index(key)
        self._names = {id(dataset): loader_name(stage, self._evaluation, ROOT)}
        self._passes.update(self._names.values())
        try:
            return loop(dataloader, *args, **kwargs)
        finally:
            self._names = before

    def _name_of(self, loader: Any) -> str | None:
        return self._names.get(id(loader.dataset))

    @passes_on
    def _step(self, name: str, method: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(method, model, inputs, *args, **kwargs)
        if (session := self._session) is None:
            return run()
        return session.step(partial(self._note, session, name, inputs, args, kwargs), run)

    def _note(self, session: Session, name: str, inputs: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Noted:
        trainer = self._trainer
        is_training = name == "training_step"
        if session.recorder is None:
            self._state = HuggingFaceState(
                trainer, self._entry == "train", self._recovery.describe_job() if self._recovery else {}
            )
            self._state.has_pending_gradients = lambda: self._in_window > 1
            session.start(self._state)
        loaded_batch = session.loaded_batches.claim(inputs, may_guess=False)
        state = trainer.state
        self._count += 1
        call: dict[str, Any] = {
            "method": name,
            "count": self._count,
            "is_moved": loaded_batch.on_host is not None,
            "epoch": state.epoch,
        }
        epochs = state.epoch or 0
        accumulate = trainer.args.gradient_accumulation_steps
        if is_training:
            self._in_window = 1 if self._was_last else self._in_window + 1
            self._was_last = trainer.accelerator.sync_gradients
            self._state.is_mid_update = self._in_window > 1
            epoch = math.floor(epochs) if self._length else 0
            begun = round((epochs - epoch) * self._length) if self._length else state.global_step * accumulate
            step = Step("train", epoch, begun + self._in_window - 1, 0, state.global_step, self._state.rank)
            call |= {
                "is_last": self._was_last,
                "window": getattr(trainer, "current_gradient_accumulation_steps", accumulate),
                "counts_items": [None if each is None else True for each in (*args, *kwargs.values())],
            }
            may_snapshot = self._in_window == 1
        else:
            stage = "predict" if self._stage == "predict" else "validate"
            epoch = max(math.ceil(epochs) - 1, 0)
            step = Step(stage, epoch, self._evaluated, self._evaluation, state.global_step, self._state.rank)
            self._evaluated += 1
            call |= {"args": args, "kwargs": kwargs}
            may_snapshot = self._entry != "train"
        batch = inputs if loaded_batch.on_host is None else loaded_batch.on_host
        return Noted(batch, loaded_batch.feeds, Place(step), call, may_snapshot)
