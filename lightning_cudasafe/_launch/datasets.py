"""In the crashed process, go over its dataset for the count. The first report is saved by then."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from .._bundle.manifest import BundleError, read_manifest
from .._bundle.pickling import take_apart
from .._bundle.seal import put_file
from .._capture.indices import Loaders
from .._data.suspects import Question, Suspects, in_dataset
from .._replay.isolation import isolated
from .._replay.trouble import Trouble
from .._report.report import Report

T = TypeVar("T")

_PATIENCE = 10  # seconds past the limit, for a batch that is being read
_BRIEF = 3  # seconds; if the count takes longer, the report does not wait for it


class Datasets:
    """Owns the loaders until the count is done, and the timer that shows the first report meanwhile."""

    def __init__(self, loaders: Loaders, folder: Path, show: Callable[[Report], object]) -> None:
        self._loaders, self._folder, self._show = loaders, folder, show
        self._timer: threading.Timer | None = None

    def find(self, question: Question) -> Suspects | None:
        return self._in_a_fork(question, lambda suspects: suspects)

    def write(self, question: Question, file: Path) -> None:
        """With their items, for the investigating process."""
        self._in_a_fork(
            question, lambda each: put_file(file.parent, file.name, map(bytes, take_apart(each, {}).buffers()))
        )

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()

    def _in_a_fork(self, question: Question, then: Callable[[Suspects], T]) -> T | None:
        """A record may hang or kill its reader, and a dataset may keep all that it has read."""
        assert question.report.culprit is not None
        try:
            loader = self._loaders[read_manifest(self._folder).feed_of(question.report.culprit).loader]
        except (KeyError, BundleError):
            return None
        if self._timer is None:
            self._timer = threading.Timer(_BRIEF, self._show, [question.report])
            self._timer.start()

        def read() -> T:
            torch.set_num_threads(1)  # an OpenMP pool that has been used hangs its forks
            return then(in_dataset(loader, self._folder, question))

        try:
            result = isolated(read, question.seconds + _PATIENCE)
        except OSError:  # there is no memory for a fork
            return None
        return None if isinstance(result, Trouble) else result
