"""Check the arguments that the callback and `watch` have in common."""

import os
import re
from pathlib import Path

from .._bundle.upload import check_url
from .._record.recent import Options


def checked_options(
    dirpath: str | os.PathLike[str] | None,
    time_limit: float,
    memory_budget: int | None,
    anchor_every: int | None,
    max_bundles: int,
    stop_on_nonfinite: bool,
    strict: bool,
    max_skipped: int | None,
    **functions: object,
) -> Options:
    limits = {
        "time_limit": time_limit,
        "memory_budget": memory_budget,
        "anchor_every": anchor_every,
        "max_bundles": max_bundles,
    }
    for name, value in limits.items():
        if value is not None and value <= 0:
            raise ValueError(f"{name} must be positive, got {value}")
    if max_skipped is not None and max_skipped < 0:
        raise ValueError(f"max_skipped must not be negative, got {max_skipped}")
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function, got {type(function).__name__}")
    if isinstance(dirpath, Path) and re.match(r"\w\w+:/", dirpath.as_posix()):
        raise ValueError(f"dirpath looks like a URL, which a Path has spoiled. Give it as a string: {dirpath}")
    url = dirpath if isinstance(dirpath, str) and "://" in dirpath else None
    if url:
        check_url(url)
    folder = None if dirpath is None or url else Path(dirpath).expanduser().absolute()
    budget = memory_budget and int(memory_budget)
    return Options(folder, budget, anchor_every, max_bundles, stop_on_nonfinite, url, strict=bool(strict))
