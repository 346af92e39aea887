"""Put a report on its exception and in the log, and see that the screen shows it once, after the traceback."""

import atexit
import logging
import multiprocessing
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

from .announce import say
from .report import Report
from .terminal import print_report
from .wording import printable

_logger = logging.getLogger("lightning_cudasafe")
_logger.addHandler(logging.NullHandler())


class _Note(str):
    """A report's text, which knows whether a traceback has already put it on the screen."""

    was_shown = False
    is_hidden = False

    def __str__(self) -> str:
        if self.is_hidden:
            return ""
        if any(_prints(frame) for frame, _ in traceback.walk_stack(sys._getframe())):
            if self.was_shown:
                return "The report on this crash is further up."
            self.was_shown = True
        return self[:]

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (self[:],)


class _Waiting(NamedTuple):
    """A report that may still have to be printed."""

    report: Report
    note: _Note
    notes: list[str]  # the exception's `__notes__`. The exception itself would keep the run's objects alive


_waiting: list[_Waiting] = []


def deliver(report: Report, error: BaseException) -> None:
    note = _Note(f"\n{report}")
    error.add_note(note)
    _waiting.append(_Waiting(report, note, error.__notes__))
    _log(report)
    if (shell := notebook()) is not None:
        shell.events.register("post_run_cell", _after_cell)
    elif multiprocessing.parent_process() is not None:  # a child process runs neither the excepthook nor `atexit`
        print_waiting()
    else:
        _install_hooks()


def notebook() -> Any:
    """Return IPython's shell, or None if this process has none."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def print_waiting() -> None:
    while _waiting:
        waiting = _waiting.pop(0)
        if not waiting.note.was_shown:
            from rich.console import Console  # Importing it draws from `random`, so a healthy run must not.

            print_report(waiting.report, Console(stderr=True))


def _after_cell(result: object) -> None:
    """Print the waiting reports, except that of an exception that ended the cell, whose notes IPython has shown."""
    shown = getattr(getattr(result, "error_in_exec", None), "__notes__", None)
    _waiting[:] = [each for each in _waiting if each.notes is not shown]
    print_waiting()


def tell(event: str) -> None:
    """Print an event, and log it to every handler of `logging` that does not write to the screen."""
    say(event)
    with _off_screen():
        _logger.warning("%s", printable(event))


def _log(report: Report) -> None:
    """Log a report. A handler that writes to the screen gets one line instead, or the report would be there twice."""
    line = f"The crash has a report, in {printable(report.bundle)}"
    if _logger.isEnabledFor(logging.ERROR):
        for handler in _on_screen():
            handler.handle(_logger.makeRecord(_logger.name, logging.ERROR, __file__, 0, line, (), None))
    with _off_screen():
        _logger.error("%s", str(report), extra={"report": report})


def _on_screen() -> list[logging.Handler]:
    return [handler for logger in (_logger, logging.root) for handler in logger.handlers if _is_on_screen(handler)]


@contextmanager
def _off_screen() -> Iterator[None]:
    """Keep our log messages from the handlers that write to the screen, within the block."""

    def is_from_another_logger(entry: logging.LogRecord) -> bool:
        return entry.name != _logger.name

    with ExitStack() as undo:
        for handler in _on_screen():
            handler.addFilter(is_from_another_logger)
            undo.callback(handler.removeFilter, is_from_another_logger)
        yield


def _is_on_screen(handler: logging.Handler | None) -> bool:
    return _is_stderr(getattr(handler, "stream", None) or getattr(getattr(handler, "console", None), "file", None))


def _is_stderr(file: Any) -> bool:
    with suppress(AttributeError, OSError, ValueError):
        return file is sys.stderr or os.path.sameopenfile(file.fileno(), sys.stderr.fileno())
    return False


def _prints(frame: FrameType) -> bool:
    """Return whether a frame is printing a traceback to the screen."""
    function = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name
    if function == ("traceback", "print_exception"):
        return _is_stderr(frame.f_locals["file"] or sys.stderr)
    if function == ("logging", "callHandlers"):  # the first handler formats a traceback for all
        current = frame.f_locals.get("hdlr", logging.lastResort)
        return any(map(_is_on_screen, [*frame.f_locals["self"].handlers, *logging.root.handlers, current]))
    return False


@cache
def _install_hooks() -> None:
    previous = sys.excepthook

    def excepthook(*exception: Any) -> None:
        is_sentry = "sentry" in str(getattr(previous, "__module__", ""))  # it reads the notes, and then prints
        for _, note, notes in _waiting:  # the report comes last instead, in colour and at the screen's width
            note.is_hidden = True
            notes[:] = [each for each in notes if each is not note or is_sentry]
        previous(*exception)
        print_waiting()

    sys.excepthook = excepthook
    atexit.register(print_waiting)  # for an exception that the script catches
