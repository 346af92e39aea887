"""`replay` without its six seconds of imports, for tests that need many diagnoses.

It runs the product's own child process, forked from a server that has imported torch and Lightning.
"""

import multiprocessing
import os
import tempfile
from pathlib import Path

from lightning_cudasafe._bundle.bundle import read_report
from lightning_cudasafe._investigate import child, launch
from lightning_cudasafe._replay.process import REPLAY_ENVIRONMENT


def _serve(scratch):
    os.chdir(scratch)
    os.environ.update(REPLAY_ENVIRONMENT)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    child.main()


def diagnose(bundle, *, device="cpu", model=None, time_limit=120):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytorch_lightning", "torch._dynamo", "pytest"])
    with tempfile.TemporaryDirectory() as scratch:
        launch.write_request(Path(scratch), bundle, device, model, time_limit)
        process = context.Process(target=_serve, args=(scratch,))
        process.start()
        process.join()
        assert process.exitcode == 0
        return read_report(Path(scratch))
