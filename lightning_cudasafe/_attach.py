"""Attach to an unedited script, through Lightning's callback entry points or else as its Python starts.

It uses only the standard library, since every Trainer imports it.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from ._util import fault_handler

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

_VARIABLE = "CUDASAFE_ATTACH"
_TERMINATED = "terminated"  # the name of an empty file among the notes
STARTUP = Path(__file__).with_name("_startup")

_is_taken_over = False
_on_take_over: list[Callable[[], None]] = []


class _Attachment(NamedTuple):
    """What a command passes to its script in the environment variable."""

    callback: str | None
    arguments: Mapping[str, object]
    options: dict[str, Any]


def environment(
    callback: str | None = None, arguments: Mapping[str, object] | None = None, **options: object
) -> dict[str, str]:
    """Return the environment variables that attach us to a script. Its ranks inherit them.

    They are CUDASAFE_ATTACH, and PYTHONPATH with one more entry.

    Args:
        callback: What each Lightning Trainer gets, as "module:name". It is called with `arguments`.
        options: What `option` returns in the script. With a `scratch` folder, it is a trial run under the guard.
    """
    path = [str(STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
    attachment = _Attachment(callback, arguments or {}, options)
    return {_VARIABLE: json.dumps(attachment), "PYTHONPATH": os.pathsep.join(path)}


def callbacks() -> list[object]:
    """Return the callbacks that a command adds to each Trainer. This is Lightning's entry point.

    Every Trainer calls it, so without the variable it does nothing and imports nothing.
    """
    callback, arguments, _ = _attached()
    return [imported(callback)(**arguments)] if callback else []


def imported(name: str) -> Any:
    """Import and return what "module:name" names."""
    module, _, attribute = name.partition(":")
    return getattr(import_module(module), attribute)


def await_other_loops() -> None:
    """Prepare to record loops other than Lightning's. It is called as each Python of the job starts.

    A real run imports nothing more until it starts CUDA, makes a Trainer or iterates a loader.
    """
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
    """Stop recording bare batches, because a loop that knows its steps has begun."""
    global _is_taken_over
    _is_taken_over = True
    while _on_take_over:
        _on_take_over.pop()()


def when_taken_over(stop: Callable[[], None]) -> None:
    """Have `take_over` call `stop`."""
    _on_take_over.append(stop)


def option(name: str) -> Any:
    """Return an option that the command has set, or None."""
    return _attached().options.get(name)


def tell_command(folder: Path, url: str | None, bundles_in: Callable[[Path], Iterable[Path]]) -> None:
    """Tell `cudasafe run` of a folder that bundles go to, and of those that it already holds."""
    with suppress(OSError, KeyError):
        note = Path(_attached().options["notes"], f"{time.time_ns()}-{os.getpid()}")
        note.write_text(json.dumps([str(folder), url, [bundle.name for bundle in bundles_in(folder)]]))


def tell_of_sigterm() -> None:
    """Tell `cudasafe run` that the script got SIGTERM.

    Lightning exits with 0 after SIGTERM, and the command does not see a signal that only the script gets.
    """
    with suppress(OSError, KeyError):
        Path(_attached().options["notes"], _TERMINATED).touch()


def was_terminated(notes: Path) -> bool:
    return (notes / _TERMINATED).exists()


def read_notes(notes: Path) -> dict[Path, tuple[str | None, list[str]]]:
    """Return each folder that `tell_command` named, with its URL and the bundles that it held at the first note."""
    texts = [note.read_text() for note in sorted(notes.iterdir(), reverse=True)]
    found = [json.loads(text) for text in texts if text]
    return {Path(folder): (url, bundles) for folder, url, bundles in found}


def _attached() -> _Attachment:
    return _Attachment(*json.loads(os.environ.get(_VARIABLE, "[null, {}, {}]")))


class _AfterImport:
    """An import hook that calls the function in `_TAPS` on each of those modules, once the module has run."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> "ModuleSpec | None":
        if name not in _TAPS:
            return None
        finders = [each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")]
        others = (each.find_spec(name, path, target) for each in finders)
        spec: Any = next(filter(None, others), None)
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_tap(module: ModuleType) -> None:
                run(module)
                _TAPS[name](module)

            spec.loader.exec_module = run_and_tap
        return spec


def _tap_torch(torch: ModuleType) -> None:
    def begin() -> None:
        _begin("script", "begin", os.getpid())

    if option("scratch"):  # a trial run leaves no bundle
        return
    if option("strict"):  # on the CPU too
        begin()
    torch.cuda._lazy_call(begin)  # there is no public way to learn that CUDA is starting


def _tap_loaders(module: ModuleType) -> None:
    def begin() -> None:
        if not (_is_taken_over or _on_take_over or sys.modules["torch.utils.data"].get_worker_info()):
            _begin("bare", "BareLoop")

    imported(f"{__package__}._data.tap:before_each_iterator")(module, begin)


def _tap_trainers(module: ModuleType) -> None:
    kind = vars(module)["Trainer"]
    build = kind.__init__

    @wraps(build)
    def __init__(self: object, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        _begin("huggingface.run", "attach", kind)

    kind.__init__ = __init__


def _begin(loop: str, name: str, *args: object) -> None:
    """Import a module of `_loops`, and call what starts its recording."""
    try:
        getattr(import_module(f"{__package__}._loops.{loop}"), name)(*args)
    except Exception as error:  # the script must run, whatever becomes of us
        take_over()
        print(f"cudasafe: Recording could not start ({error!r}). Training goes on.", file=sys.stderr)


_TAPS = {"torch": _tap_torch, "torch.utils.data.dataloader": _tap_loaders, "transformers.trainer": _tap_trainers}
