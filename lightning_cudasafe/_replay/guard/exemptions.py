"""The ways past the guard, for our own work and for a person at a debugger's prompt."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class _ThisThread(threading.local):
    """How the guard treats the calls of one thread."""

    is_exempt = False
    is_at_prompt = False


class _Network:
    """Whether the network is open. It holds for all threads, since a client may have a thread of its own."""

    is_open = False


this_thread = _ThisThread()
network = _Network()
_jobs: dict[int, SimpleQueue[tuple[Callable[[], object], Future[Any]]]] = {}  # by process, since a fork has no threads


@contextmanager
def exempt(is_exempt: bool = True) -> Iterator[None]:
    """Within the block, this thread's calls reach Python's original functions. Landlock still applies."""
    before = this_thread.is_exempt
    this_thread.is_exempt = is_exempt
    try:
        yield
    finally:
        this_thread.is_exempt = before


@contextmanager
def open_network() -> Iterator[None]:
    """Allow connections during the block, for loading data. A loader's worker that is forked in it keeps them."""
    before = network.is_open
    network.is_open = True
    try:
        yield
    finally:
        network.is_open = before


def start_unguarded_thread() -> None:
    """Start the thread that `unguarded` uses. Landlock binds only its caller's thread and what that starts later."""
    _jobs[os.getpid()] = SimpleQueue()
    jobs = _jobs[os.getpid()]

    def serve() -> None:
        this_thread.is_exempt = True
        while True:
            job, future = jobs.get()
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
            del job, future  # or a file that the job opened would stay open

    threading.Thread(target=serve, daemon=True).start()


def unguarded(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call the function as if there were no guard. In a fork, Landlock still applies."""
    if this_thread.is_exempt or os.getpid() not in _jobs:
        with exempt():
            return function(*args, **kwargs)
    future: Future[T] = Future()
    _jobs[os.getpid()].put((partial(function, *args, **kwargs), future))
    return future.result()
