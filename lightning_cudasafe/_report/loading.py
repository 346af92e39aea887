"""The inverse of `dataclasses.asdict`."""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")

_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def from_plain(kind: type[T], plain: dict[str, Any]) -> T:
    """Build a dataclass from parsed JSON. Unknown keys are skipped: later releases may add some."""
    return kind(**{name: _convert(hint, plain[name]) for name, hint in _hints(kind).items() if name in plain})


def _convert(hint: Any, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(hint, UnionType):
        return _convert(get_args(hint)[0], value)
    if get_origin(hint) is list:
        return [_convert(get_args(hint)[0], item) for item in value]
    return from_plain(hint, value) if isinstance(hint, type) and is_dataclass(hint) else value
