"""Check a snapshot and write it to the ring buffer. A large one takes seconds, so a thread does that."""

import threading
from collections.abc import Callable

from ..._util.memory import Buffer
from ..ring_buffer.slots import RingBuffer, Slot

_LEAST_FOR_A_THREAD = 2**24  # bytes


class Commit:
    """The writing of one snapshot into a slot. The buffers must stay as they are until it is over."""

    def __init__(
        self,
        ring_buffer: RingBuffer,
        buffers: list[Buffer],
        info: object,
        check: Callable[[], object],
        *,
        may_defer: bool,
    ) -> None:
        """`check` examines the snapshot and returns the description that takes the place of `info`."""
        self.slot = ring_buffer.reserve(sum(map(len, buffers)), info)
        self.is_written = False
        self._error: Exception | None = None
        self._thread: threading.Thread | None = None

        def work(write: Callable[[Slot, list[Buffer]], None]) -> None:
            try:
                self.slot.correct(check())
                write(self.slot, buffers)
                self.is_written = True
            except Exception as error:
                self._error = error

        if may_defer and ring_buffer.is_in_memory and self.slot.length >= _LEAST_FOR_A_THREAD:
            self._thread = threading.Thread(
                target=work, args=[ring_buffer.write_at_once], name="cudasafe snapshot", daemon=True
            )
            self._thread.start()
        else:
            work(ring_buffer.write)

    @property
    def is_over(self) -> bool:
        return self.is_written or self._error is not None

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def result(self) -> Slot:
        """Wait for the writing, and return the slot or raise the error that it met."""
        self.wait()
        if self._error is not None:
            raise self._error
        return self.slot
