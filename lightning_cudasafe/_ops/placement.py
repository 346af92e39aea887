"""Work out, in a replay on the CPU, which tensors were on the device and whether the step asked about that."""

import dis
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from .._util.bugs import call_for_user
from .._util.errors import owner_of
from .._util.memory import is_dense
from .._util.shape_only_tensors import is_shape_only
from .ops import tensors_in

_on_host: set[StorageWeakRef] = set()


class Placement:
    """Tracks the storages that were on the device: the weights, what was sent there, and what was computed from them.

    A storage that it misses counts as on neither side. An error on that one still counts, unless the step catches it.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._on_device: set[StorageWeakRef] = set()
        self.sees_calls = True
        self.has_asked = False  # If the step asked where it runs, it may have taken another branch than in the run.

    @contextmanager
    def following(self) -> Iterator[None]:
        for side in (self._on_device, _on_host):
            side -= {storage for storage in side if storage.expired()}
        self._on_device |= _storages([*self._module.parameters(), *self._module.buffers()])
        trace_function = sys.gettrace()
        sys.settrace(self._see_call if self.sees_calls else trace_function)
        try:
            yield
        finally:
            sys.settrace(trace_function)

    def _see_call(self, frame: FrameType, event: str, argument: object) -> None:
        """Note whether the function may ask for its device.

        Only the user's code counts: libraries ask a great deal, mostly to choose between kernels that agree.
        """
        if owner_of(frame) == "user" and _could_ask(frame.f_code):
            self.has_asked = True

    def are_on_device(self, tensors: list[Tensor]) -> bool:
        """Whether all were on the device. Scalars are left out, since they mix with any device."""
        return _storages([tensor for tensor in tensors if tensor.dim()]) <= self._on_device

    def follow_op(self, given: list[Tensor], result: object) -> None:
        """Put the op's result on the side where its operands are."""
        storages = _storages(given)
        if storages & self._on_device:
            self._on_device.update(_storages(result))
        elif storages & _on_host:
            _on_host.update(_storages(result))

    def follow_call(self, function: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, Any]) -> object:
        """Make the call, and note a move to or from the device. Such a move shows only above the dispatcher."""
        if getattr(getattr(function, "__self__", None), "__name__", None) == "is_cuda":
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
            asker = next(frame for frame in frames if frame.f_code.co_name != "_is_cuda")  # of a shape-only replay
            self.has_asked |= owner_of(asker) != "framework"
        result = call_for_user(function, *args, **kwargs)
        target = kwargs.get("device", args[1] if function is Tensor.to and len(args) > 1 else None)
        if function is Tensor.cpu or (isinstance(target, str) and target == "cpu"):
            return _moved(result, self._on_device, _on_host)
        if function is Tensor.cuda or isinstance(target, (str, int, torch.device)):
            return _moved(result, _on_host, self._on_device)
        return result


def is_on_host(tensor: Tensor) -> bool:
    """Whether the step is known to have fetched it from the device, or made it from such tensors."""
    return bool(_on_host and tensor.dim() and _storages(tensor) & _on_host)


@cache
def _could_ask(code: CodeType) -> bool:
    """Whether the function may depend on the kind of device that it runs on.

    A comparison of devices cannot be observed: `torch.device` can be neither subclassed nor patched, and most reads of
    `x.device` only pass it on. So this reads the code, and errs towards yes. A false alarm costs one trial.
    """
    names = set(code.co_names)
    if names & {"is_cpu", "on_gpu", "get_device"} or _compares_a_device(code):
        return True
    values = (
        each for value in code.co_consts for each in (value if isinstance(value, (tuple, frozenset)) else [value])
    )
    words = {value.partition(":")[0] for value in values if isinstance(value, str)}
    compares_a_name = words & {"cuda", "cpu"} and names & {"type", "str", "startswith"}
    return bool(compares_a_name or ("cpu" in words and "autocast" in names))


def _compares_a_device(code: CodeType) -> bool:
    """Whether the name `device` occurs on either side of an `==`, a `!=` or an `in`."""
    mentions: list[tuple[int, int]] = []
    for instruction in dis.get_instructions(code):
        at = instruction.positions
        if at is None:
            continue
        start = (at.lineno or 0, at.col_offset or 0)
        is_equality = instruction.opname == "COMPARE_OP" and instruction.argval in ("==", "!=")
        if is_equality or instruction.opname == "CONTAINS_OP":
            end = (at.end_lineno or 0, at.end_col_offset or 0)
            if any(start <= mention <= end for mention in mentions):
                return True
        elif instruction.opname.startswith("LOAD_") and "device" in instruction.argrepr.replace(",", "").split():
            mentions.append(start)
    return False


def _moved(result: object, source: set[StorageWeakRef], target: set[StorageWeakRef]) -> object:
    if isinstance(result, Tensor) and _storages(result) & source:
        result = result.clone()  # on the CPU a move gives the same tensor
        source -= _storages(result)
    target |= _storages(result)
    return result


def _is_stored(tensor: Tensor) -> bool:
    return is_shape_only(tensor) or (is_dense(tensor) and torch._C._has_storage(tensor))  # not under vmap


def _storages(value: object) -> set[StorageWeakRef]:
    stored = (each for each in tensors_in(value) if _is_stored(each))
    return {StorageWeakRef(each.untyped_storage()) for each in stored}
