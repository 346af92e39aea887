"""What an op would return, by torch's shape functions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ..._ops.ops import Arguments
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


_cache: dict[object, object] = {}  # a deep model repeats the same few hundred calls


def shapes_of(op: OpOverload, args: tuple[object, ...], kwargs: Arguments) -> object:
    """Return the op's result with a Shape in place of each tensor, or raise NoShape."""
    try:
        named = tuple((name, _as_key(value)) for name, value in kwargs.items())
        key = op, _as_key(args), named, torch.get_default_dtype()
        if key not in _cache:
            if len(_cache) > _MOST_REMEMBERED:
                _cache.clear()
            _cache[key] = _run_on_meta(op, args, kwargs)
        return _cache[key]
    except Exception as error:
        raise NoShape from error


def each_shape(result: object) -> list[Shape]:
    if isinstance(result, (list, tuple)):
        return [shape for part in result for shape in each_shape(part)]
    return [result] if isinstance(result, Shape) else []


def _as_key(value: object) -> object:
    if isinstance(value, (list, tuple)):
        return tuple(map(_as_key, value))
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.layout
    return None if isinstance(value, torch.Generator) else (type(value), value)  # 1 and 1.0 give other dtypes


def _run_on_meta(op: OpOverload, args: tuple[object, ...], kwargs: Arguments) -> object:
    named = {name: _on_meta(value) for name, value in kwargs.items()}
    if any(each.name == "device" and each.kwarg_only for each in op._schema.arguments):
        named["device"] = torch.device("meta")
    return _as_shapes(op(*_on_meta(args), **named))


def _on_meta(value: object) -> Any:
    if isinstance(value, (list, tuple)):
        return list(map(_on_meta, value))
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return None if isinstance(value, torch.Generator) else value


def _as_shapes(result: object) -> object:
    if isinstance(result, (list, tuple)):
        shapes = list(map(_as_shapes, result))
        return shapes if isinstance(result, list) else tuple(shapes)
    if isinstance(result, Tensor):
        if result.layout != torch.strided:
            raise NotImplementedError
        return Shape(result.shape, result.stride(), result.dtype)
    return result
