"""Read host memory by its address. NumPy's view of a tensor would stop its owner from resizing it."""

import ctypes

import torch
from torch import Tensor

Buffer = bytes | memoryview


class _Owned(ctypes.c_ubyte * 2**62):  # type: ignore[misc]
    """Keeps a tensor alive for a view of it. Longer than any, because making a ctypes type for each length is slow."""

    __slots__ = ("owner",)


MEMORY = memoryview(_Owned.from_address(0))  # slice it by address, and keep the memory's owner alive meanwhile


def flat_bytes(tensor: Tensor) -> Tensor:
    """The elements in row-major order, as uint8. A view where the tensor is contiguous."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def host_bytes(tensor: Tensor) -> Buffer:
    flat = flat_bytes(tensor).cpu()
    if not flat.data_ptr():  # autograd's zeros have no memory
        return bytes(flat.nbytes)
    memory = _Owned.from_address(flat.data_ptr())
    memory.owner = flat
    return memoryview(memory)[: flat.nbytes]
