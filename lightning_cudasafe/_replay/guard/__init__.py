"""The guard, which keeps the user's code from the user's files, from the network and from other processes.

It has two layers. In Python, the code works on a private view of the files, and goes on as if all had worked. Under
that, Landlock refuses what native code would do. It guards against accidents, and is no sandbox for hostile code.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..._bundle.manifest import MANIFEST
from ..._util import bugs
from ..._util.patches import Patches
from . import landlock
from .audit import refuse_the_rest
from .caches import set_variable, share_caches
from .commands import keep_from_processes
from .exemptions import exempt, network, open_network, start_unguarded_thread, this_thread, unguarded
from .files import redirect_files
from .libraries import adapt_libraries
from .modules import finish_imports
from .refusals import refuse
from .replacements import Replacements
from .view import View

__all__ = ["network", "open_network", "unguarded"]

_FOR_DRIVERS = ("/dev", "/proc")  # CUDA opens its devices, shares memory and names its threads

_installed = Patches()  # never closed
_views: list[View] = []


def install(scratch: Path, bundle: Path, drivers_files: Iterable[str] = ()) -> None:
    """Guard this process and its forks for good. Only `scratch` and compilers' caches can then be written."""
    start_unguarded_thread()
    writable = _installed.enter_context(guarded(scratch))
    keep_readable(bundle)
    confine([*writable, *drivers_files])


def confine(writable: Iterable[str], *, files_only: bool = False) -> None:
    """Add Landlock under the layer in Python. `writable` are the folders that `guarded` has yielded."""
    with exempt():
        landlock.confine([*writable, *_FOR_DRIVERS], files_only=files_only)


@contextmanager
def guarded(scratch: Path) -> Iterator[list[str]]:
    """Set up only the layer in Python, which can be taken off again. Yields the folders that stay writable."""
    made = tempfile.mkdtemp(prefix="", dir=scratch)
    own = os.path.realpath(made)
    store = os.path.join(own, "view")
    temporary = os.path.join(made, "view", "tmp")  # through any link, since a socket's path must be short
    os.makedirs(temporary)
    with Replacements() as replacements:
        writable = [os.path.realpath(scratch), *share_caches(own, replacements)]
        view = View(store, writable)
        _views.append(view)
        replacements.callback(_views.remove, view)
        with exempt():
            replacements.replace(bugs, "logged", partial(_log_in, tempfile.gettempdir()))
            set_variable("TMPDIR", temporary, replacements)
            replacements.set(tempfile, "tempdir", temporary)
            replacements.set(sys, "dont_write_bytecode", True)
            for part in (redirect_files, adapt_libraries, keep_from_processes, refuse_the_rest, finish_imports):
                part(view, replacements)
            replacements.replace_aliases()
        yield writable


def keep_readable(bundle: Path) -> None:
    """Keep the bundle in the view, even if the user's code clears the output folder that holds it."""
    with exempt():
        for view in _views:
            view.pin(str((bundle / MANIFEST).resolve().parent))  # a bisect works on links to a bundle's files


def end_imports() -> None:
    """Drop what the imports wrote over the user's files.

    The run did the same imports and then went on, so the files that it left are newer.
    """
    with exempt():
        for view in _views:
            view.prefer_users_files()


@contextmanager
def undone() -> Iterator[None]:
    """Put the view back after the block, whatever this process or a fork of it has written."""
    with exempt():
        saved = [(view, view.save()) for view in _views]
    try:
        yield
    finally:
        with exempt():
            for view, state in saved:
                view.restore(state)


@contextmanager
def in_runs_folder(folder: str) -> Iterator[None]:
    """Work in the run's folder, or in an empty one if this machine does not have it."""
    with chdir(folder if os.path.isdir(folder) else tempfile.mkdtemp()):
        yield


def divert_native_code() -> None:
    """Lead native code's relative paths to an empty folder in which it can write, until the next `chdir`."""
    with exempt():
        os.chdir(tempfile.mkdtemp())


@contextmanager
def kept_alive() -> Iterator[None]:
    """Make `os._exit` and `os.abort` raise, so that a trial can go on without a hook that calls them."""
    process = os.getpid()

    @bugs.passes_on
    def end(original: Callable[..., object], *args: Any) -> None:
        if os.getpid() == process:
            refuse("end its process")
        original(*args)

    with Patches() as patches:
        patches.wrap(os, "abort", end)
        patches.wrap(os, "_exit", end)
        yield


@contextmanager
def at_prompt(folder: str) -> Iterator[None]:
    """Let what a person types at the debugger's prompt act on the real files, from `folder`."""
    with chdir(folder):
        this_thread.is_at_prompt = True
        try:
            yield
        finally:
            this_thread.is_at_prompt = False


def _log_in(folder: str, logged: Callable[[str, str], str], text: str) -> str:
    """Write a traceback of ours to `folder`, since it must outlast the scratch folder."""
    return unguarded(logged, text, folder)
