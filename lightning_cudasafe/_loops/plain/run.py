"""What `watch` returns for a loop that the user writes."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

from ... import _attach
from ..._base.bugs import passes_on
from ..._report import announce, delivery
from ..._report.report import Report
from .arrivals import tensors_of, trace_back
from .calls import Calls
from .functions import Functions
from .parts import Parts
from .session import Noted, Session, Settings, place_at
from .state import PlainState, device_of
from .streams import STAGES, Batches, Stream, Streams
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
        self._parts, self._settings = parts, settings
        self._session: Session | None = None

    def __enter__(self) -> "Run":
        if self._session or not self._parts.models:
            raise RuntimeError(f"Each `with` block needs a call of `watch` of its own:{FORM}")
        delivery.print_waiting()  # from an earlier run of a sweep that caught its exception
        _attach.take_over()
        self._streams, self._updates = Streams(), Updates(self._parts)
        self._functions = Functions(self._parts.optimizers)
        self._calls = Calls(self._functions, self._parts.optimizers)
        self._training_steps = self._batches = 0
        self._modes: list[bool] = []
        self._children: list[int] = []
        self._session = Session(self._settings, self._streams.name_of, partial(setattr, self, "report"))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        session, self._session = self._entered(), None
        is_unused = self._batches and not self._calls.count and not session.is_over
        try:
            session.close(error)
        finally:  # the script keeps this object, and may want to free its model
            self._parts = Parts()
            for name in ("_functions", "_calls", "_updates", "_state"):
                vars(self).pop(name, None)
        if is_unused and isinstance(error, (type(None), RuntimeError, IndexError)):
            announce.insist("Nothing was recorded, because the loop never called `run.step(train_step, batch)`.")

    def batches(self, loader: Iterable[Any], stage: str | None = None) -> Batches:
        """The loader's batches, unchanged.

        Args:
            loader: A DataLoader, or any iterable around one.
            stage: "train", "validate", "test" or "predict". The default is "train", or "validate" under `no_grad`.
        """
        self._entered()
        if stage is not None and stage not in STAGES:
            raise ValueError(f"stage must be one of {', '.join(map(repr, STAGES))}, got {stage!r}")
        if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
            raise TypeError(f"run.batches takes a loader, and got a {type(loader).__name__}. The form is:{FORM}")
        return Batches(loader, partial(self._iterate, stage))

    @passes_on
    def step(self, function: Callable[[Any], T], batch: Any = _NOTHING, /, *more: Any, **named: Any) -> T:
        """Call `function(batch)`, and return its result. It is what a replay runs again."""
        session = self._entered()
        if not callable(function) or batch is _NOTHING:
            raise TypeError(f"run.step takes the step function, not its result, and then the batch:{FORM}")
        if more or named:
            raise TypeError(
                "run.step gives the function only the batch. Put tensors into that, and bind anything else:\n"
                "    run.step(lambda batch: train_step(batch, epoch), (x, y))"
            )
        result = session.step(partial(self._note, session, function, batch), partial(function, batch))
        if session.recorder and not (session.is_over or session.is_in_step):
            session.recorder.guarded(self._after)
        return result

    def _entered(self) -> Session:
        if self._session is None:
            raise RuntimeError(f"`watch` works only inside its `with` block:{FORM}")
        return self._session

    @passes_on
    def _iterate(self, stage: str | None, loader: Iterable[Any]) -> Iterator[Any]:
        if (session := self._session) is None:
            return iter(loader)
        next(batches := self._pass_over(session, stage, loader))  # now, since starting a loader draws its seed
        return batches

    @passes_on
    def _pass_over(self, session: Session, stage: str | None, loader: Iterable[Any]) -> Iterator[Any]:
        streams = self._streams
        stream, has_fed = streams.begin(stage, loader), False
        try:
            iterator = streams.within(stream, iter, loader)
            yield None
            while True:
                fetches = session.indices.fetches
                box = [streams.within(stream, next, iterator, _NOTHING)]
                if box[0] is _NOTHING:
                    return
                if stream.batch_idx < 0:
                    self._check_skipped(stream)
                streams.advance(stream)
                self._batches += 1
                has_fed = has_fed or session.indices.fetches != fetches
                if not session.is_over:
                    try:
                        stream.arrivals.appendleft(session.arrivals.claim(box[0], may_guess=has_fed))
                    except Exception as error:
                        session.give_up(error)
                yield box.pop()  # a name would keep the batch alive after the loop has let go of it
        finally:
            streams.end(stream)

    def _check_skipped(self, stream: Stream) -> None:
        names = [name for name, indices in self._settings.skips.by_loader.items() if indices]
        for name in names:
            if (name == stream.name and stream.loader is None) or name.startswith(f"{stream.name} batch"):
                raise ValueError(
                    f"Records of the loader {name!r} cannot be skipped: `run.batches` needs one DataLoader that is "
                    "yet to start: not zipped ones, an iterator, or Accelerate's stateful loader."
                )

    def _note(self, session: Session, function: Any, batch: Any) -> Noted:
        leaves, streams = tensors_of(batch), self._streams.in_use
        if session.recorder is None:
            device, updates = device_of(self._parts.root(), leaves.values()), self._updates
            self._state = PlainState(self._parts, self._functions.by_number, device)
            self._state.has_pending_gradients = lambda: updates.has_pending_gradients
        call, is_new = self._calls.before(function, leaves, self._state.device)
        call |= self._updates.before(call["count"])
        self._state.count = call["count"]
        if session.recorder is None:
            session.start(self._state)
        assert session.recorder is not None
        if (modes := [model.training for model in self._parts.models.values()]) != self._modes:
            self._modes = modes
            session.recorder.read_attributes_again()
        children = [id(child) for model in self._parts.models.values() for child in model._modules.values()]
        is_rebuilt, self._children = children != self._children, children  # as with a new head
        if streams:
            stream, (on_host, feeds) = streams[0], trace_back(batch, leaves, (each.arrivals for each in streams))
        else:  # the loop makes its batches in some other way
            arrival = session.arrivals.claim(batch, may_guess=True)
            stream = Stream("train" if call["has_gradients"] else "validate", 0, 0, call["count"] - 1)
            on_host, feeds = arrival.on_host, arrival.feeds
        position = stream.stage, stream.epoch, stream.batch_idx, stream.number, self._training_steps, self._state.rank
        is_training = stream.stage == "train"
        may_anchor = self._updates.is_at_boundary and (is_training or not self._training_steps)
        self._training_steps += is_training
        call["is_moved"] = on_host is not None
        place = place_at(position, call["function"])
        return Noted(batch if on_host is None else on_host, feeds, place, call, may_anchor, is_new or is_rebuilt)

    def _after(self) -> None:
        self._calls.after()
        self._updates.after()
