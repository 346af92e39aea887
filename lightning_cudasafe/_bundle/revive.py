"""Rebuild what `pickling` took apart.

Pickles in bundles name this module and its functions, so their names and arguments are part of the format.
"""

import io
import linecache
import marshal
import math
import os
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, MemberDescriptorType
from typing import Any, BinaryIO, NoReturn, Self, TypedDict, TypeVar

import torch
from torch import Tensor, nn
from torch.jit import _serialization
from torch.utils._pytree import tree_map_only

from .._util.bugs import passes_on
from .._util.denials import note_denial
from .._util.errors import leak
from .._util.shape_only_tensors import shape_only_tensor
from . import tensorfile
from .byte_ranges import is_small
from .containers import ROOT
from .manifest import FROZEN, SnapshotInfo
from .unpickling import unpickle
from .withheld import revive_constants

T = TypeVar("T")

CPU = torch.device("cpu")
OTHER_PYTHON = "CUDASAFE_OTHER_PYTHON"  # set in a replay whose Python would crash on the bundle's bytecode

_RANDOM_BLOCK = 1_000_003  # a prime, so that no two rows are alike
_RANDOM_SCALE = 0.02  # a usual standard deviation for initial weights
_ADD = {list: "append", set: "add"}


class LoadedStep(TypedDict):
    """What a step's file holds."""

    batch: Any
    rng: dict[str, Any]  # the random states before the step
    settings: bytes  # the module's pickled attributes


class LoadedSnapshot(TypedDict, total=False):
    """What a snapshot holds. Besides `module` and `process`, the keys depend on the loop."""

    module: Any  # None if it could not be pickled
    weights: dict[str, Tensor]  # instead of the module
    process: list[Any]  # see process_state.py
    optimizers: Any  # a list, as the schedulers are. Both are None for a sharded Lightning run
    schedulers: Any
    gradients: list[tuple[nn.Parameter, Tensor]]
    guards: dict[str, str]  # the hooks that may change a step, with what each may change
    # Lightning
    scaler: dict[str, object] | None
    datamodule: object
    loaders: list[object]
    bookmark: Any  # a LoopPosition, once migrate.py has upgraded it
    plugins: list[tuple[object, dict[str, object]]]  # each one's class and settings
    callbacks: list[object]
    # A plain loop, and Hugging Face, which adds its Trainer
    models: dict[str, nn.Module]
    scalers: list[torch.amp.GradScaler]
    count: int  # of the step that is about to run
    functions: dict[int, Any]  # the step functions
    imported: dict[int, dict[str, object]]  # by function, its models and tensors that are globals of other modules
    later: Callable[[], "LoadedSnapshot"]  # a replay adds it, to load a snapshot that has more functions


@dataclass
class _Loading:
    """The tensors of the file that is being loaded."""

    stored: dict[str, Tensor]
    device: torch.device
    shape_only: bool
    built: dict[str, Tensor] = field(default_factory=dict)


_loading: ContextVar[_Loading] = ContextVar("loading")


def load(path: Path, device: torch.device = CPU) -> Any:
    """Load a file. The tensors that were on the run's device go to `device`."""
    return _unpickle(*tensorfile.read(path), device)


def load_step(path: Path, device: torch.device = CPU) -> LoadedStep:
    stored, structure = tensorfile.read(path)
    step = _unpickle(stored, structure, device)
    if "outline" in step:
        step["batch"] = _with_tensors(step.pop("outline"), ROOT, stored)
    return step


def load_snapshot(
    folder: Path, snapshot: SnapshotInfo, device: torch.device = CPU, *, shape_only: bool = False
) -> LoadedSnapshot:
    """Load a snapshot. With `shape_only`, the tensors that are trained, large or missing get no values."""
    return _unpickle(*read_snapshot(folder, snapshot), device, shape_only)


def read_snapshot(folder: Path, snapshot: SnapshotInfo) -> tuple[dict[str, Tensor], bytes]:
    """Return a snapshot's tensors and pickle. Its own copy of a tensor wins over the frozen one, which is older."""
    tensors, structure = tensorfile.read(folder / snapshot.file)
    if snapshot.frozen:
        frozen, _ = tensorfile.read(folder / FROZEN)
        tensors = frozen | tensors
    return tensors, structure


@passes_on
def _unpickle(stored: dict[str, Tensor], structure: bytes, device: torch.device, shape_only: bool = False) -> Any:
    token = _loading.set(_Loading(stored, device, shape_only))
    try:
        return unpickle(structure, Placeholder)
    finally:
        _loading.reset(token)


def _with_tensors(outline: Any, path: str, stored: dict[str, Tensor]) -> object:
    """Rebuild a batch from its containers, by putting each stored tensor at its path."""
    if type(outline) is dict:
        return {key: _with_tensors(child, f"{path}[{key!r}]", stored) for key, child in outline.items()}
    if type(outline) in (list, tuple):
        return type(outline)(_with_tensors(child, f"{path}[{at}]", stored) for at, child in enumerate(outline))
    return stored[path].clone() if path in stored else outline


class PlaceholderUsed(Exception):
    """The step needs something that was not saved."""


class Placeholder:
    """Stands for something that was not saved: a lock, a file, a dataset, the Trainer."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __repr__(self) -> str:
        return f"<a {self._kind} that was not saved>"

    def __enter__(self) -> Self:  # a replay has one thread, so a lock can do nothing
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    @passes_on
    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        note_denial(f"its {self._kind} could not be saved")
        raise PlaceholderUsed(f"the step uses a {self._kind}, which could not be saved")

    __call__ = __getitem__ = __iter__ = __next__ = _refuse

    @passes_on
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()


class DataPlaceholder(Placeholder):
    """Stands for a dataset, a loader or a large collection. It has its length and plain attributes, but no items."""

    def __init__(self, kind: str, length: int | None, described: dict[str, object]) -> None:
        vars(self).update(described, _kind=kind, _length=length)

    def __len__(self) -> int:
        return self._refuse() if self._length is None else int(self._length)

    def __bool__(self) -> bool:
        return bool(self._length != 0)

    def append(self, item: object) -> None:  # steps pile their outputs up for the epoch's end
        pass

    extend = append


class Muted(Placeholder):
    """Stands for a logger or a file being written. It accepts everything and writes nothing."""

    def _accept(self, *args: object, **kwargs: object) -> Any:
        return self

    __call__ = __getitem__ = __setitem__ = _accept

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self


class Disconnected(Muted):
    """Stands for a connection or a process. Its answers are missing, so the step may go another way than in the run."""

    def _accept(self, *args: object, **kwargs: object) -> Any:
        note_denial(f"its {self._kind} is not connected in a replay")
        return self

    __call__ = __getitem__ = __setitem__ = _accept


class Idle(Muted):
    """A stream, an event or a call that has nothing to do on the CPU."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__("stream or event")

    def elapsed_time(self, end: object) -> float:
        return 1.0  # not zero: steps divide by it


class Wrapper(nn.Module):
    """What is left of a compiled or sharded wrapper. It keeps the names of the modules inside as they were."""

    @passes_on
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return next(self.children())(*args, **kwargs)

    @passes_on
    def __getattr__(self, name: str) -> Any:
        if name in self._modules or not self._modules:
            return super().__getattr__(name)
        return getattr(next(self.children()), name)


class Parallel(Wrapper):
    """What is left of DistributedDataParallel or DataParallel."""

    no_sync = join = staticmethod(nullcontext)

    @passes_on
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        place = next((weight.device for weight in self.parameters()), CPU)
        args, kwargs = tree_map_only(Tensor, lambda each: each.to(place), (args, kwargs))  # as the real wrappers do
        return super().forward(*args, **kwargs)


class Unwatched(Muted):
    """Stands for what `watch` returned, which a step may refer to."""

    @passes_on
    def step(self, function: Callable[[object], T], batch: object) -> T:
        return function(batch)


def sharing(kind: Any) -> object:
    """Rebuild one of Accelerate's states, whose instances all share their attributes."""
    rebuilt = blank(kind)
    rebuilt.__dict__ = kind._shared_state
    return rebuilt


def optional_from_here() -> None:
    """Mark the rest of a pickle as dispensable. It may need missing code, as a tracker's callback does."""


def same(value: T) -> T:
    return value


@passes_on
def script(saved: bytes, tensors: dict[str, Tensor] | None = None, training: bool = False) -> nn.Module:
    """Rebuild a TorchScript module or function, with the tensors that it had at the snapshot."""
    module = _serialization.load(io.BytesIO(saved), map_location=_loading.get().device).train(training)
    for path, value in (tensors or {}).items():
        owner, _, name = path.rpartition(".")
        setattr(dict(module.named_modules())[owner], name, value)
    return module


def tensor(
    name: str | None,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    stride: tuple[int, ...] | None,
    on_device: bool,
    kind: type[Tensor],
    requires_grad: bool,
) -> Tensor:
    """Rebuild a tensor from the file that is being loaded. One that was left out is random, zero or shape-only."""
    loading = _loading.get()
    place = loading.device if on_device else CPU
    is_large = not is_small(torch.Size(shape).numel() * dtype.itemsize, is_floating=dtype.is_floating_point)
    if name in loading.built:
        data = loading.built[name]
    elif loading.shape_only and (is_large or requires_grad or name not in loading.stored):
        data = shape_only_tensor(shape, stride, dtype)
    elif name is None or name not in loading.stored:  # it was too large to save
        is_weight = name is None or issubclass(kind, nn.Parameter)
        data = (_random(shape) if is_weight else torch.zeros(shape)).to(place, dtype)
    elif is_large and stride in (None, torch.empty(shape, device="meta").stride()):
        # The file is mapped privately, so trials share each page until they write to it.
        data = loading.stored[name].view(dtype).view(shape).detach().to(place)
    else:
        data = torch.empty_strided(shape, stride, dtype=dtype) if stride else torch.empty(shape, dtype=dtype)
        if data.numel():
            data.copy_(loading.stored[name].view(dtype).view(shape))
        data = data.to(place)
    if name is not None:
        loading.built[name] = data
    return Tensor._make_subclass(kind, data, requires_grad)  # how Parameter wraps data, without a subclass's __new__


def _random(shape: tuple[int, ...]) -> Tensor:
    """Return random weights. They repeat one block, because drawing a large model whole takes minutes."""
    count = torch.Size(shape).numel()
    block = torch.randn(min(count, _RANDOM_BLOCK) or 1, generator=torch.Generator().manual_seed(0)) * _RANDOM_SCALE
    return block.repeat(math.ceil(count / len(block)))[:count].view(shape)


def attributes(target: object, state: dict[str, object]) -> None:
    """Set an object's attributes directly. `Tensor.__setstate__` would expect a legacy tuple."""
    vars(target).update(state)


def device() -> torch.device:
    return _loading.get().device


def generator(seed: int, state: bytes, on_device: bool) -> torch.Generator:
    place = _loading.get().device if on_device else CPU
    rebuilt = torch.Generator(place).manual_seed(seed)
    if not on_device or place != CPU:  # the CPU's generator cannot take a device's state
        rebuilt.set_state(torch.tensor(list(state), dtype=torch.uint8))
    return rebuilt


def stream(is_generic: bool) -> "torch.Stream | Idle":
    place = _loading.get().device
    if place == CPU:
        return Idle()
    module = torch if is_generic else torch.get_device_module(place)
    return module.Stream(place)


def event(is_generic: bool) -> "torch.Event | Idle":
    """Rebuild an event as one that has been recorded, since a step may time itself from the step before."""
    place = _loading.get().device
    if place == CPU:
        return Idle()
    rebuilt = (torch if is_generic else torch.get_device_module(place)).Event(enable_timing=True)
    rebuilt.record()
    return rebuilt


def code(marshalled: bytes, lines: list[str]) -> CodeType:
    """Rebuild code that was saved by value, with the text that it had, whatever has become of its file."""
    if os.environ.get(OTHER_PYTHON):
        raise ImportError("its code was compiled by another Python")
    rebuilt: CodeType = revive_constants(marshal.loads(marshalled))
    if lines:
        linecache.cache[rebuilt.co_filename] = (0, None, lines, rebuilt.co_filename)
    return rebuilt


def blank(kind: type, base: Any = object) -> Any:
    """Create an object without calling its class's `__new__` or `__init__`."""
    return base.__new__(kind)


def stored_state(target: object, state: tuple[dict[str, object], Any, list[Any]]) -> None:
    """Fill an object without calling any of its methods.

    `state` has its attributes, its built-in base class, and the items that it holds as an instance of that.
    """
    own, base, items = state
    for name, value in own.items():
        if isinstance(getattr(type(target), name, None), MemberDescriptorType):
            object.__setattr__(target, name, value)
        else:
            object.__getattribute__(target, "__dict__")[name] = value
    if base is not object:
        base.clear(target)
    for item in items:
        if issubclass(base, dict):
            base.__setitem__(target, *item)
        else:
            getattr(base, _ADD[base])(target, item)


def weak(target: object) -> weakref.ref[object]:
    """Rebuild a weak reference, and keep its target alive. Whatever did that in the run may not have been saved."""
    if target is None:
        return weakref.ref(set())
    leak(target)
    return weakref.ref(target)


def reopened(path: str, position: int) -> BinaryIO | Placeholder:
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError:
        return Placeholder("file")
    file.seek(position)
    return file
