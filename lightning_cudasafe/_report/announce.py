"""Print messages, warnings and progress for the user of a training process.

Importing rich draws from Python's `random`, so only the functions that a healthy run never calls import it.
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from .wording import printable

_REDRAW = 0.2  # seconds


def say(message: str) -> None:
    with suppress(OSError, ValueError):  # the log's disk may be full, or its reader gone
        print(f"cudasafe: {printable(message)}", file=sys.stderr, flush=True)


def insist(message: str) -> None:
    """Warn, or print the message if the script has silenced all warnings."""
    general = (
        action
        for action, text, kind, module, _ in warnings.filters
        if not (text or module) and issubclass(UserWarning, kind)
    )
    if next(general, None) == "ignore":
        say(message)
    else:
        warn(message)


def warn(message: str) -> None:
    try:
        warnings.warn(f"cudasafe: {printable(message)}", stacklevel=2)
    except Warning:  # -W error must not let us stop training
        say(message)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Give a function that shows progress: as one changing line on a terminal, or a line for each kind of trial."""
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True)
    seen = set()

    def log(line: str) -> None:
        kind = line.partition(" (")[0]
        if kind not in seen:
            seen.add(kind)
            say(f"{kind}...")

    if not console.is_terminal:
        yield log
        return
    with console.status("cudasafe: starting a fresh process") as status:
        yield lambda line: status.update(Text(f"cudasafe: {printable(line)}"))


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Give a function that advances a progress bar by a count. A log gets only the bar's last state.

    The bar has no thread, because a loader may fork its workers meanwhile.
    """
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    text = TextColumn("cudasafe: {task.description}", markup=False)
    bar = Progress(
        text,
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
    )
    task = bar.add_task(printable(title), total=total)
    done = 0
    due = 0.0

    def advance(count: int) -> None:
        nonlocal done, due
        done += count
        now = time.monotonic()
        if now >= due:
            bar.update(task, completed=min(done, total), refresh=True)
            due = now + _REDRAW

    with bar:
        yield advance
        bar.update(task, completed=min(done, total))
