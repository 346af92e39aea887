"""Find a moment at which no other thread is in an op. Torch reads its dispatch tables without a lock."""

import gc
import operator
import sys
import threading
from collections.abc import Callable, Iterable
from itertools import chain, compress, starmap

import torch

# The functions in which the threads of loaders, pools, progress bars and loggers wait. None of them calls an op.
_WAITS = {
    ("threading", "wait"),
    ("threading", "_wait_for_tstate_lock"),
    ("selectors", "select"),
    ("socket", "accept"),
    ("socket", "readinto"),
    ("multiprocessing.connection", "_recv"),
    ("concurrent.futures.thread", "_worker"),
}


def call_while_others_wait(calls: Iterable[Callable[[], object]]) -> bool:
    """Make the calls only if all other threads are waiting, and return whether they were made.

    They must be built-in functions that keep the GIL.
    """
    if torch._C._current_autograd_node() is not None:  # autograd's other threads have no frames to show
        return False
    was_collecting = gc.isenabled()
    gc.disable()  # a finaliser could let go of the GIL, and before Python 3.11.9 hang `_current_frames`
    frames = sys._current_frames()
    try:
        others = (frame for thread, frame in frames.items() if thread != threading.get_ident())
        if any((frame.f_globals.get("__name__"), frame.f_code.co_name) not in _WAITS for frame in others):
            return False
        # These iterators are lazy. The second look and the calls are one call into C, so no thread can wake between.
        still_wait = map(frames.__eq__, starmap(sys._current_frames, [()]))
        wanted = list(calls)
        made = list(map(operator.call, chain.from_iterable(compress([wanted], still_wait))))
        return len(made) == len(wanted)
    finally:
        frames.clear()  # it holds this frame, which would keep the step's frames alive
        if was_collecting:
            gc.enable()
