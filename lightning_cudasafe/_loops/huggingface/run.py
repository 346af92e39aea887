"""What `watch` returns for a Hugging Face Trainer: taps on its methods, which a subclass may have overridden."""

import math
import re
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from ... import _attach
from ..._bundle.containers import ROOT
from ..._bundle.jobs import manifests_in
from ..._bundle.manifest import loader_name
from ..._data.lengths import known_length
from ..._data.skip_list import SkipList, stage_of, with_the_commands
from ..._data.skipping import misfit, refusal
from ..._record.place import Place
from ..._record.recent import Options
from ..._recover.identity import supervisors_launch
from ..._report import announce, delivery
from ..._report.report import Report
from ..._util.bugs import passes_on
from ..._util.patches import Patches
from ..plain.calls import StepCall
from ..plain.session import Noted, Session, Settings, warn_of_unused
from .recovery import HuggingFaceRecovery
from .state import HuggingFaceState, default_dirpath, evaluation_datasets

if TYPE_CHECKING:
    from transformers import Trainer

_UNUSED = "Nothing is recorded unless `trainer.train()` is called inside a `with watch(trainer):` block."
_LOADER_NAME = re.compile(r"train|(validate|predict)( \d+)?")
_attached: dict[int, "TrainerRun"] = {}  # by `cudasafe run`, under their Trainers' ids
_tapped: set[int] = set()  # the ids of the Trainers that are being watched

_RESUME = "resume_from_checkpoint"


def is_hugging_faces(value: object) -> bool:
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
def _watch_call(name: str, method: Callable[..., Any], trainer: "Trainer", /, *args: Any, **kwargs: Any) -> Any:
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

    def __init__(self, trainer: object, settings: Settings) -> None:
        for name in settings.skips.names:
            if not _LOADER_NAME.fullmatch(name):
                raise ValueError(refusal(name, "a Trainer's loaders are 'train', 'validate' and 'predict'"))
        self.report: Report | None = None
        self._seen_names: set[str] = set()  # the names that loaders have had
        self._skipped_names: set[str] = set()
        self._trainer: Any = trainer  # None outside a watched block or call
        self._given = settings
        self._settings = settings  # with what the latest `train` has recovered from
        self._patches = Patches()
        self._session: Session | None = None
        self._recovery: HuggingFaceRecovery | None = None
        self._stage = "train"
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
            stages = set(map(stage_of, self._seen_names))
            unused = [name for name in self._settings.skips.names if name not in self._skipped_names]
            if self._skipped_names:
                unused = [name for name in unused if stage_of(name) in stages]
            warn_of_unused(unused, self._seen_names)

    @passes_on
    def run_once(self, trainer: "Trainer", name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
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
            "get_train_dataloader": self._note_train_loader,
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

        With several ranks no state is rescued, and `cudasafe run --recover` keeps the skip list itself.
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
        self._entry = stage  # the stage of the outermost call
        self._names: dict[int, str] = {}  # of loaders, by their datasets' ids
        self._epoch_length: int | None = None
        self._has_ended_window = True  # the last training step was followed by an optimizer step
        self._count = 0  # steps of any stage
        self._in_window = 0  # training steps in the present window of accumulation
        self._eval_loader = 0  # the number of the loader that is being evaluated
        self._eval_batches = 0  # its batches so far
        self._eval_datasets: dict[str, list[object]] = {}  # by stage, a key for each dataset that it has evaluated
        session = Session(HuggingFaceState.loop, self._settings, self._name_of, partial(setattr, self, "report"))
        self._session = session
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
            if dataset is None or name not in skips.names:
                continue
            if problem := misfit(skips, name, DataLoader(dataset)):
                raise ValueError(refusal(name, problem))

    @passes_on
    def _note_train_loader(self, get: Callable[[], DataLoader]) -> DataLoader:
        """Note the training loader. This calls its `len` once more than the Trainer alone would."""
        loader = get()
        if self._session:
            self._names[id(getattr(loader, "dataset", None))] = "train"
            self._seen_names.add("train")
            with suppress(TypeError):
                self._epoch_length = len(loader)
        return loader

    @passes_on
    def _evaluate(self, loop: Callable[..., Any], dataloader: object, *args: Any, **kwargs: Any) -> Any:
        if not self._session:
            return loop(dataloader, *args, **kwargs)
        before = self._names
        self._eval_batches = 0
        stage = "predict" if self._stage == "predict" else "validate"
        dataset = getattr(dataloader, "dataset", None)
        # The Trainer may make a dataset anew for each evaluation, so that is known by its prefix and its length.
        key = kwargs.get("metric_key_prefix"), known_length(dataset)
        known = self._eval_datasets.setdefault(stage, [])
        if key not in known:
            known.append(key)
        self._eval_loader = known.index(key)
        self._names = {id(dataset): loader_name(stage, self._eval_loader, ROOT)}
        self._seen_names.update(self._names.values())
        try:
            return loop(dataloader, *args, **kwargs)
        finally:
            self._names = before

    def _name_of(self, loader: DataLoader) -> str | None:
        return self._names.get(id(loader.dataset))

    @passes_on
    def _step(
        self, name: str, method: Callable[..., Any], model: object, inputs: object, *args: Any, **kwargs: Any
    ) -> Any:
        run = partial(method, model, inputs, *args, **kwargs)
        session = self._session
        if session is None:
            return run()
        return session.step(partial(self._note, session, name, inputs, args, kwargs), run)

    def _note(
        self, session: Session, name: str, inputs: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Noted:
        """Describe a call of the Trainer's method `name` for the recorder. The first call also starts the recorder."""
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
        call: StepCall = {
            "method": name,
            "count": self._count,
            "is_moved": loaded_batch.on_host is not None,
            "epoch": state.epoch,
        }
        epochs = state.epoch or 0
        accumulate = trainer.args.gradient_accumulation_steps
        if is_training:
            self._in_window = 1 if self._has_ended_window else self._in_window + 1
            self._has_ended_window = trainer.accelerator.sync_gradients
            self._state.is_mid_update = self._in_window > 1
            if self._epoch_length:
                epoch = math.floor(epochs)
                window_start = round((epochs - epoch) * self._epoch_length)
            else:  # a stream, which counts as one epoch
                epoch = 0
                window_start = state.global_step * accumulate
            place = Place("train", epoch, window_start + self._in_window - 1, 0, state.global_step, self._state.rank)
            call |= {
                "is_last": self._has_ended_window,
                "window": getattr(trainer, "current_gradient_accumulation_steps", accumulate),
                "counts_items": [None if each is None else True for each in (*args, *kwargs.values())],
            }
            may_snapshot = self._in_window == 1
        else:
            stage = "predict" if self._stage == "predict" else "validate"
            epoch = max(math.ceil(epochs) - 1, 0)
            place = Place(stage, epoch, self._eval_batches, self._eval_loader, state.global_step, self._state.rank)
            self._eval_batches += 1
            call |= {"args": args, "kwargs": kwargs}
            may_snapshot = self._entry != "train"
        batch = inputs if loaded_batch.on_host is None else loaded_batch.on_host
        return Noted(batch, loaded_batch.feeds, place, call, may_snapshot)
