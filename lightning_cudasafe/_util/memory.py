"""Get at host memory quickly, by its address. NumPy's view of a tensor would stop its owner from resizing it."""

import ctypes

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .shape_only_tensors import is_shape_only

Buffer = bytes | memoryview


class _Owned(ctypes.c_ubyte * 2**62):  # type: ignore[misc]
    """A byte array at any address, which keeps the tensor that owns the memory alive.

    It is longer than any tensor, because making a ctypes type for each length is slow.
    """

    __slots__ = ("owner",)


MEMORY = memoryview(_Owned.from_address(0))  # slice it by address, and keep the memory's owner alive meanwhile


class Call:
    """Unpickles as the result of a call, which is given as `__reduce__` would give it."""

    def __init__(self, *reduced: object) -> None:
        self._reduced = reduced

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return self._reduced


def is_dense(tensor: Tensor) -> bool:
    """Return whether a tensor is an ordinary strided one, whose elements lie in memory of its own."""
    plain = not is_lazy(tensor) and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    is_other = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return plain and tensor.layout == torch.strided and not (is_other or is_shape_only(tensor))


def flat_bytes(tensor: Tensor) -> Tensor:
    """Return the elements in row-major order, as uint8. It is a view if the tensor is contiguous."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def host_bytes(tensor: Tensor) -> Buffer:
    flat = flat_bytes(tensor).cpu()
    if not flat.data_ptr():  # autograd's zeros have no memory
        return bytes(flat.nbytes)
    memory = _Owned.from_address(flat.data_ptr())
    memory.owner = flat
    return memoryview(memory)[: flat.nbytes]
