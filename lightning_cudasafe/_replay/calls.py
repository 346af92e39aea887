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
    """Run `python -m module`, and return its latest answer, or None, and how it ended. `options` go to `run_child`."""
    (scratch / _REQUEST).write_bytes(pickle.dumps(request))
    ending = spawn.run_child(module, scratch, seconds, **options)
    file = scratch / _ANSWER
    answer = pickle.loads(file.read_bytes()) if file.exists() else None
    return answer, ending


def serve(function: Callable[[Any, Path], object]) -> NoReturn:
    """Answer the request, in the child. `function` gets the request and the scratch folder, and returns the answer."""
    spawn.take_output_for_progress()
    spawn.end_with_parent()
    scratch = Path.cwd()  # the user's code may leave it
    request = pickle.loads((scratch / _REQUEST).read_bytes())
    leave(scratch, function(request, scratch))
    os._exit(0)  # tearing torch down takes a second


def leave(scratch: Path, answer: object) -> None:
    """Write an answer. The caller gets this one, unless the child writes a later one before it ends."""
    put_file(scratch, _ANSWER, [pickle.dumps(answer)])
