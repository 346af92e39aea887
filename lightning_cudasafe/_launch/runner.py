"""The judge's Runner in the investigating process. It deals with other processes, progress and Ctrl-C."""

import pickle
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._bundle import revive
from .._bundle.saving import put_file
from .._data.screening import Question, Reread
from .._diagnose.trials import Stopped
from .._replay.processes import TrialProcesses
from .._replay.spawn import tell
from .._replay.trial import Outcome, Replayer, Trial
from .request import QUESTION, READING, RECORDS

_POLL = 0.01  # seconds


class ProcessRunner:
    """Runs the trials of a real diagnosis, and handles SIGINT."""

    def __init__(self, processes: TrialProcesses, scratch: Path, has_dataset: bool) -> None:
        """`has_dataset` says that the process which waits for us is the one that crashed."""
        self._processes = processes
        self._scratch = scratch
        self._has_dataset = has_dataset
        self.size = processes.size
        self.is_interrupted = False
        self._is_waiting = False
        signal.signal(signal.SIGINT, self._interrupt)

    def run(self, replayer: Replayer, trial: Trial, seconds: float, purpose: str) -> Outcome:
        tell(purpose)
        try:
            self._is_waiting = True
            return self._processes.run(replayer, trial, seconds)
        finally:
            self._is_waiting = False

    def ask_the_run(self, question: Question | Reread) -> Any:
        if not self._has_dataset:
            return None
        put_file(self._scratch, QUESTION, [pickle.dumps(question)])
        tell(READING)
        while (self._scratch / QUESTION).exists():  # our parent removes it, or else ends us
            time.sleep(_POLL)
        with suppress(Exception):  # there is no answer, or its items' classes do not import here
            return revive.load(self._scratch / RECORDS)
        return None

    def _interrupt(self, *signal_arguments: object) -> None:
        """Note the interrupt. Only a wait for a trial is cut short, so that what has been found stays whole."""
        self.is_interrupted = True
        if self._is_waiting:
            self._is_waiting = False
            raise Stopped
