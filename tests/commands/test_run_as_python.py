"""Under `cudasafe run`, a script sees the process that `python` would have given it."""

import json
import subprocess
from pathlib import Path

import pytest
from support import copy_program, cudasafe
from support.processes import environment, soon, started
from support.rig.warm import COLD_PYTHON

RUN = ["-m", "lightning_cudasafe", "run"]
SHELL = 'trap "" HUP; exec "$@" 7< <(echo substituted) <<< typed'


def view(*arguments):
    command = ["bash", "-c", SHELL, "bash", COLD_PYTHON, *arguments]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 5, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("ours", "pythons"),
    [
        ([], ["train.py", "--recover", "--", "-m", "--help"]),
        (["--dirpath", "out"], ["-u", "-X", "dev", "-W", "error", "-O", "-m", "train", "--dirpath", "x"]),
        (["--dirpath=out", "--recover"], ["-um", "train", "-u"]),
        (["--"], ["-cimport train", "--help"]),
    ],
)
def test_the_script_sees_the_same_process(ours, pythons):
    copy_program("views_its_process", Path())
    alone = view(*pythons)
    assert "substituted\n" in alone["inherited"].values()
    assert view(*RUN, *ours, *pythons) == alone


def test_a_mistyped_option_of_ours_is_refused():
    done = cudasafe("run", "--recovre", "train.py")
    assert done.returncode == 2
    assert "--recover" in done.stderr


def test_the_script_does_not_outlive_a_command_that_is_killed():
    with started(*RUN, "-c", "import time; open('ready', 'w'); time.sleep(600)", until="ready") as job:
        assert len(job.survivors()) > 1
        job.process.kill()
        assert soon(lambda: not job.survivors())


TERMINATES_ITSELF = """
import os, signal
from support import Classifier, loader, trainer

class Terminated(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        os.kill(os.getpid(), signal.SIGTERM)

trainer("cpu").fit(Terminated(), loader())
"""


def test_a_job_whose_script_alone_gets_sigterm_has_not_finished():
    Path("train.py").write_text(TERMINATES_ITSELF)
    done = cudasafe("run", "--recover", "train.py")
    assert done.returncode == 143, done.stderr
    assert "was interrupted by SIGTERM" in done.stderr
    assert "Starting the script again" not in done.stderr
