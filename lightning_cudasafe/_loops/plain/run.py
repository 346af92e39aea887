"""What `watch` returns for a loop that the user writes."""

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch

from ... import _attach
from ..._data.skipping import refusal
from ..._record.place import Place
from ..._report import announce, delivery
from ..._report.report import Report
from ..._util.bugs import passes_on
from ..._util.uncompiled import hidden_from_dynamo
from .calls import Calls, Functions
from .compiled import must_be_one_graph, uncompiled_frame
from .loaded_batches import tensors_of, trace_back
from .parts import Parts
from .proxies import loader_proxy, pass_proxy
from .session import Noted, Session, Settings, warn_of_unused
from .state import PlainState, device_of
from .streams import STAGES, Stream, Streams
from .updates import Updates

T = TypeVar("T")

FORM = """
    with watch(model, optimizer) as run:
        for batch in run.batches(loader):
            loss = run.step(train_step, batch)"""
_NOTHING: Any = object()


class Run:
    """Records a loop for as long as its `with` block lasts.

    Attributes:
        report: The latest Report, or None.
    """

    def __init__(self, parts: Parts, settings: Settings) -> None:
        self.report: Report | None = None
        self._parts = parts
        self._settings = settings
        self._session: Session | None = None

    def __enter__(self) -> "Run":
        if self._session or not self._parts.models:
            raise RuntimeError(f"Each `with` block needs a call of `watch` of its own:{FORM}")
        delivery.print_waiting()  # from an earlier run of a sweep that caught its exception
        _attach.take_over()
        self._streams = Streams()
        self._stepping = threading.Lock()
        self._latest_batch: tuple[Stream, int] | None = None
        self._functions = Functions(self._parts.optimizers)
        self._calls = Calls(self._functions, self._parts.optimizers)
        self._training_steps = self._accumulated = self._batches = 0
        self._modes: list[bool] = []
        self._children: list[int] = []
        self._session = Session(
            PlainState.loop, self._settings, self._streams.name_of, partial(setattr, self, "report")
        )
        self._updates = Updates(self._parts, self._session)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        session = self._entered()
        self._session = None
        is_unused = self._batches and not self._calls.count and not session.is_over
        try:
            session.close(error)
        finally:  # the script keeps this object, and may want to free its model
            self._parts = Parts()
            for name in ("_functions", "_calls", "_updates", "_state"):
                vars(self).pop(name, None)
        if is_unused and isinstance(error, (type(None), RuntimeError, IndexError)):
            announce.insist("Nothing was recorded, because the loop never called `run.step(train_step, batch)`.")
        if error is None and self.report is None:
            unused = [name for name in self._settings.skips.names if name not in session.skipped_names]
            warn_of_unused(unused, self._streams.names)

    @hidden_from_dynamo
    def batches(self, loader: Iterable[Any], stage: str | None = None) -> Any:
        """The loader, with its batches recorded on their way to the loop.

        Args:
            loader: A DataLoader, or any iterable around one.
            stage: "train", "validate", "test" or "predict". The default is "train", or "validate" under `no_grad`.
        """
        self._entered()
        if stage is not None and stage not in STAGES:
            raise ValueError(f"stage must be one of {', '.join(map(repr, STAGES))}, got {stage!r}")
        if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
            raise TypeError(f"run.batches takes a loader, and got a {type(loader).__name__}. The form is:{FORM}")
        return loader_proxy(loader, partial(self._iterate, stage))

    @passes_on
    def step(self, function: Callable[[Any], T], batch: Any = _NOTHING, /, *more: Any, **named: Any) -> T:
        """Call `function(batch)`, and return its result. It is what a replay runs again."""
        if not callable(function) or batch is _NOTHING:
            raise TypeError(f"run.step takes the step function, not its result, and then the batch:{FORM}")
        if more or named:
            raise TypeError(
                "run.step gives the function only the batch. Put tensors into that, and bind anything else:\n"
                "    run.step(lambda batch: train_step(batch, epoch), (x, y))"
            )
        if torch.compiler.is_compiling() and must_be_one_graph():
            return function(batch)
        return self._step(function, batch)

    @uncompiled_frame
    @passes_on
    def _step(self, function: Callable[[Any], T], batch: Any) -> T:
        """Record and run a step. Under `torch.compile`, the user's function is still compiled, and ours are not."""
        session = self._begin_step(function, batch)
        if session is None:
            return function(batch)
        try:
            result = function(batch)
        except BaseException as error:
            self._end_step(session, error)
            raise
        self._end_step(session, None)
        return result

    @hidden_from_dynamo
    def _begin_step(self, function: Any, batch: Any) -> Session | None:
        """Return the session, or None if the step is not recorded.

        A step that begins during another, in any thread, counts as a part of that one.
        """
        session = self._entered()
        if session.is_over or not self._stepping.acquire(blocking=False):
            return None
        try:
            if not self._streams.names:
                self._check_loop_skips(session)
            session.begin_step(partial(self._note, session, function, batch))
        except BaseException:
            self._stepping.release()
            raise
        return session

    @hidden_from_dynamo
    def _end_step(self, session: Session, error: BaseException | None) -> None:
        try:
            session.end_step(error)
            if error is None and session.recorder and not session.is_over:
                session.recorder.safely(self._after)
        finally:
            self._stepping.release()

    def _entered(self) -> Session:
        if self._session is None:
            raise RuntimeError(f"`watch` works only inside its `with` block:{FORM}")
        return self._session

    @hidden_from_dynamo
    @passes_on
    def _iterate(self, stage: str | None, loader: Any, *, is_started: bool = False) -> Any:
        if (session := self._session) is None:
            return loader if is_started else iter(loader)
        session.indices.thread.is_own = True
        streams = self._streams
        stream = streams.begin(stage, loader)
        try:
            iterator = loader if is_started else streams.within(stream, iter, loader)
        except BaseException:
            streams.end(stream)
            raise
        return pass_proxy(iterator, partial(self._fetch, session, streams, stream), partial(streams.end, stream))

    @hidden_from_dynamo
    @passes_on
    def _fetch(self, session: Session, streams: Streams, stream: Stream, iterator: Iterator[Any]) -> Any:
        session.indices.thread.is_own = True
        fetches = session.indices.fetches
        try:
            batch = streams.within(stream, next, iterator)
        except StopIteration:
            streams.end(stream)
            raise
        if stream.batch_idx < 0:
            self._check_pass_skips(stream)
        streams.advance(stream)
        self._batches += 1
        stream.has_fed = stream.has_fed or session.indices.fetches != fetches
        if not session.is_over:
            try:
                stream.loaded_batches.appendleft(session.loaded_batches.claim(batch, may_guess=stream.has_fed))
            except Exception as error:
                session.give_up(error)
        return batch

    def _check_pass_skips(self, stream: Stream) -> None:
        for name in self._settings.skips.names:
            if (name == stream.name and stream.loader is None) or name.startswith(f"{stream.name} batch"):
                problem = (
                    "`run.batches` needs one DataLoader that is yet to start: not zipped ones, an iterator, "
                    "or Accelerate's stateful loader"
                )
                raise ValueError(refusal(name, problem))

    def _check_loop_skips(self, session: Session) -> None:
        """Refuse a skip list if the loop goes round `run.batches`. A warm-up step on a made-up batch is allowed."""
        name = "train" if torch.is_grad_enabled() else "validate"
        if name in self._settings.skips.names and session.indices.oldest() is not None:
            raise ValueError(refusal(name, "the loop must take its batches from `run.batches(loader)`"))

    def _note(self, session: Session, function: Any, batch: Any) -> Noted:
        leaves = tensors_of(batch)
        streams = self._streams.in_use
        if session.recorder is None:
            device = device_of(self._parts.root(), leaves.values())
            self._device_type = device.type
            updates = self._updates
            self._state = PlainState(self._parts, self._functions.by_number, device)
            self._state.has_pending_gradients = lambda: updates.has_pending_gradients
        call, is_new = self._calls.before(function, leaves, self._device_type)
        call |= self._updates.before(call["count"])
        self._state.count = call["count"]
        if session.recorder is None:
            session.start(self._state)
        assert session.recorder is not None
        if (modes := [model.training for model in self._parts.models.values()]) != self._modes:
            self._modes = modes
            session.recorder.read_attributes_again()
        children = [id(child) for model in self._parts.models.values() for child in model._modules.values()]
        is_rebuilt = children != self._children  # as when the loop gives the model a new head
        self._children = children
        if streams:
            stream = streams[0]
            on_host, feeds = trace_back(batch, leaves, [each.loaded_batches for each in streams])
        else:  # the loop makes its batches in some other way
            loaded_batch = session.loaded_batches.claim(batch, may_guess=True)
            stream = Stream("train" if call["has_gradients"] else "validate", 0, 0, call["count"] - 1)
            on_host = loaded_batch.on_host
            feeds = loaded_batch.feeds
        is_training = stream.stage == "train"
        self._updates.begin_step(begins_batch=(stream, stream.batch_idx) != self._latest_batch)
        self._latest_batch = stream, stream.batch_idx
        self._accumulated += is_training and self._updates.goes_on_accumulating
        global_step = self._training_steps - self._accumulated
        place = Place(
            stream.stage,
            stream.epoch,
            stream.batch_idx,
            stream.number,
            global_step,
            self._state.rank,
            function=call["function"],
        )
        self._state.is_mid_update = self._updates.is_mid_update
        may_snapshot = self._updates.may_snapshot and (is_training or not self._training_steps)
        self._training_steps += is_training
        call["is_moved"] = on_host is not None
        return Noted(batch if on_host is None else on_host, feeds, place, call, may_snapshot, is_new or is_rebuilt)

    def _after(self) -> None:
        self._calls.after()
        self._updates.after()
