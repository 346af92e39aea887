"""Handle signals for a while. Standard library only."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

_TIME_TO_RAISE = 3  # seconds


class Terminated(SystemExit):
    """SIGTERM has come. Unless it is caught, the process exits as a shell would report that."""


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    """Call `handler` for these signals within the block.

    Outside the main thread it does nothing. A signal that is ignored, or handled outside Python, stays so.
    """
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                before = signal.getsignal(number)
                if before not in (None, signal.SIG_IGN):
                    undo.callback(signal.signal, number, before)
                    signal.signal(number, lambda sent, frame: handler(sent))
        yield


@contextmanager
def unwinding(passes_on: bool = True) -> Iterator[None]:
    """Make SIGTERM raise `Terminated` within the block.

    By default the signal skips every `finally`, and Lightning's handler only takes a note. With `passes_on`, the
    handler that was there before gets the signal afterwards.
    """
    before = signal.getsignal(signal.SIGTERM)
    has_come = False

    def terminate(number: int) -> None:
        nonlocal has_come
        if not has_come:  # a second one must not cut the clean-up short
            has_come = True
            raise Terminated(128 + number)

    try:
        with handling([signal.SIGTERM], terminate):
            yield
    finally:
        if has_come and passes_on and callable(before):
            before(signal.SIGTERM, None)


def terminate_soon() -> None:
    """Send this process SIGTERM in a few seconds, so that an exception that is being raised can end it first."""
    timer = threading.Timer(_TIME_TO_RAISE, os.kill, [os.getpid(), signal.SIGTERM])
    timer.daemon = True
    timer.start()


@contextmanager
def deferring() -> Iterator[None]:
    """Delay SIGTERM and Ctrl-C until the block has ended."""
    received: list[int] = []
    try:
        with handling([signal.SIGTERM, signal.SIGINT], received.append):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])
