"""Call a function in a fresh process. The request and the answer are pickles in its scratch folder."""

import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from .._bundle.saving import put_file
from . import spawn

_REQUEST = "request.pickle"
_ANSWER = "answer.pickle"


def call(module: str, scratch: Path, request: object, seconds: float, **options: Any) -> tuple[Any, spawn.Ending]:
    """The latest answer of `python -m module`, or None, and how that ended. `options` are those of `run_child`."""
    (scratch / _REQUEST).write_bytes(pickle.dumps(request))
    ending = spawn.run_child(module, scratch, seconds, **options)
    return pickle.loads((scratch / _ANSWER).read_bytes()) if (scratch / _ANSWER).exists() else None, ending


def serve(function: Callable[[Any, Path], object]) -> NoReturn:
    """In that module. `function` gets the request and the scratch folder, and returns the answer."""
    spawn.take_output_for_progress()
    spawn.end_with_parent()
    scratch = Path.cwd()  # the user's code may leave it
    leave(scratch, function(pickle.loads((scratch / _REQUEST).read_bytes()), scratch))
    os._exit(0)  # tearing torch down takes a second


def leave(scratch: Path, answer: object) -> None:
    """It stands if the process ends before it has left a better one."""
    put_file(scratch, _ANSWER, [pickle.dumps(answer)])
