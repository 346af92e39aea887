"""Wrap methods for a while, and put everything back afterwards.

A wrapper is kept with the object's class. The object itself carries nothing of ours, however it is copied or saved.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from operator import itemgetter
from types import FunctionType, ModuleType
from typing import Any

from .bugs import passes_on

WrapperFunction = Callable[..., Any]


class _Switch:
    """Replaces one method of a class, or one function of a module, for as long as it has a wrapper.

    The list of wrappers is replaced and never changed, so a call in another thread needs no lock.
    """

    def __init__(self, home: type | ModuleType, name: str, decorator: WrapperFunction | None) -> None:
        self.wrappers: list[tuple[Any, WrapperFunction]] = []  # each with its instance, or None for all
        self.patches = Patches()
        self.original = vars(home).get(name)  # None if a class inherits it
        self.installed = self._method(home, name) if isinstance(home, type) else self._function(home, name)
        if decorator is not None:
            self.installed = decorator(self.installed)
        self.patches.set(home, name, self.installed)

    def _method(self, kind: type, name: str) -> WrapperFunction:
        own: Any = self.original
        is_function = type(own) is FunctionType

        @passes_on
        @wraps(getattr(kind, name))
        def method(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_function:  # the compiler of torch 2.6 cannot trace `__get__`
                call: Any = partial(own, instance)
            else:
                call = getattr(super(kind, instance), name) if own is None else own.__get__(instance)
            for owner, wrapper in self.wrappers:
                if owner is instance:
                    call = partial(wrapper, call)
                elif owner is None:
                    call = partial(wrapper, call, instance)
            return call(*args, **kwargs)

        return method

    def _function(self, module: ModuleType, name: str) -> WrapperFunction:
        return _Wrapped(self._call_function, getattr(module, name))

    @passes_on
    def _call_function(self, call: WrapperFunction, /, *args: Any, **kwargs: Any) -> Any:
        for _, wrapper in self.wrappers:
            call = partial(wrapper, call)
        return call(*args, **kwargs)


_switches: dict[tuple[type | ModuleType, str], _Switch] = {}
_switching = threading.RLock()  # a garbage collection may close a run while this thread holds it


def without_wrappers(kind: type, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return a class's attributes as the user wrote them.

    A script's class is pickled with its methods, and our wrappers cannot be pickled.
    """
    originals = {name: switch.original for (home, name), switch in list(_switches.items()) if home is kind}
    own = {name: value for name, value in attributes.items() if name not in originals}
    return own | {name: method for name, method in originals.items() if method is not None}


class _Wrapped(partial):
    """A wrapper around a function, which is pickled as that function alone."""

    def __reduce__(self) -> Any:
        return itemgetter(-1), (self.args[-1:],)


class Patches(ExitStack):
    """Makes changes to objects, and undoes them all when it is closed."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute without calling the object's __setattr__, which DataLoader and nn.Module override."""
        attributes = vars(owner)
        is_class = isinstance(owner, type)
        assign = partial(setattr, owner) if is_class else attributes.__setitem__
        if name in attributes:
            self.callback(assign, name, attributes[name])
        else:
            self.callback(delattr, owner, name) if is_class else self.callback(attributes.pop, name, None)
        assign(name, value)

    def wrap(self, owner: Any, name: str, wrapper: WrapperFunction) -> None:
        """Wrap one object's method or a module's function. `wrapper` gets the original, and then its arguments."""
        if isinstance(owner, ModuleType):
            self._switch(owner, name, (None, wrapper))
        elif name in vars(owner):
            self.wrap_own(owner, name, wrapper)
        else:
            self._switch(type(owner), name, (owner, wrapper))

    def wrap_own(self, owner: Any, name: str, wrapper: WrapperFunction) -> None:
        """Put the wrapper on the object itself. That suits a script's class, which is pickled with all its methods."""
        self.set(owner, name, _Wrapped(wrapper, getattr(owner, name)))

    def wrap_all(
        self, kind: type, name: str, wrapper: WrapperFunction, decorator: WrapperFunction | None = None
    ) -> None:
        """Wrap a method for every instance. `wrapper` gets the original method, the instance, and then its arguments.

        `decorator` is applied to the method that replaces the original.
        """
        self._switch(kind, name, (None, wrapper), decorator)

    def _switch(
        self,
        home: type | ModuleType,
        name: str,
        entry: tuple[Any, WrapperFunction],
        decorator: WrapperFunction | None = None,
    ) -> None:
        """Add a wrapper. Runs may overlap, also in several threads, so wrappers can be removed in any order."""
        with _switching:
            switch = _switches.get((home, name))
            # A module's function may since have been replaced by one that does not call ours.
            if switch is None or (isinstance(home, ModuleType) and getattr(home, name) is not switch.installed):
                switch = _switches[home, name] = _Switch(home, name, decorator)
            switch.wrappers = [*switch.wrappers, entry]

        def undo() -> None:
            with _switching:
                switch.wrappers = [each for each in switch.wrappers if each is not entry]
                if not switch.wrappers:
                    switch.patches.close()
                    if _switches.get((home, name)) is switch:
                        del _switches[home, name]

        self.callback(undo)
