"""Ask the stand-in what it has been made to do, and make it fail. For a process that runs under it."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields

DEVICE_ASSERT = 710
ILLEGAL_ACCESS = 700
LAUNCH_FAILURE = 719
ECC_ERROR = 214

_process = ctypes.CDLL(None)


@dataclass(frozen=True)
class Counters:
    """Totals for this process. Subtract two readings for what happened between them."""

    calls: int  # to the CUDA runtime
    launches: int  # kernels and copies
    syncs: int  # calls that wait for the device; `.cpu()` makes two
    events: int  # alive now
    bytes_to_device: int
    bytes_to_host: int
    device_bytes: int  # held now, by torch's cache too
    pinned_bytes: int  # likewise
    pinned_allocations: int
    contexts: int

    def __sub__(self, earlier: "Counters") -> "Counters":
        return Counters(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


def is_active() -> bool:
    return hasattr(_process, "standin_counters")


def counters() -> Counters:
    _process.standin_counters.restype = ctypes.POINTER(ctypes.c_int64)
    return Counters(*_process.standin_counters()[: len(fields(Counters))])


def driver_is_started() -> bool:
    """If so, CUDA does not work in a fork of this process."""
    return bool(_process.standin_driver_is_started())


@contextmanager
def capturing_a_graph() -> Iterator[None]:
    """Streams only say that they are capturing. What is launched meanwhile runs as usual, and can be counted."""
    _process.standin_set_capturing(1)
    try:
        yield
    finally:
        _process.standin_set_capturing(0)


def launch_fatal_kernel(error: int = ILLEGAL_ACCESS) -> None:
    """As a faulty Triton kernel would: the dispatcher sees nothing, and the error comes as late as any other."""
    if status := _process.standin_launch_fatal_kernel(error):
        raise RuntimeError(f"Triton Error [CUDA]: error {status}")
