"""Wrap methods of single objects, and put everything back afterwards."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import itemgetter
from typing import Any


class _Wrapped(partial):
    """A wrapped method. It is pickled as the original, so that nothing of ours gets into a bundle."""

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

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original method, then its arguments."""
        self.set(owner, name, _Wrapped(wrapper, getattr(owner, name)))
