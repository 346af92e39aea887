"""Put the guard in place before the script's first line, and hand each loop's loaders to the command's visitor."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, Protocol

import torch

from ... import _attach
from ..._base.patches import Patches
from ..._data.indices import LoaderIndices
from ..._data.skip_list import SkipList
from ..._replay import guard

NameOf = Callable[[Any], str | None]

_for_good = Patches()
_writable: list[str] = []


class Visitor(Protocol):
    """What a command does with a loop's loaders."""

    def connect(self, patches: Patches, loop: str, name_of: NameOf, indices: LoaderIndices, skips: SkipList) -> None:
        """For as long as `patches` last. `loop` is as in a manifest."""


def begin() -> None:
    os.environ.setdefault("WANDB_MODE", "disabled")
    _writable.extend(_for_good.enter_context(guard.guarded(Path(_attach.option("scratch")))))


@cache
def confine() -> None:
    """Native code too, once it is known that Lightning will start no ranks. The driver opens its files first."""
    if torch.cuda.is_available():
        torch.cuda.init()
    guard.confine(_writable)


def end_script() -> NoReturn:
    """At once: the rest of it would only train."""
    for worker in multiprocessing.active_children():
        worker.kill()
    sys.stdout.flush()
    os._exit(0)
