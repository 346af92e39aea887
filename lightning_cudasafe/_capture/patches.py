"""Wrap methods of single objects, and put everything back afterwards."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any


class Patches(ExitStack):
    def set(self, owner: Any, name: str, value: Any) -> None:
        """Goes past __setattr__, which DataLoader and nn.Module override."""
        attributes = vars(owner)
        if name in attributes:
            self.callback(attributes.__setitem__, name, attributes[name])
        else:
            self.callback(attributes.pop, name, None)
        attributes[name] = value

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original method, then its arguments."""
        self.set(owner, name, partial(wrapper, getattr(owner, name)))
