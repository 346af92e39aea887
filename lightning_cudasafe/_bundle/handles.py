"""Pickle what belongs to one process, such as locks, queues and threads, as new ones for a replay to use."""

import functools
import io
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import revive
from .safe_reduce import Reduction

# By name, so that nothing is imported for a run that uses none of them.
_MADE_ANEW: dict[str, object] = {
    "_thread.lock": threading.Lock,
    "_thread.RLock": threading.RLock,
    "_queue.SimpleQueue": queue.SimpleQueue,
    "multiprocessing.queues.Queue": queue.Queue,
    "multiprocessing.queues.SimpleQueue": queue.SimpleQueue,
    "multiprocessing.synchronize.SemLock": threading.RLock,
    "multiprocessing.synchronize.Condition": threading.Condition,
    "multiprocessing.synchronize.Event": threading.Event,
}
_Cached = type(functools.cache(int))
_MUTED = {"threading.Thread", "multiprocessing.process.BaseProcess", "_csv.writer"}
_DISCONNECTED = {
    "multiprocessing.connection.Connection",
    "multiprocessing.managers.BaseProxy",  # it would connect to the run's manager
    "subprocess.Popen",
    "socket.socket",
    "sqlite3.Connection",
    "sqlite3.Cursor",
}


def reduce_handle(value: Any) -> Reduction | None:
    """Return how to pickle a handle, as `__reduce__` would, or None if the value is no handle."""
    kind = type(value)
    names = [f"{base.__module__}.{base.__name__}" for base in kind.__mro__]
    for name in names:
        if name in _MADE_ANEW:
            return _MADE_ANEW[name], ()
    if not _MUTED.isdisjoint(names):
        return revive.Muted, (kind.__name__,)
    if not _DISCONNECTED.isdisjoint(names):
        return revive.Disconnected, (kind.__name__,)
    if kind is queue.Queue:  # it comes back empty, since a replay has no consumer and a full queue would block
        return queue.Queue, ()
    if kind is _Cached and (value.__module__ in ("__main__", "__mp_main__") or "<locals>" in value.__qualname__):
        return functools.cache, (value.__wrapped__,)  # it would be saved by a name that a replay lacks
    if kind is ThreadPoolExecutor:
        return ThreadPoolExecutor, (1,)
    if kind is threading.local:
        return threading.local, (), dict(vars(value)), None, None, revive.attributes
    if kind in weakref.ProxyTypes:
        return revive.same, (value.__repr__.__self__,)
    if kind is weakref.ref:
        return revive.weak, (value(),)
    if kind is io.BufferedReader and not value.closed and isinstance(value.name, str) and value.seekable():
        return revive.reopened, (value.name, value.tell())
    return None
