"""The process that sees the GPUs and runs the trials that need them. `Worker` is the investigation's end of it.

CUDA does not work in a fork of a process that has started it, and any import may start it. So the worker does only
those imports that leave its forks able to use the device. Each trial does the rest for itself.
"""

import json
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from .._bundle import revive
from .._bundle.pickling import take_apart
from . import process
from .imports import Imports
from .isolation import CAN_FORK, TrialDied, isolated, prepare_to_fork
from .trial import Outcome, claim

_JOB = "job.safetensors"
_OUTCOME = "outcome.pickle"
_ANSWER = "answer: "  # then nothing, or how the trial died. Other lines are its progress
_LEAVING = "leaving"
_GRACE = 2  # seconds for the worker to end a trial that is late


class Worker:
    """Starts the process when it is first needed, and again if it has ended."""

    def __init__(self, imports: Imports, device: str) -> None:
        self._arguments = [json.dumps(asdict(imports)), device]
        self._folder = Path.cwd()
        self._process: subprocess.Popen[str] | None = None

    def run(self, job: Callable[[], Outcome], timeout: float) -> Outcome:
        take_apart(job, {}).write(self._folder / _JOB)
        self._process = worker = self._process or process.start(__name__, self._folder, *self._arguments, gpus=True)
        deadline, timer = time.time() + timeout, threading.Timer(timeout + _GRACE, worker.kill)
        timer.start()
        try:
            death = self._ask(worker, deadline)
        except BaseException:
            self._stop()
            raise
        finally:
            timer.cancel()
            timer.join()  # this process forks too
        if death:
            raise TrialDied(f"it did not finish in {timeout:.0f} s" if time.time() >= deadline else death)
        outcome: Outcome = pickle.loads((self._folder / _OUTCOME).read_bytes())
        return outcome

    def _ask(self, worker: subprocess.Popen[str], deadline: float) -> str:
        assert worker.stdin and worker.stdout
        with suppress(OSError):  # it has died, as its output will show
            print(deadline, file=worker.stdin, flush=True)
        for line in worker.stdout:
            if line.strip() == _LEAVING:
                self._stop()
                return ""
            if line.startswith(_ANSWER):
                return line.removeprefix(_ANSWER).strip()
            process.tell(line.strip())
        self._process = None
        return f"its process {process.describe_exit(worker.wait())}"

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
        self._process = None


def main(imports: Imports, device: str) -> None:
    process.take_output_for_progress()
    requests = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    prepare_to_fork()
    imports.load_framework()
    load_users_code = partial(imports.load_users_code, for_cpu=False)

    def works_in_a_fork(before: Callable[[], object] = lambda: None) -> bool:
        def attempt() -> bool:
            before()
            return isolated(lambda: claim(device) is not None)

        with suppress(TrialDied):
            return CAN_FORK and isolated(attempt)
        return False

    can_fork = works_in_a_fork()
    if has_imported := can_fork and works_in_a_fork(load_users_code):
        load_users_code()

    def run_job() -> None:
        if not has_imported:
            load_users_code()
        outcome_file = Path(_OUTCOME).absolute()
        outcome_file.write_bytes(pickle.dumps(revive.load(Path(_JOB))()))

    for deadline in map(float, requests):
        if not can_fork:  # the device is absent, busy or full, which the trial will say, or torch itself has started it
            run_job()
            process.tell(_LEAVING)
            break
        try:
            isolated(run_job, deadline - time.time())
            process.tell(_ANSWER)
        except TrialDied as death:
            process.tell(f"{_ANSWER}{death}")
    os._exit(0)  # no destructors: they abort on a dead device


if __name__ == "__main__":
    main(Imports(**json.loads(sys.argv[1])), sys.argv[2])
