"""Tensors that have a shape and no values.

Each is a plain CPU tensor over addresses that nothing is mapped to. So it can have any class, and views and autograd
work on it. Code that reads it past the dispatcher crashes, where it might otherwise have found made-up values.
"""

import ctypes
import mmap
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parameter import is_lazy

_LENGTH = 2**61
_UNMAPPED = memoryview((ctypes.c_ubyte * _LENGTH).from_address(_LENGTH))
_ALIGNMENT = 64  # bytes, as torch's own allocator has
_LINUX_NO_RESERVE = 0x4000  # MAP_NORESERVE on x86 and Arm, which `mmap` has by name only from Python 3.13

_is_in_use = False
_next_offset = 0
_overwritten: set[StorageWeakRef] = set()  # real storages into which unknown values were written


class Unknown(BaseException):
    """The step needs values that a shape-only tensor lacks. Not an Exception, which a step might swallow."""


@contextmanager
def in_use() -> Iterator[None]:
    """Recognise shape-only tensors within the block. Outside it, `is_shape_only` costs a training run nothing."""
    global _is_in_use
    before = _is_in_use
    _is_in_use = True
    try:
        yield
    finally:
        _is_in_use = before


def is_shape_only(tensor: Tensor) -> bool:
    if not (_is_in_use and _has_host_storage(tensor) and tensor.numel()):
        return False
    storage = tensor.untyped_storage()
    return storage.data_ptr() >= _LENGTH or (bool(_overwritten) and StorageWeakRef(storage) in _overwritten)


def shape_only_tensor(shape: Sequence[int], stride: Sequence[int] | None, dtype: torch.dtype) -> Tensor:
    """Create a shape-only tensor. Each has addresses of its own, since code recognises tied weights by those."""
    global _next_offset
    size = _span(shape, stride) * dtype.itemsize
    start = _next_offset if _next_offset + size < _LENGTH else 0
    _next_offset = start + size + -size % _ALIGNMENT
    return _tensor_over(_UNMAPPED[start : start + size], shape, stride, dtype)


def with_zeros(tensor: Tensor) -> Tensor:
    """Replace a shape-only tensor with zeros, for a kernel that must run. Pages that are only read take no memory."""
    if not is_shape_only(tensor):
        return tensor
    size = _span(tensor.shape, tensor.stride()) * tensor.itemsize
    return _tensor_over(_zero_pages(size), tensor.shape, tensor.stride(), tensor.dtype)


def lose_values(tensor: Tensor) -> None:
    """Treat a real tensor as shape-only from here on, and with it every other view of its storage."""
    if _has_host_storage(tensor) and tensor.numel() and not is_shape_only(tensor):
        _overwritten.add(StorageWeakRef(tensor.untyped_storage()))


def restore_values() -> None:
    """Undo `lose_values`. Nothing was really written, so each storage still holds what the real ops last saw."""
    _overwritten.clear()


def _zero_pages(size: int) -> mmap.mmap:
    """Map zeroed memory. Linux refuses more than it has, unless it is told to reserve nothing for the mapping."""
    if sys.platform == "linux":
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", _LINUX_NO_RESERVE))
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


def _has_host_storage(tensor: Tensor) -> bool:
    is_plain = not is_lazy(tensor) and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and tensor.is_cpu and not tensor.is_nested and torch._C._has_storage(tensor)


def _span(shape: Sequence[int], stride: Sequence[int] | None) -> int:
    """Return how many elements of storage a tensor with this shape and these strides needs."""
    if not stride or 0 in shape:
        return torch.Size(shape).numel()
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def _tensor_over(
    memory: memoryview | mmap.mmap, shape: Sequence[int], stride: Sequence[int] | None, dtype: torch.dtype
) -> Tensor:
    if not len(memory):
        return torch.empty(shape, dtype=dtype, device="cpu")
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, stride or ())
