"""The one module that patches torch's DataLoader. Every framework reads through that, so all of ours listen here.

Torch has no hooks for it, so these are its private methods. This module imports no torch until it is used.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from .._util.patches import Patches, WrapperFunction


def listen(
    patches: Patches,
    *,
    start: WrapperFunction | None = None,
    restart: WrapperFunction | None = None,
    draw: WrapperFunction | None = None,
    fetch: WrapperFunction | None = None,
) -> None:
    """Wrap the methods of every DataLoader iterator.

    Each wrapper gets the original method, the iterator, and then the arguments. A later one encloses an earlier.

    Args:
        start: An iterator is made. Its first argument is the loader.
        restart: An iterator with workers begins a pass, also as a part of `start`.
        draw: The sampler is asked for the next indices, which workers do ahead of time.
        fetch: The loop asks for the next batch.
    """
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    from .._util.uncompiled import hidden_from_dynamo

    for name, wrapper in {"__init__": start, "_reset": restart, "_next_index": draw, "__next__": fetch}.items():
        if wrapper is not None:
            patches.wrap_all(_BaseDataLoaderIter, name, wrapper, hidden_from_dynamo)


def is_part_of_start(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Return whether a `restart` is the one within `start`, given its arguments after the loader."""
    return any(arguments) or bool(keywords.get("first_iter"))


def before_each_iterator(module: Any, call: Callable[[], None]) -> None:
    """Have `call` called before any DataLoader makes an iterator. This is never undone.

    `module` is torch's dataloader module. It is passed in because its import has not finished yet.
    """
    make = module.DataLoader._get_iterator

    @wraps(make)
    def _get_iterator(loader: Any) -> Any:
        call()
        return make(loader)

    module.DataLoader._get_iterator = _get_iterator
