"""Start the fresh process in which a diagnosis runs. Imports no torch."""

import os
import signal
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePath

from .._bundle.manifest import Setup

_LAUNCHER_PREFIXES = ("SLURM_", "TORCHELASTIC_", "OMPI_", "PMI_", "LSB_", "JSM_", "MASTER_")
_LAUNCHER_NAMES = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK", "CUDASAFE_ATTACH"}

REPLAY_ENVIRONMENT = {
    "CUDA_LAUNCH_BLOCKING": "1",
    "OMP_WAIT_POLICY": "PASSIVE",  # spinning threads slow trials several times over on a busy machine
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # lets a process ask whether CUDA is there and still fork
    "TORCHDYNAMO_DISABLE": "1",  # ops must be seen one by one
    "WANDB_MODE": "disabled",
}


def import_path(setup: Setup) -> list[str]:
    """Where the user's own code may be. The run's installed packages come last: they may not suit this Python."""

    def is_installed(entry: str) -> bool:
        in_packages = not {"site-packages", "dist-packages"}.isdisjoint(PurePath(entry).parts)
        return in_packages or entry.startswith(sysconfig.get_path("stdlib")) or Path(entry, "os.py").exists()

    here = [os.path.abspath(entry) for entry in sys.path]
    own = [entry for entry in setup.import_path if not is_installed(entry)]
    return list(dict.fromkeys([*own, *here, os.getcwd(), *setup.import_path]))


def run_child(module: str, scratch: Path, time_limit: float, on_line: Callable[[str], None]) -> str | None:
    """Run `python -m module` in `scratch`, passing on its lines of progress. Returns what went wrong, if anything."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in _LAUNCHER_NAMES and not name.startswith(_LAUNCHER_PREFIXES)
    }
    environment = inherited | REPLAY_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    log, timed_out = scratch / "output.log", threading.Event()
    with (
        log.open("wb") as output,
        subprocess.Popen(
            [sys.executable, "-B", "-m", module],
            cwd=scratch,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=output,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as child,
    ):

        def give_up() -> None:
            timed_out.set()
            _kill_group(child)

        timer = threading.Timer(time_limit, give_up)
        timer.start()
        try:
            for line in child.stdout or ():
                on_line(line.strip())
            status = child.wait()
        finally:
            timer.cancel()
            _kill_group(child)
    if timed_out.is_set():
        return f"it did not finish in {time_limit:.0f} s"
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
    return None if status == 0 else f"its process {describe_exit(status)}: {last_line}".removesuffix(": ")


def describe_exit(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def _kill_group(child: subprocess.Popen[str]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL) if hasattr(os, "killpg") else child.kill()
