"""Wrap methods for a while, and put everything back afterwards.

A wrapper is kept with the object's class. The object itself carries nothing of ours, however it is copied or saved.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from operator import itemgetter
from typing import Any

from .bugs import passes_on

Wrapper = Callable[..., Any]


class _Switch:
    """Owns one method of one class, for as long as any of its instances has a wrapper."""

    def __init__(self, kind: type, name: str) -> None:
        self.wrappers: list[tuple[Any, Wrapper]] = []  # each with its instance, or None for all
        self.patches, own = Patches(), vars(kind).get(name)

        @passes_on
        @wraps(getattr(kind, name))
        def method(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            call = getattr(super(kind, instance), name) if own is None else own.__get__(instance)
            for owner, wrapper in self.wrappers:
                if owner is instance:
                    call = partial(wrapper, call)
                elif owner is None:
                    call = partial(wrapper, call, instance)
            return call(*args, **kwargs)

        self.patches.set(kind, name, method)


_switches: dict[tuple[type, str], _Switch] = {}


class _Wrapped(partial):
    """For a method that the user has already replaced on the object. It is pickled as theirs."""

    def __reduce__(self) -> Any:
        return itemgetter(-1), (self.args[-1:],)


class Patches(ExitStack):
    """Owns the undoing of each change that is made through it."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Goes past __setattr__, which DataLoader and nn.Module override."""
        attributes, is_class = vars(owner), isinstance(owner, type)
        assign = partial(setattr, owner) if is_class else attributes.__setitem__
        if name in attributes:
            self.callback(assign, name, attributes[name])
        else:
            self.callback(delattr, owner, name) if is_class else self.callback(attributes.pop, name, None)
        assign(name, value)

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """`wrapper` gets the original method, then its arguments."""
        if name in vars(owner):
            self.wrap_own(owner, name, wrapper)
        else:
            self._switch(type(owner), name, (owner, wrapper))

    def wrap_own(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """On the object, for one whose class may be a script's, and so be pickled with all its methods."""
        self.set(owner, name, _Wrapped(wrapper, getattr(owner, name)))

    def wrap_all(self, kind: type, name: str, wrapper: Wrapper) -> None:
        """`wrapper` gets the original method, the instance, then its arguments."""
        self._switch(kind, name, (None, wrapper))

    def _switch(self, kind: type, name: str, entry: tuple[Any, Wrapper]) -> None:
        """Runs may overlap, so their wrappers can be undone in any order."""
        switch = _switches[kind, name] = _switches.get((kind, name)) or _Switch(kind, name)
        switch.wrappers = [*switch.wrappers, entry]

        def undo() -> None:
            switch.wrappers = [each for each in switch.wrappers if each is not entry]
            if not switch.wrappers:
                _switches.pop((kind, name)).patches.close()

        self.callback(undo)
