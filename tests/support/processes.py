"""Run scripts and commands as a user does, each in a process of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from . import PROGRAMS, TESTS
from .rig.our_warnings import relay
from .rig.warm import COLD_PYTHON, WITH_STARTUP_CODE


def environment(**variables):
    path = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    return os.environ | loopback | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1", "COLUMNS": "80"} | variables


def run(*arguments, cwd=None, timeout=300, cold=False, **variables):
    """A Python process that can import `support`. If `cold`, it and its children do their own imports."""
    command = [COLD_PYTHON if cold else sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=timeout
    )
    relay(done.stderr)
    return done


def copy_program(name, folder, called="train.py"):
    """Put a file of programs/ where a user would have it."""
    shutil.copy(PROGRAMS / f"{name}.py", folder / called)


def run_program(name, *arguments, cwd, **variables):
    """As `train.py` in `cwd`."""
    copy_program(name, cwd)
    return run("train.py", *arguments, cwd=cwd, **variables)


def run_script(folder, source, **variables):
    """For a line or two. Anything longer goes in programs/."""
    (folder / "train.py").write_text(textwrap.dedent(source))
    return run("train.py", cwd=folder, **variables)


def cudasafe(*arguments, cwd=None, **variables):
    return run("-m", "lightning_cudasafe", *arguments, cwd=cwd, **variables)


def run_attached(*arguments, **options):
    """`cudasafe run`, for a script with no Lightning Trainer. Only its start-up code reaches that, so it is run too."""
    return cudasafe("run", *arguments, **options, **{WITH_STARTUP_CODE: "1"})


def only_report(folder):
    (file,) = folder.glob("cudasafe/*/report.json")
    return json.loads(file.read_text())


GRACE = 10  # seconds; Docker's default between SIGTERM and SIGKILL


def soon(condition, seconds=GRACE):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


def parents():
    """The parent of each living process."""
    found = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent, *_ = file.read_text().rpartition(")")[2].split()
            if state != "Z":
                found[int(file.parent.name)] = int(parent)
    return found


class Job:
    """A Python process with a process group of its own, as a scheduler starts it."""

    def __init__(self, arguments):
        with Path("job.log").open("w") as log:
            command = [COLD_PYTHON, *map(str, arguments)]
            self.process = subprocess.Popen(command, env=environment(), stdout=log, stderr=log, start_new_session=True)
        self.family = [self.process.pid]

    def wait_for(self, marker):
        soon(lambda: Path(marker).exists() or self.has_ended(), 120)
        parent_of = parents()
        for member in self.family:
            self.family += [child for child, parent in parent_of.items() if parent == member]
        assert Path(marker).exists(), self.log()

    def signal_group(self, number):
        os.killpg(self.process.pid, number)

    def has_ended(self):
        return self.process.poll() is not None

    def survivors(self):
        return sorted(parents().keys() & self.family)

    def log(self):
        return Path("job.log").read_text()


@contextmanager
def started(*arguments, until):
    """Starts a job and waits for it to make the file `until`. Its processes end with the block."""
    job = Job(arguments)
    try:
        job.wait_for(until)
        yield job
    finally:
        for process in job.survivors():
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        job.process.wait()
