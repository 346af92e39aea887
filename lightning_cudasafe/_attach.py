"""Get into an unmodified script: through Lightning's callback entry points, or else as its Python starts.

Standard library only, since every Trainer imports it.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from importlib import import_module
from pathlib import Path
from typing import Any

from ._util import fault_handler

_VARIABLE = "CUDASAFE_ATTACH"
_TERMINATED = "terminated"  # an empty note
STARTUP = Path(__file__).with_name("_startup")

_is_taken_over = False
_giving_way: list[Callable[[], None]] = []


def environment(callback: str | None = None, arguments: dict[str, Any] | None = None, **options: Any) -> dict[str, str]:
    """Variables for a script, which its ranks inherit.

    Args:
        callback: What each Lightning Trainer gets, as "module:name". It is called with `arguments`.
        options: For `option`. With a `scratch` folder, it is a trial run under the guard.
    """
    path = [str(STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {_VARIABLE: json.dumps([callback, arguments or {}, options]), "PYTHONPATH": os.pathsep.join(path)}


def callbacks() -> list[Any]:
    """The entry point. Every Trainer calls it, so without the variable it does nothing and imports nothing."""
    callback, arguments, _ = _attached()
    return [imported(callback)(**arguments)] if callback else []


def imported(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(import_module(module), attribute)


def await_other_loops() -> None:
    """As a Python starts. A real run imports nothing until it starts CUDA, makes a Trainer or iterates a loader."""
    if _VARIABLE not in os.environ:
        return
    sys.meta_path.insert(0, _AfterImport())
    if not option("scratch"):
        fault_handler.follow_settings()
        return
    try:
        imported(f"{__package__}._loops.trial_run.start:begin")()
    except Exception as error:  # without the guard, the script would change the user's files
        print(f"cudasafe: The script was not run, because it could not be guarded ({error!r}).", file=sys.stderr)
        os._exit(2)


def take_over() -> None:
    """A loop that knows its steps has begun, so mere batches are no longer recorded."""
    global _is_taken_over
    _is_taken_over = True
    while _giving_way:
        _giving_way.pop()()


def when_taken_over(give_way: Callable[[], None]) -> None:
    _giving_way.append(give_way)


def option(name: str) -> Any:
    """One of those that the command has set."""
    return _attached()[2].get(name)


def tell_command(folder: Path, url: str | None, bundles_in: Callable[[Path], Iterable[Path]]) -> None:
    """Tell `cudasafe run` of a folder that bundles go to, and of those that it already holds."""
    with suppress(OSError, KeyError):
        note = Path(_attached()[2]["notes"], f"{time.time_ns()}-{os.getpid()}")
        note.write_text(json.dumps([str(folder), url, [bundle.name for bundle in bundles_in(folder)]]))


def tell_of_sigterm() -> None:
    """Lightning exits with 0 after SIGTERM, and the command does not see a signal that only the script gets."""
    with suppress(OSError, KeyError):
        Path(_attached()[2]["notes"], _TERMINATED).touch()


def was_terminated(notes: Path) -> bool:
    return (notes / _TERMINATED).exists()


def read_notes(notes: Path) -> dict[Path, tuple[str | None, list[str]]]:
    """The earliest note on each folder counts."""
    found = [json.loads(text) for note in sorted(notes.iterdir(), reverse=True) if (text := note.read_text())]
    return {Path(folder): (url, bundles) for folder, url, bundles in found}


def _attached() -> list[Any]:
    return list(json.loads(os.environ.get(_VARIABLE, "[null, {}, {}]")))


class _AfterImport:
    """A finder that finds nothing itself. It changes a few modules once they have been run."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _TAPS:
            return None
        finders = [each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")]
        others = (each.find_spec(name, path, target) for each in finders)
        spec: Any = next(filter(None, others), None)
        if spec is not None:
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (run(module), _TAPS[name](module))
        return spec


def _tap_torch(torch: Any) -> None:
    def begin() -> None:
        _begin("script", "begin", os.getpid())

    if option("scratch"):  # a trial run leaves no bundle
        return
    if option("strict"):  # on the CPU too
        begin()
    torch.cuda._lazy_call(begin)  # there is no public way to learn that CUDA is starting


def _tap_loaders(module: Any) -> None:
    def begin() -> None:
        if not (_is_taken_over or _giving_way or sys.modules["torch.utils.data"].get_worker_info()):
            _begin("bare", "BareLoop")

    imported(f"{__package__}._data.tap:before_each_iterator")(module, begin)


def _tap_trainers(module: Any) -> None:
    kind = vars(module)["Trainer"]
    build = kind.__init__

    @wraps(build)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        _begin("huggingface.run", "attach", self)

    kind.__init__ = __init__


def _begin(loop: str, name: str, *args: Any) -> None:
    try:
        getattr(import_module(f"{__package__}._loops.{loop}"), name)(*args)
    except Exception as error:  # the script must run, whatever becomes of us
        take_over()
        print(f"cudasafe: Recording could not start ({error!r}). Training goes on.", file=sys.stderr)


_TAPS = {"torch": _tap_torch, "torch.utils.data.dataloader": _tap_loaders, "transformers.trainer": _tap_trainers}
