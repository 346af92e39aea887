"""The recorder that all loops share. A loop tells it what happens, and it puts that into a store.

It queues an event after each step, and polls it without blocking. It waits for the device only at the first step, the
first training step, the first call of each step function, and the end of the run.
"""

import itertools
import math
import multiprocessing
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_map_only

from .._bundle.manifest import Cause, Feed
from .._bundle.pending import TooManyBundles
from .._bundle.step_file import Moment
from .._data.indices import LoaderIndices, Loaders
from .._report import announce, delivery
from .._util import errors
from .._util.device import Device
from .._util.patches import Patches
from .._util.rng import StateReader
from .._util.signals import Terminated, unwinding
from . import crash
from .loop import LoopState
from .place import Place, StepStart
from .ring_buffer.index import FORWARD, TRANSFER
from .run_state.attributes import AttributeWatch

_PROBE_PATIENCE = 10  # seconds
_RESTART = "The GPU cannot be used again in this process: restart the kernel before you run anything else on it."


class Store(Protocol):
    """Where steps and snapshots are kept: the recent ones in memory, or for a bisect a whole epoch on disk."""

    @property
    def quiet_until(self) -> float:
        """No snapshot falls due before this time, as `time.monotonic` gives it."""

    @property
    def phase(self) -> str: ...

    def enter(self, phase: int) -> None:
        """Note that the step has reached one of the PHASES."""

    def poll(self, has_ended: bool = False) -> None:
        """Check on the earlier steps, and raise the device's error or NonfiniteLoss.

        It is called between steps, and once more with `has_ended` when the loop is over and the device is idle.
        """

    def add(self, start: StepStart, batch: Any, moment: Moment, may_snapshot: bool, may_defer: bool) -> None: ...

    def demand_snapshot(self) -> None:
        """Take a snapshot before the next step, because the earlier ones could not replay it."""

    def amend(self, start: StepStart, batch: Any, moment: Moment) -> None:
        """Replace the latest step's batch, while the step is under way."""

    def begin_backward(self, loss: torch.Tensor) -> None: ...

    def note_loop_event(self, loop_event: str) -> None:
        """Note that the loop is about to run the hooks for one of the LOOP_EVENTS."""

    def end_step(self) -> None: ...

    def save_bundle(self, cause: Cause, error: Exception, indices: LoaderIndices) -> Path | None:
        """Save a crash, and return its folder. Returns None if this crash gets no bundle."""

    def abandon(self, reason: str) -> None:
        """Report that recording has failed. The store has already been closed."""

    def close(self) -> None: ...


class Recorder:
    """Numbers a loop's steps, gives them to a store with their indices and random states, and handles a crash.

    A failure of ours stops the recording, never the training.
    """

    def __init__(
        self,
        loop: LoopState,
        open_store: Callable[[], Store],
        on_bundle: Callable[[Path, Exception, Loaders], None],
        indices: LoaderIndices | None = None,
    ) -> None:
        self.taps = Patches()  # undone on closing
        self.may_defer = False  # the step will not write to its host tensors, so a thread may copy them
        self._loop = loop
        self._open_store = open_store
        self._on_bundle = on_bundle
        self._device = Device(loop.device)
        self.indices = indices or LoaderIndices()
        self._rng = StateReader(loop.device)
        self._store: Store | None = None
        self._is_running = False
        self._latest: StepStart | None = None
        self._part_of_run: object = None  # the latest step's stage, epoch and loader

    def run(self, loop: Callable[[], Any]) -> Any:
        """Record a loop. Each outermost loop gets a new store, since a tuner resets the weights in between."""
        if self._is_running:
            return loop()
        with self.running():
            return loop()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._is_running = True
        try:
            self.safely(self._begin)
            yield
            self._device.wait()  # or a fault in the last steps would surface in teardown
            if self._store:
                self.safely(self._store.poll, True)
        except BaseException as error:
            self._handle(error)
            raise
        finally:
            self._is_running = False
            self.stop()

    @property
    def feeds(self) -> list[list[int] | None]:
        """The dataset indices of the latest step, from each of its loaders."""
        return [feed.indices for feed in self._latest.feeds] if self._latest else []

    def watch_loader(self, loader: Any, in_use: list[Any]) -> None:
        self.safely(self.indices.watch, loader, in_use)

    def read_attributes_again(self) -> None:
        """Read the module's attributes at the next step. Otherwise that waits for a new stage, epoch or loader."""
        self._part_of_run = None

    def demand_snapshot(self) -> None:
        if self._store:
            self._store.demand_snapshot()

    def begin_step(
        self,
        batch: Any,
        place: Place,
        may_snapshot: bool,
        fetches: int | None = None,
        feeds: list[Feed] | None = None,
        call: bytes = b"",
        phase: int = TRANSFER,
    ) -> None:
        """Record the step that is about to run.

        Args:
            batch: As the loader gave it.
            may_snapshot: No gradients are pending, and the module is in the mode that later steps need.
            feeds: Given by a loop that knows them better than the loaders do.
            call: A pickle of the loop's own, which its StepRunner gets in a replay.
            phase: The one of the PHASES in which the step begins.
        """
        if (store := self._store) is None:
            return
        try:
            store.poll()
            indices = self.indices
            part_of_run = place.stage, place.epoch, place.dataloader_idx
            if part_of_run != self._part_of_run:
                self._part_of_run = part_of_run
                self._attributes = pickle.dumps(self._attribute_watch.read())
            self._latest = StepStart(next(self._serials), place, indices.of(batch) if feeds is None else feeds, fetches)
            self._moment = self._rng.read(), self._attributes + call
            store.add(self._latest, batch, self._moment, may_snapshot and indices.has_noted_states, self.may_defer)
            indices.has_noted_states = True
            indices.quiet_until = store.quiet_until
            store.enter(phase)
        except Exception as error:
            self._give_up(error)

    def begin_fetching_step(self, place: Place, may_snapshot: bool) -> None:
        """Begin a step that fetches its own batches, each of which then goes to `add_fetched`."""
        self._fetched: list[Any] = []
        self.begin_step([], place, may_snapshot, fetches=0, phase=FORWARD)

    def add_fetched(self, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        if self._store:
            self.safely(self._amend, self._store, batch, batch_idx, dataloader_idx)

    def enter(self, phase: int) -> None:
        if self._store:
            self._store.enter(phase)

    def begin_backward(self, loss: torch.Tensor) -> None:
        if self._store:
            self.safely(self._store.begin_backward, loss)

    def loop_event(self, loop_event: str) -> None:
        if self._store:
            self.safely(self._store.note_loop_event, loop_event)

    def end_step(self) -> None:
        if self._store:
            self.safely(self._store.end_step)

    def close(self) -> None:
        self.stop()
        self.taps.close()
        self.indices.close()

    def _begin(self) -> None:
        self._serials = itertools.count()
        self._attribute_watch = AttributeWatch(self._loop.module)
        self._latest = self._part_of_run = None
        self._store = self._open_store()

    def _amend(self, store: Store, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        assert self._latest is not None
        place = self._latest.place
        earlier = self._latest.feeds
        feeds = self.indices.of(batch)
        # The step may change the batch before it fetches again.
        self._fetched.append(tree_map_only(torch.Tensor, torch.Tensor.clone, batch))
        count = len(self._fetched)
        if count == 1:
            place = place._replace(batch_idx=batch_idx, dataloader_idx=dataloader_idx)
            self._moment = self._rng.read(), self._attributes  # fetching may draw, and a replay does not fetch
        else:  # the step's batch is now a list of them
            if count == 2:
                earlier = [feed.as_part("batch[0]") for feed in earlier]
            feeds = earlier + [feed.as_part(f"batch[{count - 1}]") for feed in feeds]
        self._latest = self._latest._replace(place=place, feeds=feeds, fetches=count)
        store.amend(self._latest, self._fetched if count > 1 else self._fetched[0], self._moment)

    def safely(self, action: Callable[..., object], *args: Any) -> None:
        """Call a function of ours. If it fails, the recording ends and the run goes on."""
        try:
            action(*args)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        is_workers = "DataLoader worker" in str(error)  # raised by a signal handler
        if isinstance(error, crash.NonfiniteLoss) or is_workers or self._device.sticky_error(patience=0):
            raise error
        store = self._store
        self.stop()
        (store.abandon if store else warn_of_stopping)(errors.explained(error))

    def stop(self) -> None:
        """Close the store, so that nothing more is recorded in this run."""
        store = self._store
        self._store = None
        self.indices.quiet_until = -math.inf
        if store:
            store.close()

    def _handle(self, error: BaseException) -> None:
        """Capture a crash without raising anything of ours. Problems are printed, as scripts often silence warnings."""
        self._folder: Path | None = None
        try:
            with unwinding(passes_on=False):
                self._capture(error)
        except TooManyBundles as refusal:
            announce.say(str(refusal))
        except Exception as ours:
            lost = (
                "The crash is saved, but it could not be diagnosed"
                if self._folder
                else "This crash could not be captured"
            )
            announce.insist(f"{lost} ({errors.explained(ours)}).")
        except (Terminated, KeyboardInterrupt) as ending:
            announce.say("Interrupted. A bundle that was saved can still be replayed.")
            if isinstance(ending, Terminated):
                self._loop.pass_on_sigterm()

    def _capture(self, error: BaseException) -> None:
        sticky = self._device.sticky_error(patience=0 if crash.is_unrelated(error) else _PROBE_PATIENCE)
        if sticky:
            errors.leak(self, self._store, error)  # the traceback's frames may hold the user's pinned batches
            self._loop.protect_teardown()
            if delivery.notebook() is not None and multiprocessing.parent_process() is None:
                error.add_note(_RESTART)
        if sticky and self._store and not self._latest:
            where = " in the loader's own work on the device" if crash.is_in_loader(error) else ""
            announce.say(
                f"{errors.headline(error)}. It came{where} before the first step, so there is nothing to replay."
            )
        if self._store and self._latest and isinstance(error, Exception):
            cause = crash.cause_of(error, sticky, self._store.phase, self._latest.place.step)
            self._folder = self._store.save_bundle(cause, error, self.indices)
            if self._folder:
                if _RESTART in getattr(error, "__notes__", ()):  # for a cell that catches it
                    announce.say(_RESTART)
                loaders = self.indices.loaders()
                self.close()  # the replay needs the memory
                self._on_bundle(self._folder, error, loaders)


def warn_of_stopping(reason: str) -> None:
    announce.insist(f"Recording has stopped, and a crash will leave no bundle ({reason}). Training goes on.")
