"""What an op would return, by torch's shape functions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._util.shape_only_tensors import shape_only_tensor

_MOST_REMEMBERED = 50_000


@dataclass(frozen=True)
class Shape:
    """All that a shape function knows of a tensor."""

    size: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.size.numel() * self.dtype.itemsize

    def shape_only_tensor(self) -> Tensor:
        return shape_only_tensor(self.size, self.stride, self.dtype)


class NoShape(Exception):
    """The op has no shape function, its result's shape depends on values, or it rejects these operands."""


_known: dict[object, Any] = {}  # a deep model asks the same few hundred questions over and over


def shapes_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the op's result with a Shape in place of each tensor, or raise NoShape."""
    try:
        named = tuple((name, _described(value)) for name, value in kwargs.items())
        question = op, _described(args), named, torch.get_default_dtype()
        if question not in _known:
            if len(_known) > _MOST_REMEMBERED:
                _known.clear()
            _known[question] = _ask(op, args, kwargs)
        return _known[question]
    except Exception as error:
        raise NoShape from error


def each_shape(result: Any) -> list[Shape]:
    if isinstance(result, (list, tuple)):
        return [shape for part in result for shape in each_shape(part)]
    return [result] if isinstance(result, Shape) else []


def _described(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(map(_described, value))
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.layout
    return None if isinstance(value, torch.Generator) else (type(value), value)  # 1 and 1.0 give other dtypes


def _ask(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    named = {name: _on_meta(value) for name, value in kwargs.items()}
    if any(each.name == "device" and each.kwarg_only for each in op._schema.arguments):
        named["device"] = torch.device("meta")
    return _as_shapes(op(*_on_meta(args), **named))


def _on_meta(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return list(map(_on_meta, value))
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return None if isinstance(value, torch.Generator) else value


def _as_shapes(result: Any) -> Any:
    if isinstance(result, (list, tuple)):
        return (list if isinstance(result, list) else tuple)(map(_as_shapes, result))
    if isinstance(result, Tensor):
        if result.layout != torch.strided:
            raise NotImplementedError
        return Shape(result.shape, result.stride(), result.dtype)
    return result
