"""Under `cudasafe run`, record the batches of a loop that only iterates a DataLoader. There is no step to replay."""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch import nn

from .. import _attach
from .._bundle.containers import ROOT
from .._bundle.manifest import BARE, loader_name
from .._data import tap
from .._data.datasets import column_checksums
from .._data.lengths import known_length
from .._data.skip_list import SkipList, with_the_commands
from .._data.skipping import misfit
from .._live.kernels import witnessing
from .._record.place import Place
from .._record.recent import Options
from .._util.assertions import listen_for_assertions
from .._util.bugs import passes_on
from .._util.device import Device, device_in_use
from .._util.patches import Patches
from .plain.parts import Parts
from .plain.session import Noted, Session, Settings, warn_of_unused
from .plain.state import PlainState
from .plain.streams import Stream, Streams

_TRAINERS = {"pytorch_lightning", "lightning.pytorch", "transformers.trainer"}


class BareLoop:
    """Runs a session in which each fetch ends one step and begins the next. The command diagnoses its bundle."""

    _state: PlainState

    def __init__(self) -> None:
        self._process = os.getpid()
        self._patches = Patches()
        self._streams = Streams()
        self._passes = weakref.WeakKeyDictionary[object, Stream]()
        self._steps = 0
        self._is_fetching = False
        self._names = _Names()
        self._skips = with_the_commands(SkipList())
        settings = Settings(Options(None, None, None, has_steps=False), diagnose=False, skips=self._skips)
        self._session = Session(BARE, settings, self._name_of, bool)
        tap.listen(self._patches, fetch=self._fetch)
        _attach.when_taken_over(self._give_way)
        Finalize(None, self._finish, exitpriority=100)  # unlike `atexit`, it also runs in a spawned rank

    def _name_of(self, loader: Any) -> str | None:
        name = self._names.of(loader.dataset)
        may_precede_a_trainer = not _TRAINERS.isdisjoint(sys.modules)  # as a pass for statistics does
        if may_precede_a_trainer and name in self._skips.names and misfit(self._skips, name, loader):
            return None
        return name

    @passes_on
    def _fetch(self, fetch: Callable[[], object], iterator: Any) -> object:
        is_main = threading.current_thread() is threading.main_thread() and os.getpid() == self._process
        if self._is_fetching or self._session.is_over or not is_main:
            return fetch()
        self._session.end_step()
        self._is_fetching = True
        try:
            batch = fetch()
        except StopIteration:
            if stream := self._passes.pop(iterator, None):
                self._streams.end(stream)
            self._session.indices.forget(iterator)  # or we would keep a dataset that the script has let go of
            raise
        finally:
            self._is_fetching = False
        self._session.begin_step(partial(self._note, iterator, batch))
        return batch

    def _note(self, iterator: Any, batch: object) -> Noted:
        session = self._session
        is_on_device = session.recorder is not None and self._state.device.type != "cpu"
        device = self._state.device if is_on_device else device_in_use()
        if session.recorder is None or device != self._state.device:
            self._state = PlainState(Parts({"": nn.Module()}), {}, device)
            self._state.loop = BARE
            listen_for_assertions()
            session.start(self._state)
        stream = self._passes.get(iterator)
        if stream is None:
            stream = self._passes[iterator] = self._streams.begin(None, iterator)
            stream.number = self._names.number_of(iterator._dataset)
            weakref.finalize(iterator, self._abandon, stream).atexit = False
        self._streams.advance(stream)
        place = Place(stream.stage, stream.epoch, stream.batch_idx, stream.number, self._steps, self._state.rank)
        if stream.stage == "train":
            self._steps += 1
        return Noted(batch, session.indices.of(batch), place, {})

    def _abandon(self, stream: Stream) -> None:
        """End a pass whose iterator was freed.

        An error that leaves a `for` loop frees its iterator too, and then the records must stay readable.
        """
        self._streams.end(stream)
        if not self._has_failed():
            self._session.indices.forget()

    def _has_failed(self) -> bool:
        if os.getpid() != self._process or self._session.is_over:
            return False
        with witnessing() as witness:
            if witness.has_refusal_in_step:
                return True
        device = Device(self._state.device)
        with suppress(RuntimeError):  # A dead device raises even for this question.
            if device.is_capturing():
                return False
        return device.sticky_error(patience=0) is not None

    def _give_way(self) -> None:
        self._patches.close()
        self._session.close(GeneratorExit())

    def _finish(self) -> None:
        if self._skips.count and not self._session.is_over and not hasattr(sys, "last_value"):
            unused = [name for name in self._skips.names if name not in self._session.skipped_names]
            warn_of_unused(unused, self._names.given)
        if self._session.is_over or self._session.recorder is None:
            return
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        with suppress(RuntimeError):
            self._session.close(error or Device(self._state.device).sticky_error(patience=0))


class _Names:
    """Names a loop's loaders. A stage's datasets are numbered in the order in which they first came."""

    def __init__(self) -> None:
        self.given: set[str] = set()
        self._datasets: dict[str, list[tuple[int, object, object]]] = {}  # by stage: each one's id, kind and rows

    def of(self, dataset: object) -> str:
        name = loader_name(_stage(), self.number_of(dataset), ROOT)
        self.given.add(name)
        return name

    def number_of(self, dataset: object) -> int:
        """Return the dataset's number in its stage. A dataset that is made again for each epoch keeps its number."""
        known = self._datasets.setdefault(_stage(), [])
        length = known_length(dataset)
        kind = (type(dataset), length)
        rows = column_checksums(dataset, length) if length else None
        for number, (identity, its_kind, its_rows) in enumerate(known):
            if its_kind == kind and (identity == id(dataset) or its_rows == rows):
                return number
        known.append((id(dataset), kind, rows))
        return len(known) - 1


def _stage() -> str:
    return "train" if torch.is_grad_enabled() else "validate"
