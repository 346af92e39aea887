"""The inverse of `dataclasses.asdict`."""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")

_hints: Callable[[object], dict[str, object]] = cache(get_type_hints)


def from_plain(kind: type[T], plain: dict[str, object]) -> T:
    """Build a dataclass from parsed JSON. Unknown keys are skipped: later releases may add some."""
    return kind(**{name: _convert(hint, plain[name]) for name, hint in _hints(kind).items() if name in plain})


def _convert(hint: Any, value: Any) -> object:
    if isinstance(hint, UnionType):
        kinds = [kind for kind in get_args(hint) if kind is not NoneType]
        return value if value is None or len(kinds) > 1 else _convert(kinds[0], value)
    expected = dict if is_dataclass(hint) else get_origin(hint) or hint
    if expected in (int, str, bool, list, dict) and not isinstance(value, expected):
        raise TypeError(f"expected {expected.__name__}, found {type(value).__name__}")
    if get_origin(hint) is list:
        return [_convert(get_args(hint)[0], item) for item in value]
    if isinstance(hint, type) and issubclass(hint, tuple):  # JSON has a named tuple as a list
        return hint(*value)
    return from_plain(hint, value) if isinstance(hint, type) and is_dataclass(hint) else value
