"""The process that sees the GPUs and runs the trials that need them. `Worker` talks to it.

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

import torch

from .._bundle import revive
from .._bundle.pickling import take_apart
from . import spawn
from .guard import landlock, unguarded
from .imports import Imports
from .isolation import CAN_FORK, isolated, prepare_to_fork
from .trial import Outcome, claim
from .trial_error import TrialError

_JOB = "job.safetensors"
_OUTCOME = "outcome.pickle"
_DONE = "done"
_LEAVING = "done, and leaving"  # any other line from the worker is a trial's progress
_GRACE = 2  # seconds for the worker to end a trial that is late


class Worker:
    """Sends trials to the worker process. Starts it when it is first needed, and again if it has ended."""

    def __init__(self, imports: Imports, device: str) -> None:
        self._arguments = [json.dumps(asdict(imports)), device]
        self._folder = Path.cwd()
        self._process: subprocess.Popen[str] | None = None

    def run(self, job: Callable[[], Outcome], timeout: float) -> Outcome | TrialError:
        take_apart(job, {}).write(self._folder / _JOB)
        if self._process is None:  # it sets up a guard of its own
            self._process = unguarded(spawn.start, __name__, self._folder, *self._arguments, gpus=True)
        worker = self._process
        kill = partial(unguarded, worker.kill)
        assert worker.stdin and worker.stdout
        deadline = time.time() + timeout
        timer = threading.Timer(timeout + _GRACE, kill)
        line = ""
        timer.start()
        try:
            with suppress(OSError):  # it has died, as its output will show
                print(deadline, file=worker.stdin, flush=True)
            while (line := worker.stdout.readline().strip()) not in (_DONE, _LEAVING, ""):
                spawn.tell(line)
        finally:
            timer.cancel()
            timer.join()  # this process forks too
            if line != _DONE:
                self._process = None
                kill()
                worker.wait()
        if not line:
            return TrialError.of_ending(worker.returncode, timeout if time.time() >= deadline else None)
        result: Outcome | TrialError = pickle.loads((self._folder / _OUTCOME).read_bytes())
        return result


def _drivers_files(device: str) -> set[str]:
    """Return the files that the device's driver opens for writing as it starts. The guard must allow those."""

    def start_driver() -> set[str]:
        before = landlock.open_for_writing()
        claim(device)
        return landlock.open_for_writing() - before

    found = isolated(start_driver) if landlock.version() else None
    return found if isinstance(found, set) else set()


def main(imports: Imports, device: str) -> None:
    spawn.take_output_for_progress()
    requests = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    prepare_to_fork()
    imports.load_framework(Path.cwd(), _drivers_files(device))
    load_users_code = partial(imports.load_users_code, for_cpu=False)

    def works_in_a_fork(*, after_imports: bool) -> bool:
        def claim_in_a_fork() -> object:
            if after_imports:
                load_users_code()
            return isolated(partial(claim, device))

        return CAN_FORK and isinstance(isolated(claim_in_a_fork), torch.device)

    can_fork = works_in_a_fork(after_imports=False)
    has_imported = can_fork and works_in_a_fork(after_imports=True)
    if has_imported:
        load_users_code()

    def run_job() -> Outcome:
        if not has_imported:
            load_users_code()
        return revive.load(Path(_JOB))()

    outcome_file = Path(_OUTCOME).absolute()
    for deadline in map(float, requests):
        # If it cannot fork, torch itself has started CUDA, or the device cannot be used, which the trial will say.
        outcome = isolated(run_job, deadline - time.time()) if can_fork else run_job()
        outcome_file.write_bytes(pickle.dumps(outcome))
        spawn.tell(_DONE if can_fork else _LEAVING)
        if not can_fork:
            break
    os._exit(0)  # no destructors: they abort on a dead device


if __name__ == "__main__":
    main(Imports(**json.loads(sys.argv[1])), sys.argv[2])
