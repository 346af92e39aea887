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
    """Only the main thread can. A signal that is ignored, or handled outside Python, stays so."""
    with ExitStack() as undo:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if (before := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                undo.callback(signal.signal, number, before)
                signal.signal(number, lambda sent, frame: handler(sent))
        yield


@contextmanager
def unwinding(passes_on: bool = True) -> Iterator[None]:
    """SIGTERM raises `Terminated`. By default it skips every `finally`, and Lightning's handler only takes a note.

    If it `passes_on`, a handler that was there gets the signal afterwards.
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
    """The exception that is on its way gets a head start."""
    timer = threading.Timer(_TIME_TO_RAISE, os.kill, [os.getpid(), signal.SIGTERM])
    timer.daemon = True
    timer.start()


@contextmanager
def deferring() -> Iterator[None]:
    """SIGTERM and Ctrl-C wait until the block has ended."""
    received: list[int] = []
    try:
        with handling([signal.SIGTERM, signal.SIGINT], received.append):
            yield
    finally:
        for number in received[:1]:
            signal.raise_signal(number)
