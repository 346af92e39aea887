"""Just before an op's kernel, queue a copy of its operands to the host. Nothing here waits for the device."""

import math
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from types import FrameType

import torch
from torch import Tensor, nn

from .._bundle.witnesses import WitnessLog
from .._ops.ops import MASK_DTYPES, Arguments
from .._ops.reduction import reduced
from .._ops.rules.operands import OPERANDS, Operands
from . import ring
from .budget import TimeBudget
from .callers import Callers

_LARGEST_OPERAND = 2**18  # bytes. A larger one is reduced
_BYTES_IN_A_STEP = 3 * 2**20  # after which all but the smallest are reduced
_SMALLEST_REDUCED = 2**9
_LONGEST_CALL = 1e-3  # seconds. Any more was a wait for a full queue, which the op would have had too
_RARE_SHARE = 0.1  # of the run's time, for the rare ops
_GENERAL_SHARE = 0.01  # and for general indexing
_BURST = 0.25  # seconds that general indexing must have saved up before its kernels come back
_LONGEST_STEP = 30  # seconds. After that the script may have left its loop, and the step's bytes no longer count
_PORTABLE = 1  # the flag that pins memory for every device
_DTYPES = {each: str(each).removeprefix("torch.") for each in vars(torch).values() if isinstance(each, torch.dtype)}
_PLAIN = {int, bool, str, type(None)}


class _TooLarge(Exception):
    """An operand can be neither copied nor reduced."""


class Witnessing:
    """The witness of one process, with its ring, its time budgets, and the step that each thread is in."""

    def __init__(self, pace: Callable[[], None]) -> None:
        """`pace` is called at each step while general indexing is out of time. It removes or restores those kernels."""
        self.is_thinned = False  # general indexing has run out of time
        self._pace = pace
        self.ring = ring.Ring()
        self.callers = Callers()
        self._recorders: set[str] = set()
        self.has_saved_a_crash = False
        self.has_refusal_in_step = False
        self.on_unrecorded: Callable[[torch.device], None] | None = None  # called once, at an op with no recorder
        self._steps: dict[int, tuple[str, int]] = {}  # by thread: the recorder's run id, and the step's serial
        self._latest_step: tuple[str, int] | None = None  # for autograd's threads
        self._copied = 0  # bytes in this step
        self._step_began = -math.inf
        self._budgets = {True: TimeBudget(_RARE_SHARE), False: TimeBudget(_GENERAL_SHARE)}  # by whether the op is rare
        self._views: dict[torch.dtype, Tensor] = {}
        self._is_pinned: bool | None = None

    def begin_step(self, run_id: str, serial: int) -> None:
        step = run_id, serial
        self._steps[threading.get_ident()] = step
        self._latest_step = step
        self._copied = 0
        self._step_began = perf_counter()
        self.has_refusal_in_step = False
        if self.is_thinned:
            self._pace()

    @contextmanager
    def recording(self, run_id: str, model: nn.Module) -> Iterator[None]:
        """Note that a recorder follows the steps during the block, and name modules as parts of its model."""
        self._recorders.add(run_id)
        self.callers.names.use(model)
        try:
            yield
        finally:
            self._recorders.discard(run_id)
            self._steps = {thread: step for thread, step in dict(self._steps).items() if step[0] != run_id}
            self._latest_step = next(iter(self._steps.values()), None)

    def witness_log(self, run_id: str) -> WitnessLog:
        """Read the copies that have landed. This makes no device call."""
        return ring.read(self.ring.memory, run_id)

    def has_time(self, is_rare: bool) -> bool:
        """Whether one more call may be witnessed. If not, it is counted as passed over."""
        if self._budgets[is_rare].has_time(perf_counter()):
            return True
        self.is_thinned |= not is_rare
        self.ring.pass_over()
        return False

    def has_time_for_a_burst(self) -> bool:
        return self._budgets[False].has_time(perf_counter(), _BURST)

    def before_kernel(self, op: str, arguments: Arguments, device: torch.device, frame: FrameType | None) -> int | None:
        """Queue a copy of the call's operands. Returns the ring's entry, if the call got one."""
        if not (self._is_pinned or self._pin(device)):
            self.ring.pass_over()
            return None
        if self.on_unrecorded is not None and not self._recorders:
            start = self.on_unrecorded
            self.on_unrecorded = None
            start(device)
        began = perf_counter()
        try:
            return self._write(op, arguments, device, frame, None)
        except Exception:  # the device may be dead or full, which the op will say for itself
            self.ring.pass_over()
            return None
        finally:
            self._budgets[OPERANDS[op].is_rare].spend(min(perf_counter() - began, _LONGEST_CALL))

    def after_error(self, op: str, arguments: Arguments, frame: FrameType | None, message: str) -> None:
        """Copy the operands of a call that the CPU or strict mode has refused. They are on the host."""
        self.has_refusal_in_step = True
        try:
            self._write(op, arguments, torch.device("cpu"), frame, message)
        except _TooLarge:
            self.ring.pass_over()

    def _write(
        self, op: str, arguments: Arguments, device: torch.device, frame: FrameType | None, raised: str | None
    ) -> int | None:
        copies = _Copies(OPERANDS[op], arguments, device, self._largest())
        if not copies.tensors:
            return None
        caller, module = self.callers.find(frame)
        file, line = (caller.f_code.co_filename, caller.f_lineno) if caller else (None, 0)
        thread = threading.get_ident()
        # The public call for the stream takes 10 times as long. Every device's default stream is 0.
        stream = 0 if raised else torch._C._cuda_getCurrentRawStream(device.index)
        queue = device.index, stream, thread
        node = torch._C._current_autograd_node()
        step = self._steps.get(thread) or self._latest_step
        backward_of = node and node.name()
        note = pickle.dumps(  # the fields of a `ring.Note`
            (op, copies.described, file, line, module, step, queue, self.ring.passed_over, backward_of, raised)
        )
        last, last_start = copies.tensors[-1]
        found = self.ring.reserve(note, copies.size, last_start, last.nbytes)
        if found is None:
            self.ring.pass_over()
            return None
        entry, data = found
        self._copied += copies.size
        try:
            for tensor, start in copies.tensors:
                view = self._views.get(tensor.dtype)
                if view is None:
                    view = self._view(tensor.dtype)
                target = view.as_strided(tensor.shape, tensor.stride(), (data + start) // tensor.itemsize)
                target.copy_(tensor, True)  # without blocking. A keyword is slower
        except BaseException:
            self.ring.withdraw(entry)
            raise
        return entry

    def _largest(self) -> int:
        """Return the size in bytes above which an operand is reduced."""
        is_spent = self._copied > _BYTES_IN_A_STEP and perf_counter() - self._step_began < _LONGEST_STEP
        return _SMALLEST_REDUCED if is_spent else _LARGEST_OPERAND

    def _view(self, dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):  # it is written to outside that mode too
            self._views[dtype] = torch.frombuffer(self.ring.memory, dtype=dtype)
        return self._views[dtype]

    def _pin(self, device: torch.device) -> bool:
        """Pin the ring on first use, and return whether that worked.

        A copy into memory that is not pinned would wait. Torch's own pinned memory would abort when freed.
        """
        if self._is_pinned is None:
            memory = self._view(torch.uint8)
            with torch.cuda.device(device):  # or this would make a context on another GPU
                status = torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), len(memory), _PORTABLE)
                self._is_pinned = int(status) == 0
                if not self._is_pinned:
                    _clear_last_error(device)
        return self._is_pinned


class _Copies:
    """The dense tensors to copy for one call, each with its start, and a description of all the call's arguments."""

    __slots__ = ("_device", "_ignored", "_largest", "_operands", "described", "size", "tensors")

    def __init__(self, operands: Operands, arguments: Arguments, device: torch.device, largest: int) -> None:
        self.tensors: list[tuple[Tensor, int]] = []
        self.size = 0
        self._operands = operands
        self._device = device
        self._largest = largest
        self._ignored = arguments.get("ignore_index")
        names = operands.names if "p" in arguments or operands.names != ("p",) else ("self",)  # as in `bernoulli(x)`
        self.described = arguments.copy()
        for name, value in arguments.items():
            if type(value) not in _PLAIN:
                self.described[name] = self._describe(value, name if name in names else None)

    def _describe(self, value: object, operand: str | None) -> object:
        if isinstance(value, Tensor):
            layout = tuple(value.shape), value.stride(), _DTYPES[value.dtype]
            return layout + self._add(value, operand) if operand and value.numel() else layout
        if type(value) is not list:
            return value if type(value) in _PLAIN else None
        if operand and all(each is None or getattr(each, "dtype", None) in MASK_DTYPES for each in value):
            operand = None  # masks alone cannot be out of range
        return [self._describe(each, operand) for each in value]

    def _add(self, tensor: Tensor, name: str) -> tuple[tuple[int, ...], bool, int, int]:
        """Add an operand to those to copy, and return the fields that it adds in `Note.arguments`."""
        is_reduced = False
        if not tensor.is_contiguous() or tensor.nbytes > self._largest or tensor.device != self._device:
            tensor, is_reduced = self._fit_to_copy(tensor, name)
        start = self.size
        size = tensor.nbytes
        self.size += size + -size % ring.ALIGNMENT
        if self.size > ring.LARGEST_ENTRY:
            raise _TooLarge
        self.tensors.append((tensor, start))
        return tuple(tensor.shape), is_reduced, start, size

    def _fit_to_copy(self, tensor: Tensor, name: str) -> tuple[Tensor, bool]:
        """Return a small, contiguous form of the operand on the op's device, and whether it was reduced."""
        if not tensor.is_contiguous():
            tensor = _without_repeats(tensor)
        is_reduced = tensor.nbytes > self._largest
        if is_reduced:
            can_reduce = tensor.dtype not in MASK_DTYPES if name == "indices" else self._operands.by_element
            if not can_reduce:
                raise _TooLarge
            tensor = reduced(tensor, self._ignored, by_row=self._operands.by_row)
        if tensor.device != self._device:  # so that its copy lands in the device's order, as an index from the host
            if tensor.is_cpu:  # an upload would tie the user's pinned block to a stream, and freeing it could abort
                tensor = tensor.clone()
            tensor = tensor.to(self._device, non_blocking=self._device.type != "cpu")
        return tensor.contiguous(), is_reduced


def _without_repeats(tensor: Tensor) -> Tensor:
    """Undo `expand`, since an index is often expanded over the features that it picks."""
    shape = [min(size, 1) if stride == 0 else size for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())


def _clear_last_error(device: torch.device) -> None:
    """Launch a kernel, since torch reads and clears the last error after each launch.

    Otherwise the user's next kernel would report our failure to pin.
    """
    try:
        torch.zeros(1, device=device).add_(1)
    except RuntimeError:
        return
