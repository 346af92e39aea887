"""Put one Python kernel before each op that has a rule, for as long as the witness or strict mode is in use.

Their dispatch key is BackendSelect. That is in every call's key set and is idle for these ops, so no other op pays and
no kernel is replaced. It lies below autograd, modes and subclasses, so it sees plain tensors, on every thread.

Entering one takes microseconds, so those of general indexing are taken away while the witness has no time for them.
"""

import os
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .._ops.ops import Arguments, bind, rule_name
from .._ops.rules.operands import OPERANDS
from .._util.bugs import passes_on
from .._util.errors import gist
from .._util.uncompiled import hidden_from_dynamo
from .strict import Forgiver, OperandError, check
from .threads import call_while_others_wait
from .witness import Witnessing

_KEY = "BackendSelect"
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_CUDA = torch._C.DispatchKey.CUDA
_OF_THE_DEVICE = re.compile(r"(CUDA|HIP|cuDNN|driver) error|cudaError|_STATUS_")

_MakeCalls = Callable[[Iterable[Callable[[], object]]], bool]  # returns whether it made them


class _Thread(threading.local):
    """Says whether this thread is in a checked op. One op often calls another, and only the outermost is checked."""

    is_inside = False


class _Kernels:
    """Registers and removes one group of kernels: those of the rare ops, or those of all the others."""

    def __init__(self, *, is_rare: bool) -> None:
        self.are_registered = False
        self._is_rare = is_rare
        self._library: Any = None

    def register(self, make_calls: _MakeCalls) -> None:
        self._library = self._library or torch.library.Library("aten", "IMPL")
        ops: list[OpOverload] = []
        self.are_registered = make_calls(self._registrations(ops))
        if self.are_registered and hasattr(torch.library, "get_kernel"):  # from torch 2.9
            # Another thread may be waiting to enter a kernel at the moment that it is taken away.
            _kept_alive.append([torch.library.get_kernel(op, _KEY) for op in ops])

    def unregister(self, make_calls: _MakeCalls) -> None:
        """Reset the library through a private name: there is no public way to remove kernels at a known time."""
        if self.are_registered:
            self.are_registered = not make_calls([self._library.m.reset])

    def _registrations(self, ops: list[OpOverload]) -> Iterator[Callable[[], object]]:
        """Yield a call that registers each kernel, and add its op to `ops`.

        `Library.impl` would refuse the script a kernel of its own later. One that the script has already put there
        stays.
        """
        for name, (op, kernel) in _kernels(self._is_rare).items():
            if not torch._C._dispatch_has_kernel_for_dispatch_key(name, _KEY):
                ops.append(op)
                yield partial(self._library.m.impl, name, _KEY, kernel, True)


class _State:
    """The process's kernels, and who is using them."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.rare = _Kernels(is_rare=True)
        self.general = _Kernels(is_rare=False)
        self.witnessing: Witnessing | None = None
        self.forgiver: Forgiver | None = None
        self.witnesses = 0  # this and the next two count the open `with` blocks that ask for each
        self.strict = 0
        self.debuggers = 0


_thread = _Thread()
_state = _State()
_kept_alive: deque[list[object]] = deque(maxlen=8)


@contextmanager
def witnessing() -> Iterator[Witnessing]:
    """Run the witness for as long as the block lasts."""
    with _state.lock:
        witness = _state.witnessing or Witnessing(_pace)
        _state.witnessing = witness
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
        pdb: Stop in the debugger first, at your own line. There, `c` raises the error and `q` exits.
    """
    with _in_use("strict"), _in_use("debuggers", int(pdb)):
        yield


@contextmanager
def forgiving(forgiver: Forgiver) -> Iterator[None]:
    """Check as strict mode does, but overwrite a bad value and go on. Use it only where the results are dropped."""
    state = _state
    before = state.forgiver
    state.forgiver = forgiver
    try:
        with _in_use("strict"):
            yield
    finally:
        state.forgiver = before


@contextmanager
def _in_use(counter: str, count: int = 1) -> Iterator[None]:
    """Keep the kernels registered during the block, and add `count` to the field of `_State` that `counter` names."""
    state = _state  # `_after_fork` replaces the global
    with state.lock:
        setattr(state, counter, getattr(state, counter) + count)
        if not state.general.are_registered and (state.strict or not state.rare.are_registered):
            state.general.register(_call_now)
        if not state.rare.are_registered:
            state.rare.register(_call_now)
    try:
        yield
    finally:
        with state.lock:
            setattr(state, counter, getattr(state, counter) - count)
            if not (state.witnesses or state.strict):
                _unregister(state)


def _unregister(state: _State) -> None:
    state.general.unregister(_call_now)
    state.rare.unregister(_call_now)


def _call_now(calls: Iterable[Callable[[], object]]) -> bool:
    for call in calls:
        call()
    return True


def _pace() -> None:
    """Remove the kernels of general indexing while its time is spent, and bring them back afterwards.

    While its time is spent, this is called at each step and each rare op, whose kernels always stay.
    """
    state = _state
    with state.lock:
        witness = state.witnessing
        kernels = state.general
        if witness is None or state.strict or not state.witnesses:
            return
        if not witness.has_time_for_a_burst():
            kernels.unregister(call_while_others_wait)
        elif not kernels.are_registered:
            kernels.register(call_while_others_wait)
        witness.is_thinned = not kernels.are_registered
        if witness.is_thinned:
            witness.ring.pass_over()  # one count for all the calls that will now be missed


def _after_fork() -> None:
    """Remove the kernels: a loader's worker has no device, and must not write to the ring or pay for them."""
    global _state
    _unregister(_state)
    _state = _State()


@cache
def _kernels(is_rare: bool) -> dict[str, tuple[OpOverload, Callable[..., Any]]]:
    """Make a kernel for each op of the group. A composite op gets none, since its parts are dispatched too."""
    found = {}
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        rule = rule_name(packet)
        if name.startswith("aten::") and rule in OPERANDS and OPERANDS[rule].is_rare == is_rare:
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
            has_no_operand = any(each.name == "p" and str(each.type) == "float" for each in op._schema.arguments)
            if not (is_composite or has_no_operand):
                found[name] = op, hidden_from_dynamo(_kernel(op, rule))
    return found


def _kernel(op: OpOverload, rule: str) -> Callable[..., Any]:
    redispatch = op._handle.redispatch_boxed  # what `op.redispatch` calls, without its frame
    is_rare = OPERANDS[rule].is_rare
    defaults = bind(op, (), {})
    names = tuple(defaults)

    @passes_on
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if _thread.is_inside:
            return redispatch(keys & _BELOW, *args, **kwargs)
        _thread.is_inside = True
        entry = None
        try:
            witness = _state.witnessing
            if _state.strict or (keys.has(_CUDA) and witness is not None and witness.has_time(is_rare)):
                arguments = defaults | kwargs  # as `bind`, in half the time
                arguments.update(zip(names, args))  # noqa: B905
                with torch._C.DisableTorchFunction():
                    entry = _before(rule, arguments, sys._getframe().f_back)
            if is_rare and witness is not None and witness.is_thinned:
                _pace()
            return redispatch(keys & _BELOW, *args, **kwargs)
        except (RuntimeError, IndexError) as error:
            with torch._C.DisableTorchFunction(), suppress(Exception):
                _after(error, entry, rule, bind(op, args, kwargs), sys._getframe().f_back)
            raise
        finally:
            _thread.is_inside = False

    return kernel


def _before(rule: str, arguments: Arguments, frame: FrameType | None) -> int | None:
    """Check or copy the operands. Returns the ring's entry, if the call got one."""
    state = _state
    first = _first_of(arguments)
    if first is None or (first.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    if state.strict:
        check(rule, arguments, first.device, frame, stops=state.debuggers > 0, forgiver=state.forgiver)
    elif state.witnessing is not None and first.is_cuda:
        return state.witnessing.before_kernel(rule, arguments, first.device, frame)
    return None


def _after(error: Exception, entry: int | None, rule: str, arguments: Arguments, frame: FrameType | None) -> None:
    """Tell the witness that the op raised, unless the error is the device's."""
    witness = _state.witnessing
    first = _first_of(arguments)
    if witness is None or first is None or _OF_THE_DEVICE.search(str(error)):
        return
    if entry is not None:  # the host has refused the call, so no kernel saw these operands
        witness.ring.withdraw(entry)
    elif first.is_cpu or isinstance(error, OperandError):
        witness.after_error(rule, arguments, frame, gist(error))


def _first_of(arguments: Arguments) -> Tensor | None:
    """Return the first tensor, which says where the op runs, or None if it is no plain tensor with values."""
    first = next(filter(torch.is_tensor, arguments.values()), None)
    if first is None:
        return None
    if type(first).__torch_dispatch__ is not Tensor.__torch_dispatch__ or first.layout is not torch.strided:
        return None
    return None if first.is_meta or first.is_nested else first


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
