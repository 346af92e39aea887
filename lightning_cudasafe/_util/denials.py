"""Note what a replay could not give the user's code, which may catch the error and go on without it."""

from collections.abc import Iterator
from contextlib import contextmanager

_open: list[list[str]] = []  # one for each `noting_denials` block under way


def note_denial(reason: str) -> None:
    if _open:
        _open[-1].append(reason)


@contextmanager
def noting_denials() -> Iterator[list[str]]:
    """Collect the reasons that are noted within the block, apart from those in a nested one."""
    _open.append([])
    try:
        yield _open[-1]
    finally:
        _open.pop()
