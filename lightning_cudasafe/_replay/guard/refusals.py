"""What the guard has kept the user's code from doing. An error that follows from it says nothing about the run."""

import sys
import traceback
from pathlib import PurePath
from typing import NoReturn

from ..._report.model import Source
from ..._util.bugs import passes_on
from ..._util.denials import note_denial
from ..._util.errors import Refused, frames_of, headline, users_line

# How native code words Landlock's refusal, how sqlite words ours, and what a server says if the run still has its port.
_DENIED = ("Permission denied", "readonly database", "ddress already in use")

so_far: list[str] = []  # a description of each refusal
in_imports: list[str] = []  # the refusals that left a module imported only in part


def note(action: str) -> None:
    so_far.append(f"a replay may not {action}{at_line(users_line(traceback.walk_stack(sys._getframe())))}")
    note_denial(so_far[-1])


@passes_on
def refuse(action: str) -> NoReturn:
    note(action)
    raise Refused(so_far[-1])


def refusal_behind(error: BaseException) -> str | None:
    """Describe the refusal that led to the error, if one did. A library may have raised its own in place of ours."""
    chain = [error]
    earlier = error.__cause__ or error.__context__
    while earlier and earlier not in chain:
        chain.append(earlier)
        earlier = earlier.__cause__ or earlier.__context__
    for each in chain:
        if isinstance(each, Refused):
            return str(each)
    if any(words in str(each) for each in chain for words in _DENIED):
        where = at_line(users_line(frames_of(error)))
        return f"a replay may not change your files or reach the network{where}, and it met {headline(error)}"
    return None


def at_line(line: Source | None) -> str:
    """Return " (file.py:12)" to end a message with, or nothing."""
    return f" ({PurePath(line.file).name}:{line.line})" if line else ""
