"""Put one Python kernel before each op that has a rule, for as long as the witness or strict mode is in use.

They stand at the BackendSelect key. That is in every call's key set and is idle for these ops, so no other op pays and
no kernel is replaced. It lies below autograd, modes and subclasses, so it sees plain tensors, on every thread.
"""

import os
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .._base.bugs import passes_on
from .._base.errors import gist
from .._base.uncompiled import hidden_from_dynamo
from .._trace.ops import bind, rule_name
from .._trace.rules.operands import OPERANDS
from .strict import OperandError, check
from .witness import Witnessing

_KEY = "BackendSelect"
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_CUDA = torch._C.DispatchKey.CUDA
_OF_THE_DEVICE = re.compile(r"(CUDA|HIP|cuDNN|driver) error|cudaError|_STATUS_")


class _Thread(threading.local):
    """One op often calls another, and so does our own work. Only the outermost counts."""

    is_inside = False


class _State:
    """The process's kernels, and who is using them."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.library: torch.library.Library | None = None
        self.witnessing: Witnessing | None = None
        self.witnesses = self.strict = self.debuggers = 0


_thread = _Thread()
_state = _State()
_retired: deque[list[Any]] = deque(maxlen=4)


@contextmanager
def witnessing() -> Iterator[Witnessing]:
    with _state.lock:
        _state.witnessing = witness = _state.witnessing or Witnessing()
    with _in_use("witnesses"):
        yield witness


@contextmanager
def strict(*, pdb: bool = False) -> Iterator[None]:
    """Check each index, label and probability before its kernel runs, and raise `OperandError` at a bad one.

        with strict():
            try:
                loss = step(batch)
            except OperandError as error:
                print(error.report)  # the device is alive, so the loop can go on

    It waits for the device at each such op, on all threads.

    Args:
        pdb: Stop in the debugger first, at your own line.
    """
    with _in_use("strict"), _in_use("debuggers", int(pdb)):
        yield


@contextmanager
def _in_use(counter: str, count: int = 1) -> Iterator[None]:
    state = _state  # a fork has another
    with state.lock:
        setattr(state, counter, getattr(state, counter) + count)
        state.library = state.library or _register()
    try:
        yield
    finally:
        with state.lock:
            setattr(state, counter, getattr(state, counter) - count)
            if not (state.witnesses or state.strict):
                _unregister(state)


def _register() -> torch.library.Library:
    library, held = torch.library.Library("aten", "IMPL"), []
    for name, (op, kernel) in _kernels().items():
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, _KEY):  # else the script has put its own there
            # `Library.impl` would refuse the script one later.
            library.m.impl(name, _KEY, kernel, True)  # type: ignore[union-attr]
            with suppress(AttributeError):  # before torch 2.9
                held.append(torch.library.get_kernel(op, _KEY))
    _retired.append(held)  # another thread may be waiting to enter a kernel at the moment that it is taken away
    return library


def _unregister(state: _State) -> None:
    library, state.library = state.library, None
    if library is not None:
        library._destroy()  # there is no public way to take kernels back at a known time


def _after_fork() -> None:
    """A loader's worker has no device, and must not write to the ring or pay for the kernels."""
    global _state
    _unregister(_state)
    _state = _State()


@cache
def _kernels() -> dict[str, tuple[Any, Callable[..., Any]]]:
    """A composite op is left out, since the ops that it is made of come by in their turn."""
    found = {}
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and (rule := rule_name(packet)) in OPERANDS:
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
            has_no_operand = any(each.name == "p" and str(each.type) == "float" for each in op._schema.arguments)
            if not (is_composite or has_no_operand):
                found[name] = op, hidden_from_dynamo(_kernel(op, rule))
    return found


def _kernel(op: Any, rule: str) -> Callable[..., Any]:
    redispatch = op.redispatch

    @passes_on
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if _thread.is_inside:
            return redispatch(keys & _BELOW, *args, **kwargs)
        _thread.is_inside = True
        entry = None
        try:
            if _state.strict or keys.has(_CUDA):
                with torch._C.DisableTorchFunction():
                    entry = _before(rule, bind(op, args, kwargs), sys._getframe().f_back)
            return redispatch(keys & _BELOW, *args, **kwargs)
        except (RuntimeError, IndexError) as error:
            with torch._C.DisableTorchFunction(), suppress(Exception):
                _after(error, entry, rule, bind(op, args, kwargs), sys._getframe().f_back)
            raise
        finally:
            _thread.is_inside = False

    return kernel


def _before(rule: str, arguments: dict[str, Any], frame: FrameType | None) -> int | None:
    state, device = _state, _device_of(arguments)
    if device is None or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return None
    if state.strict:
        check(rule, arguments, device, frame, stops=state.debuggers > 0)
    elif state.witnessing is not None and device.type == "cuda":
        return state.witnessing.before_kernel(rule, arguments, device, frame)
    return None


def _after(error: Exception, entry: int | None, rule: str, arguments: dict[str, Any], frame: FrameType | None) -> None:
    witness, device = _state.witnessing, _device_of(arguments)
    if witness is None or device is None or _OF_THE_DEVICE.search(str(error)):
        return
    if entry is not None:  # the host has refused the call, so no kernel saw these operands
        witness.ring.withdraw(entry)
    elif device.type == "cpu" or isinstance(error, OperandError):
        witness.after_error(rule, arguments, frame, gist(error))


def _device_of(arguments: dict[str, Any]) -> torch.device | None:
    """Where the op runs, which is where its first argument is. None unless that holds plain values."""
    first = next(iter(arguments.values()))
    if type(first).__torch_dispatch__ is not Tensor.__torch_dispatch__ or first.layout is not torch.strided:
        return None
    return None if first.is_meta or first.is_nested else first.device


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
