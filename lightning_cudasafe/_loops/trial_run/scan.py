"""`cudasafe scan` in a loop without Lightning: scan each loader as it starts, and let the loop have one batch of it."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from torch.utils.data import DataLoader

from ... import _attach
from ..._data import tap
from ..._data.chosen import is_our_copy
from ..._data.indices import LoaderIndices
from ..._data.skip_list import SkipList
from ..._live.kernels import forgiving
from ..._recover.scanner import scanner
from ..._util.bugs import passes_on
from ..._util.patches import Patches
from .start import NameOf, close_network, confine, end_script

_MOST_PASSES = 20  # in a row without a new loader, after which the script is ended


class ScanVisitor:
    """Scans each loader as it starts. The loop must run on, since that is the only way to meet its other loaders."""

    def __init__(self) -> None:
        self._scanner = scanner(**_attach.option("scan"))
        self._fetched = weakref.WeakKeyDictionary[object, int]()  # batches, by iterator
        self._repeated_passes = 0

    def connect(self, patches: Patches, loop: str, name_of: NameOf, indices: LoaderIndices, skips: SkipList) -> None:
        if loop != self._scanner.loop:  # such as a pass for statistics, before the Trainer
            return

        @passes_on
        def start(method: Callable[..., None], iterator: object, loader: DataLoader, *args: Any, **kwargs: Any) -> None:
            is_new_pass = not (tap.is_part_of_start(args, kwargs) or is_our_copy(loader))
            name = name_of(loader) if is_new_pass else None
            if name:
                self._begin_pass(name, loader, skips)
                self._fetched[iterator] = 0
            method(loader, *args, **kwargs)

        confine()
        patches.enter_context(forgiving(lambda *seen: True))
        tap.listen(patches, start=start, restart=start, fetch=self._fetch)

    def _begin_pass(self, name: str, loader: DataLoader, skips: SkipList) -> None:
        self._repeated_passes = self._repeated_passes + 1 if name in self._scanner.seen else 0
        if self._repeated_passes > _MOST_PASSES or not self._scanner.scan({name: loader}, [skips]):
            end_script()
        close_network()

    @passes_on
    def _fetch(self, fetch: Callable[[], object], iterator: object) -> object:
        if iterator in self._fetched:
            self._fetched[iterator] += 1
            if self._fetched[iterator] > 1:
                raise StopIteration
        return fetch()


visitor = cache(ScanVisitor)
