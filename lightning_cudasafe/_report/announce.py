"""Speak to the user of a training process: warnings, and the report as the last thing on the screen."""

import atexit
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from rich.console import Console
from rich.text import Text

from .report import Report
from .terminal import print_report
from .wording import printable

_waiting: list[Report] = []


def say(message: str) -> None:
    print(f"cudasafe: {printable(message)}", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    try:
        warnings.warn(f"cudasafe: {printable(message)}", stacklevel=2)
    except Warning:  # -W error must not let us stop training
        say(message)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """One changing line on a terminal. In a log, a line for each new kind of trial."""
    console, seen = Console(stderr=True), set()

    def log(line: str) -> None:
        if (kind := line.partition(" (")[0]) not in seen:
            seen.add(kind)
            say(f"{kind}...")

    if not console.is_terminal:
        yield log
        return
    with console.status("cudasafe: starting a fresh process") as status:
        yield lambda line: status.update(Text(f"cudasafe: {printable(line)}"))


def print_after_traceback(report: Report) -> None:
    _waiting.append(report)
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if shell is not None:
        shell.events.register("post_run_cell", print_waiting)
    elif multiprocessing.parent_process() is not None:  # a spawned rank runs neither hook
        print_waiting()
    else:
        _install_hooks()


def print_waiting(*_: object) -> None:
    while _waiting:
        print_report(_waiting.pop(0), Console(stderr=True))


@cache
def _install_hooks() -> None:
    previous = sys.excepthook

    def excepthook(*exception: Any) -> None:
        previous(*exception)
        print_waiting()

    sys.excepthook = excepthook
    atexit.register(print_waiting)  # for an exception that the script catches
