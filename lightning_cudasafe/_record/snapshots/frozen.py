"""Copy the weights that no optimizer moves once, for all snapshots to share.

Writing through `.data`, as an EMA teacher's update does, leaves no trace on the host. So each snapshot brings a
checksum of each shared weight from the device, and is kept only if they all match.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._bundle import tensorfile
from ..._bundle.manifest import FrozenInfo
from ..._bundle.pending import BundleParts
from ..._util.memory import Buffer, flat_bytes, host_bytes
from ..ring_buffer.slots import RingBuffer, Slot
from .state import is_finite

_SMALLEST = 2**16  # bytes; a smaller weight is as quick to copy as to check
_WORD = torch.int64


class _Signature(NamedTuple):
    """What tells whether a weight is still the one that was copied."""

    dtype: torch.dtype
    shape: torch.Size
    checksum: bytes


class FrozenWeights:
    """The one copy of the frozen weights in the ring buffer, with a checksum of each."""

    def __init__(self, ring_buffer: RingBuffer) -> None:
        self._ring_buffer = ring_buffer
        self._slot: Slot | None = None
        self._copied: dict[str, _Signature] = {}
        self.nonfinite: set[str] = set()

    @property
    def size(self) -> int:
        return 0 if self._slot is None else self._slot.length

    def holds(self, weights: Mapping[str, Tensor]) -> bool:
        """Whether the copy has all of these as they are now. Waits for the device."""
        return all(
            name in self._copied and self._copied[name] == _signature(weight) for name, weight in weights.items()
        )

    def copy(self, weights: Mapping[str, Tensor]) -> None:
        """Make a new copy, which waits for the device.

        It takes one weight at a time, so that a large model needs no staging.
        """
        self.drop()
        header = tensorfile.header(weights, b"")
        self._slot = self._ring_buffer.reserve(len(header) + sum(w.nbytes for w in weights.values()), FrozenInfo())

        def buffers() -> Iterator[Buffer]:
            yield header
            for name, weight in weights.items():
                data = flat_bytes(weight.detach().cpu())
                if not is_finite(data, weight.dtype):
                    self.nonfinite.add(name)
                yield host_bytes(data)

        self._ring_buffer.write(self._slot, buffers())
        self._copied = {name: _signature(weight) for name, weight in weights.items()}

    def among(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors that the copy seems to hold. Only `match` can tell whether their values are the same."""

        def seems_held(name: str, tensor: Tensor) -> bool:
            copied = self._copied.get(name)
            return copied is not None and (copied.dtype, copied.shape) == (tensor.dtype, tensor.shape)

        return {name: tensor for name, tensor in tensors.items() if seems_held(name, tensor) and _is_words(tensor)}

    def match(self, checksums: Mapping[str, bytes]) -> bool:
        """Whether all these checksums are those of the copy. A weight whose checksum differs stops being shared."""
        changed = [name for name, found in checksums.items() if found != self._copied[name].checksum]
        for name in changed:
            del self._copied[name]
        return not changed

    def stop_sharing(self) -> None:
        """Make later snapshots copy every weight. The copy stays for the snapshots that already use it."""
        self._copied = {}

    def contents(self) -> BundleParts:
        return [] if self._slot is None else [(FrozenInfo(), self._ring_buffer.read(self._slot))]

    def drop(self) -> None:
        if self._slot is not None:
            self._ring_buffer.discard(self._slot)
        self._slot = None
        self._copied = {}
        self.nonfinite = set()


def untrained(tensors: Mapping[str, Tensor], optimizers: Iterable[Optimizer]) -> dict[str, Tensor]:
    """Return the parameters that no optimizer moves and that are large enough to be worth sharing."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    trained = {id(weight) for group in groups for weight in group["params"] if weight.requires_grad}
    return {
        name: tensor
        for name, tensor in tensors.items()
        if isinstance(tensor, nn.Parameter) and id(tensor) not in trained
        if is_worth_sharing(tensor)
    }


def is_worth_sharing(tensor: Tensor) -> bool:
    return tensor.nbytes >= _SMALLEST and _is_words(tensor)


def checksum(weight: Tensor) -> Tensor:
    """Lay the weight's words out as a square, and sum its rows and its columns. One sum would miss a shuffle."""
    in_memory_order = weight.permute(sorted(range(weight.dim()), key=weight.stride, reverse=True))  # needs no copy
    words = flat_bytes(in_memory_order).view(_WORD)
    side = math.isqrt(len(words))
    square = words[: side * side].view(side, side)
    return torch.cat([square.sum(0), square.sum(1), words[side * side :]])


def _is_words(tensor: Tensor) -> bool:
    """Whether its size and its place in memory allow viewing it as 64-bit words."""
    offset = int(tensor.storage_offset()) * tensor.itemsize
    return all(number % _WORD.itemsize == 0 for number in (tensor.nbytes, tensor.data_ptr(), offset))


def _signature(weight: Tensor) -> _Signature:
    return _Signature(weight.dtype, weight.shape, bytes(host_bytes(checksum(weight))))
