"""What `watch` returns for a Hugging Face Trainer: taps on its methods, which a subclass may have overridden."""

import math
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ... import _attach
from ..._base.bugs import passes_on
from ..._base.patches import Patches
from ..._bundle.containers import ROOT
from ..._bundle.manifest import loader_name
from ..._capture.recent import Options
from ..._report import announce, delivery
from ..._report.report import Report
from ..plain.session import Noted, Session, Settings, place_at
from .state import TrainerState

_UNUSED = "Nothing is recorded unless `trainer.train()` is called inside a `with watch(trainer):` block."
_attached: dict[int, weakref.ref["TrainerRun"]] = {}  # by `cudasafe run`, under their Trainers' ids


def is_hugging_faces(value: Any) -> bool:
    return any((kind.__module__, kind.__name__) == ("transformers.trainer", "Trainer") for kind in type(value).__mro__)


def attach(trainer: Any) -> None:
    """For `cudasafe run`. The Trainer keeps its taps for good, unless the script watches it itself."""
    run = TrainerRun(trainer, Settings(Options(None, None, None))).__enter__()
    _attached[id(trainer)] = weakref.ref(run)


class TrainerRun:
    """Records each `train`, `evaluate` and `predict` for as long as its `with` block lasts.

    Attributes:
        report: The latest Report, or None.
    """

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self.report: Report | None = None
        self._trainer: Any = trainer
        self._settings, self._patches = settings, Patches()
        self._session: Session | None = None
        self._stage, self._was_last = "train", True
        self._if_unused = weakref.finalize(self, announce.insist, _UNUSED)

    def __enter__(self) -> "TrainerRun":
        self._if_unused.detach()
        if (found := _attached.pop(id(self._trainer), None)) and (attached := found()):
            attached._patches.close()
        wrappers: dict[str, Callable[..., Any]] = {
            "train": partial(self._run, "train"),
            "evaluate": partial(self._run, "validate"),
            "predict": partial(self._run, "predict"),
            "get_train_dataloader": self._see_loader,
            "evaluation_loop": self._evaluate,
            "training_step": partial(self._step, "training_step"),
            "prediction_step": partial(self._step, "prediction_step"),
        }
        for name, wrapper in wrappers.items():
            self._patches.wrap_own(self._trainer, name, wrapper)
        self._has_run = False
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._patches.close()
        self._trainer = None  # the script keeps this object, and may want to free its model
        if not self._has_run and error is None:
            announce.insist(_UNUSED)

    @passes_on
    def _run(self, stage: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The outermost call is one run: the next may have another model."""
        if self._session:
            before, self._stage = self._stage, stage
            try:
                return method(*args, **kwargs)
            finally:
                self._stage = before
        delivery.print_waiting()
        _attach.take_over()
        self._has_run, self._stage, self._entry = True, stage, stage
        self._names: dict[int, str] = {}  # of loaders, by their datasets' ids
        self._length: int | None = None
        self._count = self._in_window = self._evaluations = self._evaluated = 0
        self._session = session = Session(self._settings, self._name_of, partial(setattr, self, "report"))
        session.indices.ahead = self._trainer.args.gradient_accumulation_steps + 2  # it fetches a whole window
        try:
            result = method(*args, **kwargs)
        except BaseException as error:
            session.close(error)
            raise
        finally:
            self._session = None
            vars(self).pop("_state", None)
        session.close(None)
        return result

    @passes_on
    def _see_loader(self, get: Callable[[], Any]) -> Any:
        loader = get()
        if self._session:
            self._names[id(getattr(loader, "dataset", None))] = "train"
            with suppress(TypeError):
                self._length = len(loader)
        return loader

    @passes_on
    def _evaluate(self, loop: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._session:
            return loop(dataloader, *args, **kwargs)
        before, self._evaluated = self._names, 0
        stage = "predict" if self._stage == "predict" else "validate"
        self._names = {id(getattr(dataloader, "dataset", None)): loader_name(stage, self._evaluations, ROOT)}
        self._evaluations += 1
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
        trainer, is_training = self._trainer, name == "training_step"
        if session.recorder is None:
            self._state = TrainerState(trainer, self._entry == "train")
            self._state.has_pending_gradients = lambda: self._in_window > 1
            session.start(self._state)
        arrival, state = session.arrivals.claim(inputs, may_guess=False), trainer.state
        self._count += 1
        call: dict[str, Any] = {
            "method": name,
            "count": self._count,
            "is_moved": arrival.on_host is not None,
            "epoch": state.epoch,
        }
        epochs, accumulate = state.epoch or 0, trainer.args.gradient_accumulation_steps
        if is_training:
            self._in_window = 1 if self._count == 1 or self._was_last else self._in_window + 1
            self._was_last, self._evaluations = trainer.accelerator.sync_gradients, 0
            epoch = math.floor(epochs) if self._length else 0
            begun = round((epochs - epoch) * self._length) if self._length else state.global_step * accumulate
            place = "train", epoch, begun + self._in_window - 1, 0
            call |= {
                "is_last": self._was_last,
                "window": getattr(trainer, "current_gradient_accumulation_steps", accumulate),
                "counts_items": [None if each is None else True for each in (*args, *kwargs.values())],
            }
            may_anchor = self._in_window == 1
        else:
            stage, self._was_last = "predict" if self._stage == "predict" else "validate", True
            place = stage, max(math.ceil(epochs) - 1, 0), self._evaluated, max(self._evaluations - 1, 0)
            self._evaluated += 1
            call |= {"args": args, "kwargs": kwargs}
            may_anchor = self._entry != "train"
        batch = inputs if arrival.on_host is None else arrival.on_host
        position = *place, state.global_step, self._state.rank
        return Noted(batch, arrival.feeds, place_at(position), call, may_anchor)
