"""Start a fresh process, and show its progress. This module imports no torch."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from .._bundle.manifest import RANK_VARIABLES, Setup
from .._report.announce import progress, say
from .._util.bugs import is_installed, logged
from .._util.signals import handling

NO_LIMIT = min(1e7, threading.TIMEOUT_MAX)  # seconds; timers refuse infinity, and on Windows more than 49 days
NEEDS_GPUS = 75  # the exit status of a child whose imports fail without them

_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_HIDDEN = "CUDASAFE_HIDDEN_GPUS"  # what those held before
_LAUNCHER_PREFIXES = ("SLURM_", "TORCHELASTIC_", "OMPI_", "PMI_", "LSB_", "JSM_", "MASTER_")
_LAUNCHER_NAMES = (*RANK_VARIABLES, "CUDASAFE_ATTACH")

REPLAY_ENVIRONMENT = {
    "CUDA_LAUNCH_BLOCKING": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**20),  # or freed gradients fragment the heap, and a trial takes twice the memory
    "OMP_WAIT_POLICY": "PASSIVE",  # spinning threads slow trials several times over on a busy machine
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # lets a process ask whether CUDA is there and still fork
    "TORCHDYNAMO_DISABLE": "1",  # ops must be seen one by one
    "WANDB_MODE": "disabled",
}

_progress: TextIO | None = None


class Ending(NamedTuple):
    """How a child ended."""

    status: int
    trial_error: str | None
    is_late: bool = False


def import_path(setup: Setup) -> list[str]:
    """List the folders to import from. The run's installed packages come last: they may not suit this Python."""
    here = [os.path.abspath(entry) for entry in sys.path]
    stdlib = sysconfig.get_path("stdlib")
    own = [p for p in setup.import_path if not (is_installed(p) or p.startswith(stdlib) or Path(p, "os.py").exists())]
    return list(dict.fromkeys([*own, *here, os.getcwd(), *setup.import_path]))


def start(module: str, folder: Path, *arguments: str, gpus: bool, **options: Any) -> subprocess.Popen[str]:
    """Start `python -m module`, with pipes to its input and from its progress."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in _LAUNCHER_NAMES and not name.startswith(_LAUNCHER_PREFIXES)
    }
    environment |= REPLAY_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if "LOCAL_RANK" in os.environ:  # a launcher gave this rank its share of the cores, and the others are idle now
        environment.pop("OMP_NUM_THREADS", None)
    if not gpus:  # from the outset: once an import has started CUDA, it is too late
        visible = {name: environment[name] for name in _VISIBLE_GPUS if name in environment}
        environment |= {_HIDDEN: json.dumps(visible)} | dict.fromkeys(_VISIBLE_GPUS, "")
    elif are_gpus_hidden():
        environment = {name: value for name, value in environment.items() if name not in _VISIBLE_GPUS}
        environment |= json.loads(environment.pop(_HIDDEN))
    options |= {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8", "errors": "replace"}
    return subprocess.Popen([sys.executable, "-B", "-m", module, *arguments], cwd=folder, env=environment, **options)


def are_gpus_hidden() -> bool:
    return _HIDDEN in os.environ


def take_output_for_progress() -> None:
    """Keep a child's standard output for `tell`, and send what the user's code prints to standard error."""
    global _progress
    _progress = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)


def tell(line: str) -> None:
    """Send a line of progress to the parent."""
    print(line, file=_progress, flush=True)


def run_child(
    module: str,
    scratch: Path,
    time_limit: float,
    *,
    gpus: bool = False,
    is_interruptible: bool = False,
    on_line: Callable[[str], object] = bool,
) -> Ending:
    """Run `python -m module` in `scratch`, and show its progress. An interruptible one is sent the first Ctrl-C."""
    log = scratch / "output.log"
    deadline = time.monotonic() + time_limit
    with (
        log.open("wb") as output,
        start(module, scratch, gpus=gpus, stderr=output, start_new_session=True) as child,
        progress() as show,
        ExitStack() as undo,
    ):
        assert child.stdout
        undo.callback(_kill_group, child)
        threading.Thread(target=_end_group, args=(child, time_limit), daemon=True).start()
        for number, line in enumerate(child.stdout):
            if number == 0 and is_interruptible:  # it has set up its handler by now
                undo.enter_context(handling([signal.SIGINT], partial(_pass_on_interrupt, child, [])))
            show(line.strip())
            on_line(line.strip())
        status = child.wait()
    if status and time.monotonic() >= deadline:
        return Ending(status, f"it did not finish in {time_limit:.0f} s", is_late=True)
    if status == NEEDS_GPUS and not gpus:
        return run_child(
            module, scratch, deadline - time.monotonic(), gpus=True, is_interruptible=is_interruptible, on_line=on_line
        )
    if status == 0:
        return Ending(status, None)
    text = log.read_text(errors="replace").strip()
    last_line = text.rpartition("\n")[2]
    reason = f"its process {describe_exit(status)}: {last_line}".removesuffix(": ")
    return Ending(status, f"{reason}; {logged(text)}" if "Traceback" in text else reason)


def _pass_on_interrupt(child: subprocess.Popen[str], seen: list[int], number: int) -> None:
    if seen:
        raise KeyboardInterrupt
    seen.append(number)
    say("Stopping with the best result so far. Press Ctrl-C again to give it up.")
    child.send_signal(number)


def end_with_parent() -> None:
    """Make a child of `run_child` clean up and end when its input closes, since a killed parent cannot do that."""
    from_parent = os.dup(0)
    scratch = os.getcwd()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    kill_group = getattr(os, "killpg", None)  # before the guard replaces it

    def wait() -> None:
        os.read(from_parent, 1)
        shutil.rmtree(scratch, ignore_errors=True)
        if kill_group:
            kill_group(0, signal.SIGKILL)
        else:
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def describe_exit(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def _end_group(child: subprocess.Popen[str], time_limit: float) -> None:
    """Kill the child's group at the time limit or when the child ends: a fork of it would keep its pipe open."""
    with suppress(subprocess.TimeoutExpired):
        child.wait(time_limit)
    _kill_group(child)


def _kill_group(child: subprocess.Popen[str]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if hasattr(os, "killpg"):
            os.killpg(child.pid, signal.SIGKILL)
        else:
            child.kill()
