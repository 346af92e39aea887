"""In the crashed process, go over its dataset for the count. The first report is saved by then.

It runs in a fork, so a record that hangs or kills its reader costs only the count.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from .._bundle.pickling import take_apart
from .._bundle.saving import put_file
from .._data.indices import Loaders
from .._data.screening import Question, Reread, Screening, in_dataset
from .._replay.isolation import CAN_FORK, isolated
from .._replay.trial_error import TrialError
from .._report.report import Report

T = TypeVar("T")

_GRACE_PERIOD = 10  # seconds past the limit, for a batch that is being read
_BRIEF = 3  # seconds; if the count takes longer, the first report is shown meanwhile


class Datasets:
    """Reads the run's datasets for the count, and shows the first report meanwhile if that takes long."""

    def __init__(self, loaders: Loaders, folder: Path, show: Callable[[Report], object]) -> None:
        self._loaders = loaders
        self._folder = folder
        self._show = show
        self._timer: threading.Timer | None = None

    def screen(self, question: Question) -> Screening | None:
        return self._in_a_fork(self._screening(question), question.seconds)

    def _items(self, question: Reread) -> list[object]:
        return [self._loaders[question.loader].dataset[at] for at in question.indices]

    def answer(self, question: Question | Reread, file: Path) -> None:
        """Answer the investigating process. Items need our own pickler, so the fork writes them to the file."""
        if isinstance(question, Reread):
            read: Callable[[], object] = partial(self._items, question)
            seconds = 0.0
        else:
            read = self._screening(question)
            seconds = question.seconds

        def write() -> None:
            put_file(file.parent, file.name, map(bytes, take_apart(read(), {}).buffers()))

        self._in_a_fork(write, seconds)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()

    def _screening(self, question: Question) -> Callable[[], Screening | None]:
        if self._timer is None:
            self._timer = threading.Timer(_BRIEF, self._show, [question.report])
            self._timer.start()
        return lambda: in_dataset(self._loaders, self._folder, question)

    def _in_a_fork(self, read: Callable[[], T], seconds: float) -> T | None:
        """Read in a fork, or return None. A record may hang or kill its reader, and a dataset may keep all it reads."""

        def in_one_thread() -> T:
            torch.set_num_threads(1)  # an OpenMP pool that has been used hangs its forks
            return read()

        if not CAN_FORK:
            return None
        with suppress(OSError):  # there may be no memory for a fork
            result = isolated(in_one_thread, seconds + _GRACE_PERIOD)
            if not isinstance(result, TrialError):
                return result
        return None
