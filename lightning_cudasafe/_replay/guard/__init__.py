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
    """For the rest of this process's life, and for its forks. Only `scratch` and compilers' caches can be written."""
    start_unguarded_thread()
    writable = _installed.enter_context(guarded(scratch))
    keep_readable(bundle)
    confine([*writable, *drivers_files])


def confine(writable: Iterable[str], *, files_only: bool = False) -> None:
    """Add Landlock to the layer in Python. `writable` are the folders that that has given."""
    with exempt():
        landlock.confine([*writable, *_FOR_DRIVERS], files_only=files_only)


@contextmanager
def guarded(scratch: Path) -> Iterator[list[str]]:
    """Only the layer in Python, which can be taken off again. Gives the folders that stay writable."""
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
    """The user's code may clear the output folder that holds it."""
    with exempt():
        for view in _views:
            view.pin(str((bundle / MANIFEST).resolve().parent))  # a bisect works on links to a bundle's files


def end_imports() -> None:
    """The run did the same imports and then went on, so the files that it left are newer than what these wrote."""
    with exempt():
        for view in _views:
            view.prefer_users_files()


@contextmanager
def undone() -> Iterator[None]:
    """Afterwards the view is as it was, whatever this process or a fork of it has written."""
    with exempt():
        snapshots = [(view, view.snapshot()) for view in _views]
    try:
        yield
    finally:
        with exempt():
            for view, snapshot in snapshots:
                view.restore(snapshot)


@contextmanager
def in_runs_folder(folder: str) -> Iterator[None]:
    """On another machine, an empty one stands in for it."""
    with chdir(folder if os.path.isdir(folder) else tempfile.mkdtemp()):
        yield


def divert_native_code() -> None:
    """Until the next `chdir`, relative paths lead native code to an empty folder, in which it can write."""
    with exempt():
        os.chdir(tempfile.mkdtemp())


@contextmanager
def kept_alive() -> Iterator[None]:
    """A hook that would end the process raises instead, so that the trial can go on without it."""
    process = os.getpid()

    @bugs.passes_on
    def end(original: Callable[..., Any], *args: Any) -> None:
        if os.getpid() == process:
            refuse("end its process")
        original(*args)

    with Patches() as patches:
        patches.wrap(os, "abort", end)
        patches.wrap(os, "_exit", end)
        yield


@contextmanager
def at_prompt(folder: str) -> Iterator[None]:
    """What a person types is meant, so it acts on the real files, from `folder`."""
    with chdir(folder):
        this_thread.is_at_prompt = True
        try:
            yield
        finally:
            this_thread.is_at_prompt = False


def _log_in(folder: str, logged: Callable[[str, str], str], text: str) -> str:
    """A traceback of ours must outlast the scratch folder."""
    return unguarded(logged, text, folder)
