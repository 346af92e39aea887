"""The name of a module within its model, in a script that has not said what its models are."""

import gc
import weakref
from collections.abc import Iterator
from itertools import chain, starmap
from time import perf_counter
from typing import Any

from torch import nn

from .budget import TimeBudget

_SHARE_FOR_SEARCHES = 0.002  # of the run's time
_WRAPPERS = {"DistributedDataParallel", "DataParallel", "OptimizedModule", "_FabricModule", "DeepSpeedEngine"}


class ModuleNames:
    """Finds and remembers the names of modules. It keeps no module alive."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[nn.Module], str | None]] = {}
        self._searched_for: set[object] = set()
        self._budget = TimeBudget(_SHARE_FOR_SEARCHES)
        self._given: weakref.ref[nn.Module] | None = None  # a recorder's model, whose names its reports use

    def of(self, module: nn.Module, place: object) -> str | None:
        """Return the module's name, or None if it belongs to no model, such as a loss that was made on the spot.

        `place` identifies where it was met, so that such modules are searched for only once there.
        """
        known = self._known.get(id(module))
        if known is not None and known[0]() is module:
            return known[1]
        own = vars(module)
        if not (own.get("_modules") or own.get("_parameters")):  # each step may make another
            if place in self._searched_for:
                return None
            self._searched_for.add(place)
        began = perf_counter()
        if self._budget.has_time(began):
            self._search(module)
            self._budget.spend(perf_counter() - began)
        known = self._known.get(id(module))
        return known[1] if known is not None and known[0]() is module else None

    def use(self, model: nn.Module) -> None:
        self._given = weakref.ref(model)
        self._known = {}
        self._searched_for.clear()

    def _search(self, wanted: nn.Module) -> None:
        """Find the model that holds the module.

        A module does not know its parent, and its model may not be a caller.
        """
        given = self._given() if self._given else None
        names = {id(part): (part, name) for name, part in _parts(given)} if given is not None else {}
        if id(wanted) not in names:
            modules = [each for each in _all_modules() if type(each).__name__ not in _WRAPPERS]
            children = {id(child) for each in modules for _, child in _children(each)}
            models = [list(_parts(each)) for each in modules if id(each) not in children]
            models = [parts for parts in models if len(parts) > 1]
            for parts in sorted(models, key=len, reverse=True):
                for name, part in parts:
                    names.setdefault(id(part), (part, name))
        known: dict[int, tuple[weakref.ref[nn.Module], str | None]] = {id(wanted): (weakref.ref(wanted), None)}
        self._known = known | {key: (weakref.ref(part), name) for key, (part, name) in names.items()}


def _all_modules() -> list[nn.Module]:
    """List every live module.

    `gc.get_objects` also returns tuples that other threads are still filling, and such a thread fails if it runs while
    we hold one. So the first line fetches and filters in one call into C, which keeps the GIL.
    """
    callables: list[Any] = list(filter(callable, chain.from_iterable(starmap(gc.get_objects, [()]))))
    return [each for each in callables if issubclass(type(each), nn.Module)]


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    own: Any = vars(module).get("_modules")
    return [(name, child) for name, child in own.items() if child is not None] if hasattr(own, "items") else []


def _parts(model: nn.Module, name: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, nn.Module]]:
    """Yield what `named_modules` does, without calling it, since the user may have overridden it."""
    seen = set() if seen is None else seen
    if id(model) not in seen:
        seen.add(id(model))
        yield name, model
        for own, child in _children(model):
            yield from _parts(child, f"{name}.{own}" if name else own, seen)
