"""Learn how far the device has got, and copy from it, without waiting for it."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._bundle.tensorfile import flat_bytes

_STAGING_CHUNK = 32 * 2**20  # pinned sizes round up to a power of two, so one block could waste half


class Device:
    """The run's device. On the CPU, everything has always finished."""

    def __init__(self, place: torch.device) -> None:
        self.place = place
        self.is_host = place.type == "cpu"
        self.module = torch.get_device_module(place)

    def mark(self) -> Any:
        if self.is_host:
            return None
        event = self.module.Event()
        event.record()
        return event

    def has_reached(self, mark: Any) -> bool:
        """Raises the device's error if it has died."""
        return mark is None or bool(mark.query())

    def wait(self) -> None:
        if not self.is_host:
            self.module.synchronize()

    def is_dead(self, patience: float) -> bool:
        """Polls, because synchronising could block for ever behind a stuck collective."""
        deadline = time.monotonic() + patience
        try:
            mark = self.mark()
            while not self.has_reached(mark) and time.monotonic() < deadline:
                time.sleep(1e-4)
        except RuntimeError:
            return True
        return False


def pinned(count: int, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):  # it is written to in later stages too
        return torch.zeros(count, dtype=dtype, device="cpu", pin_memory=True)


class Staging:
    """Pinned memory that is reused from one anchor to the next."""

    def __init__(self) -> None:
        self._chunks: list[Tensor] = []

    def copy(self, tensors: dict[str, Tensor]) -> dict[str, list[Tensor]]:
        """Queue copies in stream order. The pieces hold stale bytes until the device gets there."""
        free = self._free_space(sum(tensor.nbytes + 16 for tensor in tensors.values() if not tensor.is_cpu))
        room = torch.empty(0, device="cpu")
        pieces: dict[str, list[Tensor]] = {name: [] for name in tensors}
        for name, tensor in tensors.items():
            data = flat_bytes(tensor)
            if tensor.is_cpu:
                pieces[name].append(data.clone())
                continue
            while len(data):
                room = room if len(room) else next(free)
                size = min(len(data), len(room))
                pieces[name].append(room[:size].copy_(data[:size], non_blocking=True))
                data, room = data[size:], room[size + -size % 16 :]  # aligned, so that pieces can be viewed as numbers
        return pieces

    def _free_space(self, needed: int) -> Iterator[Tensor]:
        yield from list(self._chunks)
        while True:
            self._chunks.append(pinned(min(_STAGING_CHUNK, 1 << needed.bit_length()), torch.uint8))
            yield self._chunks[-1]
