"""Learn how far the device has got, and copy from it, without waiting for it."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .memory import flat_bytes

_POLL = 1e-4  # seconds
_STAGING_CHUNK = 32 * 2**20  # pinned sizes round up to a power of two, so one block could waste half
_ALIGNMENT = 16  # bytes, so that a piece of any dtype can be read as numbers
_SLAB = 2**20  # bytes of a strided tensor that are made contiguous on the device at a time


class Device:
    """A device, which need not be the current one. On the CPU, all work counts as finished."""

    def __init__(self, place: torch.device) -> None:
        self.place = place
        self.is_host = place.type == "cpu"
        self.module = torch.get_device_module(place)
        self._has_streams = hasattr(self.module, "current_stream")  # MPS has one queue, and its calls name no device

    def mark(self) -> torch.Event | None:
        """Queue an event behind the work so far, and return it for `has_reached`. On the CPU it is None."""
        if self.is_host:
            return None
        event = self.module.Event()
        if self._has_streams:
            event.record(self.module.current_stream(self.place))
        else:
            event.record()
        return event

    def has_reached(self, mark: torch.Event | None) -> bool:
        """Return whether the device has finished the work before a mark. A dead device raises its error."""
        return mark is None or bool(mark.query())

    def wait(self) -> None:
        if not self.is_host:
            with waits_allowed():
                if self._has_streams:
                    self.module.synchronize(self.place)
                else:
                    self.module.synchronize()

    def sticky_error(self, patience: float) -> RuntimeError | None:
        """Return the error that the device has died of, or None.

        It polls for up to `patience` seconds, because synchronising could block behind a stuck collective.
        """
        deadline = time.monotonic() + patience
        try:
            mark = self.mark()
            while not self.has_reached(mark) and time.monotonic() < deadline:
                time.sleep(_POLL)
        except RuntimeError as error:
            return error
        return None

    def is_capturing(self) -> bool:
        """Whether work that is queued now would become part of the user's CUDA graph."""
        return self.place.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def describe(self) -> dict[str, int | str]:
        """Return the GPU's properties, so that a replay on the CPU can answer a step that asks for them."""
        if self.place.type != "cuda":
            return {}
        return plain_properties(torch.cuda.get_device_properties(self.place)) | {"count": torch.cuda.device_count()}


def plain_properties(properties: object) -> dict[str, int | str]:
    values = {name: getattr(properties, name) for name in dir(properties) if not name.startswith(("_", "pci"))}
    return {name: value for name, value in values.items() if isinstance(value, (int, str))}


def device_in_use() -> torch.device:
    """Return a GPU that already has a context, or else the CPU. A script need not make its GPU the current one."""
    return next(iter(gpus_in_use()), torch.device("cpu"))


def gpus_in_use() -> list[torch.device]:
    """Return the GPUs on which this process has a context, the current one first."""
    if not torch.cuda.is_initialized():
        return []
    numbers = dict.fromkeys([torch.cuda.current_device(), *range(torch.cuda.device_count())])
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    return [torch.device("cuda", each) for each in numbers if has_context(each)]


def devices_of(tensors: Iterable[Tensor]) -> list[Device]:
    """Return the accelerators that hold these tensors. A module may keep a part, such as a teacher, on another GPU."""
    return [Device(place) for place in {tensor.device for tensor in tensors if not tensor.is_cpu}]


@contextmanager
def waits_allowed() -> Iterator[None]:
    """Turn off `set_sync_debug_mode` for the block. It is there to find the user's waits, and not ours."""
    mode = torch.cuda.get_sync_debug_mode() if torch.cuda.is_initialized() else 0
    try:
        if mode:
            torch.cuda.set_sync_debug_mode(0)
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


class HostBuffer:
    """Host memory for copies from a device. It is pinned, so that they do not block, wherever that is possible."""

    def __init__(self, count: int, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):  # it is written to in later stages too
            self.data = torch.zeros(count, dtype=dtype, device="cpu", pin_memory=True)
            self._is_pinned = self.data.is_cpu  # on MPS, some releases of torch give device memory instead
            if not self._is_pinned:
                self.data = torch.zeros(count, dtype=dtype, device="cpu")

    def receive(self, start: int, values: Tensor) -> Tensor:
        """Queue a copy in stream order. The result holds stale values until the device gets there."""
        return self.data[start : start + len(values)].copy_(values, non_blocking=self._is_pinned)


class Staging:
    """Host buffers that are reused from one snapshot to the next."""

    def __init__(self) -> None:
        self._chunks: list[HostBuffer] = []

    @property
    def size(self) -> int:
        return sum(chunk.data.nbytes for chunk in self._chunks)

    def copy(self, tensors: dict[str, Tensor]) -> dict[str, list[Tensor]]:
        """Queue copies to the host, and return each tensor's bytes in pieces.

        A piece holds stale bytes until its device has finished the copy.
        """
        chunks = self._all_chunks(sum(tensor.nbytes + _ALIGNMENT for tensor in tensors.values() if not tensor.is_cpu))
        chunk = None
        used = 0
        pieces: dict[str, list[Tensor]] = {name: [] for name in tensors}
        for name, tensor in tensors.items():
            if tensor.is_cpu:
                pieces[name].append(flat_bytes(tensor).clone())
                continue
            for data in map(flat_bytes, _slabs(tensor.detach())):
                while len(data):
                    if chunk is None or used >= len(chunk.data):
                        chunk = next(chunks)
                        used = 0
                    size = min(len(data), len(chunk.data) - used)
                    pieces[name].append(chunk.receive(used, data[:size]))
                    data = data[size:]
                    used += size + -size % _ALIGNMENT
        return pieces

    def _all_chunks(self, needed: int) -> Iterator[HostBuffer]:
        """Yield the existing buffers, and then new ones for as long as the caller asks."""
        yield from list(self._chunks)
        while True:
            self._chunks.append(HostBuffer(min(_STAGING_CHUNK, 1 << needed.bit_length()), torch.uint8))
            yield self._chunks[-1]


def _slabs(tensor: Tensor) -> Iterator[Tensor]:
    """Yield a tensor's parts in row-major order, so that a `channels_last` weight is never on the device twice."""
    if tensor.is_contiguous() or tensor.nbytes <= _SLAB:
        yield tensor
    elif rows := _SLAB // (tensor.nbytes // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _slabs(row)
