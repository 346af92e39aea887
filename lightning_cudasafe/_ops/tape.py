"""Record the ops of some steps with their values, on the host, so that they can be walked backwards.

A tensor written in place leaves its old values on the tape. Undoing those writes on the way back shows
each op its operands as they were. Views are not recorded: elements are identified by their storage.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .._bundle.byte_ranges import is_small
from .._util.memory import is_dense
from .ops import Arguments, Op, is_view, map_tensors, short_name, tensors_in, written_names
from .sites import Site

StorageKey = tuple[int, int]  # its address, and the size of an element

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


def key(tensor: Tensor) -> StorageKey:
    """Identify the tensor's storage by its address, so that an array and the tensor made from it have the same key."""
    return tensor.untyped_storage().data_ptr(), tensor.element_size()


@dataclass
class TapeEntry:
    """One op, with its operands on the host and what it overwrote."""

    op: Op
    name: str
    arguments: Arguments
    site: Site
    written: list[Tensor]
    overwritten: list[Tensor]
    outputs: list[Tensor] = field(default_factory=list)

    def undo(self) -> None:
        for tensor, old in zip(self.written, self.overwritten, strict=True):
            if 0 not in tensor.stride() or tensor.is_contiguous():
                tensor.copy_(old)


@dataclass
class TapedStep:
    """One step's batch tensors and ops."""

    serial: int
    leaves: dict[str, Tensor]
    entries: list[TapeEntry] = field(default_factory=list)
    nbytes: int = 0
    has_gone_backward: bool = False


class Tape:
    """Holds the taped steps, and a copy on the host (a mirror) of each device storage that they touch."""

    def __init__(self, limit: int, essential: Collection[int], weights: Iterable[Tensor]) -> None:
        """Steps that are not `essential` are dropped above a quarter of `limit` bytes. Above `limit`, taping raises."""
        self._limit = limit
        self._essential = essential
        large = [each.shape for each in weights if is_dense(each) and not is_small(each.nbytes, is_floating=True)]
        self._weight_shapes = {*large, *(shape[::-1] for shape in large)}
        self._mirrors: dict[StorageWeakRef, torch.UntypedStorage] = {}
        self._earlier_bytes = 0  # of the steps before the present one
        self.steps: list[TapedStep] = []

    def begin_step(self, serial: int, leaves: dict[str, Tensor]) -> None:
        self._earlier_bytes = sum(step.nbytes for step in self.steps)
        for old in [step for step in self.steps if step.serial not in self._essential]:
            if self._earlier_bytes > self._limit // 4:
                self.steps = [step for step in self.steps if step is not old]
                self._earlier_bytes -= old.nbytes
        self._mirrors = {storage: mirror for storage, mirror in self._mirrors.items() if not storage.expired()}
        self.steps.append(TapedStep(serial, {path: self.host(leaf) for path, leaf in leaves.items()}))

    def host(self, tensor: Tensor) -> Tensor:
        """Return an alias on the host that keeps the tensor's present shape.

        A device tensor's alias lies in its mirror, which outlives the device.
        """
        if tensor.is_cpu:
            return tensor.detach()
        storage = StorageWeakRef(tensor.untyped_storage())
        if storage not in self._mirrors or self._mirrors[storage].nbytes() != tensor.untyped_storage().nbytes():
            self._mirrors[storage] = tensor.untyped_storage().cpu()
        alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return alias.set_(self._mirrors[storage], tensor.storage_offset(), tensor.shape, tensor.stride())

    def known_key(self, tensor: Tensor) -> StorageKey | None:
        """Return the tensor's key, or None if it has no mirror yet. This makes no device call."""
        if not is_dense(tensor):
            return None
        if tensor.is_cpu:
            return key(tensor)
        mirror = self._mirrors.get(StorageWeakRef(tensor.untyped_storage()))
        return None if mirror is None else (mirror.data_ptr(), tensor.element_size())

    def before(self, op: Op, arguments: Arguments, site: Site) -> TapeEntry | None:
        """Begin an entry for an op that is about to run. Returns None for an op that is not taped."""
        name = short_name(op)
        if is_view(op) or name in _UNINITIALISED:
            return None
        if not all(map(is_dense, tensors_in(list(arguments.values())))):
            return None
        aliases = {parameter: map_tensors(self.host, value) for parameter, value in arguments.items()}
        written = tensors_in([aliases[parameter] for parameter in written_names(op, arguments)])
        return TapeEntry(op, name, aliases, site, written, [tensor.clone() for tensor in written])

    def after(self, entry: TapeEntry, arguments: Arguments, result: object) -> None:
        """Complete the entry with the op's outputs, and add it to the step."""
        written = tensors_in([arguments[parameter] for parameter in written_names(entry.op, arguments)])
        for tensor in written:
            if not tensor.is_cpu:
                self.host(tensor).copy_(tensor)
        given = {key(tensor) for tensor in tensors_in(list(entry.arguments.values()))}
        returned = [self.host(tensor) for tensor in tensors_in(result) if is_dense(tensor)]
        fresh = [tensor for tensor in returned if key(tensor) not in given or not tensor.numel()]
        entry.outputs = fresh + [self.host(tensor) for tensor in written]
        self.steps[-1].has_gone_backward |= entry.site.backward
        if entry.outputs and not self._is_healthy_update(entry):
            self.steps[-1].entries.append(entry)
            self.steps[-1].nbytes += sum(tensor.nbytes for tensor in entry.outputs + entry.overwritten)
            if self._earlier_bytes + self.steps[-1].nbytes > self._limit:  # the system would kill the job instead
                raise MemoryError

    def _is_healthy_update(self, entry: TapeEntry) -> bool:
        """Whether the op is part of a finite update of large weights, which can be left off the tape.

        An update's temporaries are a dozen times the weights, and only NaN is followed into them.
        """
        step = self.steps[-1]
        tensors = entry.outputs + entry.overwritten
        if step.serial in self._essential or not step.has_gone_backward or torch.is_grad_enabled():
            return False
        is_update = any(each.shape in self._weight_shapes for each in entry.outputs)
        return is_update and all(
            each.is_floating_point() and each.itemsize > 1 and each.sum().isfinite() for each in tensors
        )
