"""A progress bar in the caller's process, fed by lines of JSON from the searching one."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from ..._replay.process import tell
from ..._report.announce import say
from ..._report.wording import counted

_INTERVAL = 0.1  # seconds between lines about steps


class Reporter:
    def __init__(self) -> None:
        self._last = 0.0
        self._state: dict[str, Any] = {}

    def accept_interrupts(self) -> None:
        self._send({"pid": os.getpid()})

    def task(self, task: str, trials: int, left: int | None = None, unit: str = "step") -> None:
        self._state = {"task": task, "trials": trials, "left": left, "unit": unit}
        self._send(self._state)

    def steps_left(self, left: int) -> None:
        if time.monotonic() - self._last > _INTERVAL:
            self._send(self._state | {"left": left})

    def _send(self, message: dict[str, Any]) -> None:
        self._last = time.monotonic()
        tell(json.dumps(message))


@contextmanager
def progress_bar(on_pid: Callable[[int], None]) -> Iterator[Callable[[str], None]]:
    """In a log, a line for each new task."""
    console = Console(stderr=True)
    columns = TextColumn("cudasafe: {task.description}"), BarColumn(20), TextColumn("{task.fields[detail]}")
    totals: dict[str, int] = {}
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        row = bar.add_task("starting a fresh process", total=None, detail="")

        def show(line: str) -> None:
            message = json.loads(line)
            if "pid" in message:
                return on_pid(message["pid"])
            task, left = message["task"], message["left"] or 0
            detail = f"trial {message['trials']}" + (f", {counted(left, message['unit'])} left" if left else "")
            if task not in totals and not console.is_terminal:
                say(f"{task} ({detail})..." if message["trials"] else f"{task}...")
            totals[task] = total = max(totals.get(task, 1), left)
            done = total - left if left else 0
            bar.update(row, description=task, total=total, completed=done, detail=detail if message["trials"] else "")

        yield show
