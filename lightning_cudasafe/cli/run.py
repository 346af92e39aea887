import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from .. import _attach
from .._bundle.manifest import REPORT, BundleError
from .._bundle.seal import bundles_in
from .._investigate import launch
from .._report.announce import say
from .._report.terminal import print_report

CONTEXT = {"allow_interspersed_args": False, "ignore_unknown_options": True}  # the rest of the line is the script's

_FORWARDED = ("SIGTERM", "SIGUSR1", "SIGHUP")  # how schedulers preempt and requeue


def run(
    script: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...", show_default=False)],
    module: Annotated[bool, typer.Option("-m", help="SCRIPT is a module, as for python -m.")] = False,
    dirpath: Annotated[Path | None, typer.Option(help="Where bundles go.", show_default=False)] = None,
) -> None:
    """Run an unmodified script with CudaSafeCallback on its Trainers. Exits as the script does."""
    with tempfile.TemporaryDirectory(prefix="cudasafe-") as notes:
        attached = _attach.environment(
            "lightning_cudasafe.callback:_AttachedCallback", notes=notes, dirpath=dirpath and str(dirpath.absolute())
        )
        status = _wait_for([sys.executable, *["-m"] * module, *script], attached)
        watched = _attach.read_notes(Path(notes))
    if not watched and status == 0:
        say("The script ran no Lightning Trainer, so nothing was recorded.")
    for folder, before in watched.items():
        for bundle in bundles_in(folder):
            if bundle.name not in before and not (bundle / REPORT).exists():
                _diagnose(bundle)
    raise typer.Exit(status if status >= 0 else 128 - status)


def _wait_for(command: list[str], variables: dict[str, str]) -> int:
    with subprocess.Popen(command, env=os.environ | variables) as child:
        numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
        before = {number: signal.signal(number, lambda sent, _: child.send_signal(sent)) for number in numbers}
        before[signal.SIGINT] = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends the script its own
        status = child.wait()
    for number, handler in before.items():
        signal.signal(number, handler)
    return status


def _diagnose(bundle: Path) -> None:
    """The process aborted, or was told not to diagnose. Either way the device is free now."""
    try:
        print_report(launch.replay(bundle), Console(stderr=True))
    except BundleError as error:
        say(str(error))
