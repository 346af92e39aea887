"""Take a batch or a module apart into a pickle and its tensors, without reading the device."""

import copyreg
import io
import linecache
import marshal
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize
from torch.optim import Optimizer

from .._util.device import plain_properties
from .._util.errors import headline
from .._util.memory import Buffer, host_bytes, is_dense
from .._util.patches import without_wrappers
from .._util.secret_rules import Naming, naming_of
from . import revive, wrappers
from .handles import reduce_handle
from .identities import places_of_addresses
from .safe_reduce import Reduction, as_stored, is_proxy, reduce_quietly, with_state
from .scrubbing import scrubbed, scrubbed_name
from .tensorfile import file_order, header

LeaveOut = Callable[[object], bool | revive.Placeholder]
Reducer = Callable[[object], Reduction | None]
Overrides = Mapping[int, Mapping[str, object]]  # by an object's id, what is saved in place of some of its attributes

_MOST_SPAN_PER_ELEMENT = 16  # a strided tensor with wider gaps is rebuilt as a contiguous one
_REFUSALS = (TypeError, ValueError, RuntimeError, AttributeError, pickle.PickleError)


@dataclass(frozen=True)
class Pickled:
    """A pickle, and the tensors that were left out of it."""

    structure: bytes
    tensors: dict[str, Tensor]  # the live ones, in file order: copy them before anything else runs
    placeholders: list[str]
    lost_modules: list[str]
    surprises: list[str]  # errors other than a refusal to be pickled

    @property
    def nbytes(self) -> int:
        return len(self.structure) + sum(t.nbytes for t in self.tensors.values())

    def buffers(self) -> Iterator[Buffer]:
        """Return the pieces of the whole file without its secrets, for a bundle."""
        structure = scrubbed(self.structure)
        tensors = {scrubbed_name(name): tensor for name, tensor in self.tensors.items()}
        return replace(self, structure=structure, tensors=tensors).raw_buffers()

    def raw_buffers(self) -> Iterator[Buffer]:
        """Yield the pieces of the whole file, secrets included. It waits for each tensor that is on the device."""
        yield header(self.tensors, self.structure)
        yield from map(host_bytes, self.tensors.values())
        yield self.structure

    def write(self, path: Path) -> int:
        """Write the file for another process of ours, secrets included, and return its size."""
        with path.open("wb") as file:
            file.writelines(self.raw_buffers())
            return file.tell()


def take_apart(
    value: object,
    names: Mapping[int, str],
    *,
    leave_out: LeaveOut = lambda value: False,
    reducer: Reducer | None = None,
    optimizer_state: bool = True,
    weights: bool = True,
    replacements: Overrides | None = None,
) -> Pickled:
    """Pickle a value, and keep its tensors beside the pickle.

    `names` maps the ids of tensors to their keys in the file. What `leave_out` picks becomes a placeholder, which
    `leave_out` may supply. `reducer` is asked first how to pickle any other object.
    """
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, names, leave_out, optimizer_state, weights, reducer, replacements)
    pickler.dump(value)
    structure = buffer.getvalue()
    if places := places_of_addresses(pickler, structure):
        structure += pickle.dumps(places)
    tensors = file_order(pickler.tensors)
    return Pickled(structure, tensors, sorted(pickler.placeholders), pickler.lost_modules, pickler.surprises)


def take_small_apart(value: object, limit: int) -> bytes | None:
    """Return a value's pickle, or None if it exceeds `limit` bytes, holds a tensor or cannot be saved whole."""
    if type(value) in (bool, int, float, type(None)):
        return pickle.dumps(value)

    def leave_out(part: object) -> bool:
        if isinstance(part, (Tensor, nn.Module)) or reduce_handle(part):
            raise OverflowError
        return False

    with suppress(OverflowError, RecursionError, pickle.PickleError):
        if not is_larger_than(limit, value, leave_out):
            pickled = take_apart(value, {})
            return None if pickled.placeholders else pickled.structure
    return None


def is_larger_than(limit: int, value: object, leave_out: LeaveOut) -> bool:
    """Return whether a value takes more than `limit` bytes. It stops early, so asking about a whole corpus is cheap."""
    pickler = _Pickler(_Bounded(limit), {}, leave_out, optimizer_state=True, weights=True)
    try:
        pickler.dump(value)
    except OverflowError:
        return True
    return sum(tensor.nbytes for tensor in pickler.tensors.values()) > limit


class _Bounded(io.BytesIO):
    """A file that keeps nothing, and raises OverflowError once more than its limit has been written."""

    def __init__(self, limit: int) -> None:
        self._room = limit

    def write(self, data: Any) -> int:
        size = memoryview(data).nbytes
        self._room -= size
        if self._room < 0:
            raise OverflowError
        return size


class _Pickler(cloudpickle.Pickler):
    """A pickler that sets tensors aside, and puts a placeholder where an object cannot be saved."""

    def __init__(
        self,
        file: io.BytesIO,
        names: Mapping[int, str],
        leave_out: LeaveOut,
        optimizer_state: bool,
        weights: bool,
        reducer: Reducer | None = None,
        replacements: Overrides | None = None,
    ) -> None:
        super().__init__(file, protocol=5)
        self._names = names
        self._leave_out = leave_out
        self._reducer = reducer
        self._optimizer_state = optimizer_state
        self._weights = weights
        self._name_by_memory: dict[tuple[object, ...], str] = {}
        self.tensors: dict[str, Tensor] = {}
        self.placeholders: set[str] = set()
        self.lost_modules: list[str] = []
        self.surprises: list[str] = []
        self._replacements = replacements or {}

    def dump(self, value: object) -> None:
        """Pickle a value, with the script's classes and functions by value.

        In a spawned rank the script is named `__mp_main__`, which cloudpickle takes for an importable module.
        """
        script = sys.modules["__main__"]
        if script.__name__ != "__mp_main__" or script.__name__ in cloudpickle.list_registry_pickle_by_value():
            super().dump(value)
            return
        cloudpickle.register_pickle_by_value(script)
        try:
            super().dump(value)
        finally:
            cloudpickle.unregister_pickle_by_value(script)

    def reducer_override(self, value: object) -> object:
        if is_proxy(type(value)):  # `isinstance` would make it load its target
            return as_stored(value, object)
        if isinstance(value, (type, FunctionType)):
            by_value = super().reducer_override(value)
            if by_value is NotImplemented:
                return by_value
            if isinstance(value, type):
                return _without_our_patches(value, by_value)
            instead = self._replacements.get(id(value))
            return wrappers.reduce_function(value) or _with_overrides(value, by_value, instead)
        if isinstance(value, CodeType):  # cloudpickle would drop the file name
            return revive.code, (marshal.dumps(value), linecache.getlines(value.co_filename))
        if type(value) in self.dispatch_table and not isinstance(value, io.IOBase):
            return NotImplemented
        left_out = self._leave_out(value)
        if isinstance(left_out, revive.Placeholder):
            self.placeholders.add(left_out._kind)
            return revive.blank, (type(left_out),), vars(left_out)
        if left_out:
            return self._placeholder(value)
        try:
            reduced = (self._reducer and self._reducer(value)) or self._reduce(value)
        except Exception as error:
            if isinstance(value, nn.Module):
                self.lost_modules.append(type(value).__name__)
            elif not isinstance(error, _REFUSALS):
                self.surprises.append(f"{type(value).__name__} raises {headline(error)}")
            return self._placeholder(value)
        instead = self._replacements.get(id(value))
        if instead and len(reduced) > 2 and type(reduced[2]) is dict:
            return with_state(reduced, {name: instead.get(name, part) for name, part in reduced[2].items()})
        return reduced

    def _reduce(self, value: Any) -> Reduction | str:
        if isinstance(value, tuple) and _names_a_secret(type(value)):  # a tuple's pickle would not show the names
            return copyreg.__newobj_ex__, (type(value), (), value._asdict())  # type: ignore[attr-defined]
        if isinstance(value, Tensor) and is_dense(value):
            return self._tensor(value, type(value))
        if isinstance(value, Tensor) and _is_wrapper(value):  # its inner tensors are pickled here too
            return self._tensor(value, nn.Parameter) if self._is_left_out(value) else value.__reduce_ex__(self.proto)
        if isinstance(value, Tensor) and not (value.is_cpu or value.is_meta or is_lazy(value)):
            return value.detach().cpu().__reduce_ex__(self.proto)  # sparse and the like: rare, so it may block
        if isinstance(value, torch.device) and value.type not in ("cpu", "meta"):
            return revive.device, ()
        if isinstance(value, torch.Generator):
            state = value.get_state().numpy().tobytes()
            return revive.generator, (value.initial_seed(), state, value.device.type != "cpu")
        if isinstance(value, (torch.Stream, torch.cuda.Stream)):
            return revive.stream, (type(value) is torch.Stream,)
        if isinstance(value, (torch.Event, torch.cuda.Event)):
            return revive.event, (type(value) is torch.Event,)
        if type(value).__name__ == "_CudaDeviceProperties":
            return SimpleNamespace, (), plain_properties(value)
        if type(value).__name__ == "ProcessGroup" and value.size() == torch.distributed.get_world_size():
            return revive.same, (None,)  # the default group
        if (reduced := wrappers.reduce_wrapping(value)) is not None:
            return reduced
        if isinstance(value, Optimizer):
            return revive.blank, (type(value),), self._optimizer(value)
        reduced = wrappers.reduce_object(value) or reduce_handle(value)
        if reduced is not None:
            return reduced
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):  # these refuse to be pickled
            return revive.blank, (type(value),), vars(value)
        return reduce_quietly(value, self.proto)

    def _placeholder(self, value: object) -> Reduction:
        self.placeholders.add(type(value).__name__)
        return revive.Placeholder, (type(value).__name__,)

    def _optimizer(self, optimizer: Optimizer) -> dict[str, object]:
        # Its own __getstate__ drops a subclass's attributes. `step` is a scheduler's wrapper, bound by weak reference.
        state = {name: value for name, value in vars(optimizer).items() if name != "step"}
        return state if self._optimizer_state else state | {"state": type(optimizer.state)(dict)}

    def _is_left_out(self, tensor: Tensor) -> bool:
        return not self._weights and isinstance(tensor, nn.Parameter) and tensor.dim() > 1

    def _tensor(self, tensor: Tensor, kind: type) -> Reduction:
        name = None if self._is_left_out(tensor) else self._name(tensor)
        trains = tensor.requires_grad and tensor.is_leaf
        arguments = (name, tensor.dtype, tuple(tensor.shape), _stride_to_keep(tensor), not tensor.is_cpu, kind, trains)
        attributes = vars(tensor) if kind is type(tensor) else None
        return revive.tensor, arguments, attributes or None, None, None, revive.attributes

    def _name(self, tensor: Tensor) -> str:
        """Return a tensor's key in the file. Each piece of memory has one key, so that tied tensors stay tied."""
        memory = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_cpu, tensor.is_conj())
        if memory not in self._name_by_memory:
            name = self._names.get(id(tensor))
            if name is None or name in self.tensors:
                name = f"tensor {len(self.tensors)}"
            self._name_by_memory[memory] = name
            self.tensors[name] = tensor
        return self._name_by_memory[memory]


def _without_our_patches(kind: type, reduced: Any) -> Reduction:
    """Take our wrappers out of cloudpickle's reduction of a class. That of a built-in class has no state."""
    if len(reduced) < 3:
        return reduced
    attributes, slots = reduced[2]
    return with_state(reduced, (without_wrappers(kind, attributes), slots))


def _with_overrides(function: FunctionType, reduced: Any, instead: Mapping[str, object] | None) -> Reduction:
    """Put the values of `instead` in place of globals and closure variables, in cloudpickle's reduction."""
    if not instead:
        return reduced
    state, slots = reduced[2]
    cells = zip(function.__code__.co_freevars, slots["__closure__"] or (), strict=True)
    slots["__globals__"] = {name: instead.get(name, value) for name, value in slots["__globals__"].items()}
    closure = tuple(CellType(instead[name]) if name in instead else cell for name, cell in cells)
    slots["__closure__"] = closure or None
    return with_state(reduced, (state, slots))


def _names_a_secret(kind: type) -> bool:
    """Return whether a type is a named tuple with a field that may hold a secret."""
    return any(naming_of(name) is not Naming.OTHER for name in vars(kind).get("_fields", ()))


def _is_wrapper(tensor: Tensor) -> bool:
    """Return whether a tensor is of a subclass that keeps its data in other tensors, as a quantised weight does."""
    is_subclass = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return is_subclass and not tensor.is_nested and (hasattr(tensor, "__tensor_flatten__") or not tensor.data_ptr())


def _stride_to_keep(tensor: Tensor) -> tuple[int, ...] | None:
    """Return the strides to save, or None if the tensor is contiguous, its elements overlap or its gaps are wide."""
    if tensor.is_contiguous():
        return None
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return None
        span += stride * (size - 1)
    return tensor.stride() if span <= _MOST_SPAN_PER_ELEMENT * tensor.numel() else None
