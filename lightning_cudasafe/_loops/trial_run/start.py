"""Put the guard in place before the script's first line, and hand each loop's loaders to the command's visitor."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from ... import _attach
from ..._data import tap
from ..._data.indices import LoaderIndices
from ..._data.skip_list import SkipList
from ..._replay import guard
from ..._util.bugs import passes_on
from ..._util.patches import Patches

NameOf = Callable[[DataLoader], str | None]  # a loader's name in skip lists, if it has one

_permanent = Patches()
_writable: list[str] = []


class Visitor(Protocol):
    """What a command does with a loop's loaders."""

    def connect(self, patches: Patches, loop: str, name_of: NameOf, indices: LoaderIndices, skips: SkipList) -> None:
        """Visit the loop's loaders for as long as `patches` last. `loop` is as in a manifest."""


def begin() -> None:
    os.environ.setdefault("WANDB_MODE", "disabled")
    _writable.extend(_permanent.enter_context(guard.guarded(Path(_attach.option("scratch")))))
    guard.network.is_open = True  # A script may download its model, and stream its data.
    register_optimizer_step_pre_hook(close_network)
    tap.listen(_permanent, start=_loading, restart=_loading, fetch=_loading)


def close_network(*arguments: object) -> None:
    """Close the network once set-up is over, when it could only log or upload what a trial has made."""
    guard.network.is_open = False


@passes_on
def _loading(load: Callable[..., Any], iterator: object, *args: Any, **kwargs: Any) -> Any:
    with guard.open_network():
        return load(*args, **kwargs)


@cache
def confine() -> None:
    """Confine native code too. Call this once it is known that Lightning will start no ranks."""
    if torch.cuda.is_available():
        torch.cuda.init()  # the driver must open its files first
    guard.confine(_writable, files_only=True)  # It must still load its data, and end the workers that it has started.


def end_script() -> NoReturn:
    """End the script at once, since the rest of it would only train."""
    for worker in multiprocessing.active_children():
        worker.kill()
    sys.stdout.flush()
    os._exit(0)
