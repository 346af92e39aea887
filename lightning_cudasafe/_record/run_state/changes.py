"""What a run has changed in its objects that no `state_dict` holds: counters, averages, arrays, flags, generators.

Only what has changed is carried over, so a setting that the user has edited since stays as they wrote it. The result is
plain data, which `torch.load` accepts by default. `apply_changes.py` puts it back.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import Enum
from itertools import count, islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ..._bundle.containers import stored_attributes
from ..._bundle.run_state import MODEL, Kind, Node, Path, PathStep, SavedChanges
from ..._bundle.safe_reduce import is_proxy
from ..._util.code import is_users_module, users_bases
from ..._util.errors import headline
from ..._util.generators import read_generator
from ..._util.memory import is_dense
from .contents import OF_ANY_MODULE, checksum_of, is_resource
from .owners import Owners

SEQUENCES = (list, tuple, deque, set, frozenset)
FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}  # of a defaultdict that is made anew

_VALUES = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)
_LONG = 512  # items. A longer collection is compared by a sample of them, and saved whole
_LONG_OF_TENSORS = 2**14  # as an average of the weights is, whose tensors change in place
_MOST_PARTS = 200_000  # of long collections, in one reading
_CHECKED_BYTES = 2**22  # of an array. A larger one is compared by a sample
_DEEPEST = 48  # steps in a path
_MOST_TRANSFORMS = 64  # in a dataset's list of them
_MOST_NUMBERS = 4  # in a tuple that counts as a setting of a dataset
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE, which every class that is written in Python has
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_MISSING = object()


def parts_of(value: Any) -> dict[PathStep, Any]:
    """Return an object's attributes and items, read as they are stored."""
    parts = {(True, name): part for name, part in stored_attributes(value).items()}
    base = base_among(type(value), (dict, *SEQUENCES))
    if base is None:
        return parts
    items = dict.items(value) if base is dict else enumerate(base.__iter__(value))
    return parts | {(False, key): part for key, part in items}


def base_among(kind: type, bases: Iterable[type]) -> Any:
    """Return the first of `bases` that the class derives from, or None."""
    return next((base for base in bases if issubclass(kind, base)), None)


class Changes:
    """Finds what has changed in the owners, by a fingerprint of each part from when it was first seen.

    A part that has once differed always counts as changed.
    """

    def __init__(
        self,
        find_owners: Callable[[], Owners],
        is_ignored: Callable[[Any], bool],
        bookkeeping_of: Callable[[Any], Collection[str]],
        resumed: Iterable[Path] = (),
    ) -> None:
        """`resumed` are the changes that this run takes over from an earlier one."""
        self._find_owners = find_owners
        self.is_ignored = is_ignored
        self.bookkeeping_of = bookkeeping_of
        self.first: dict[Path, object] = {}
        self.first_steps: dict[Path, list[PathStep]] = {}
        self.remade: dict[Path, object] | None = None  # what cannot be saved, as the start hooks left it
        self.logs: dict[Path, list[object] | None] = dict.fromkeys(resumed)  # None for a list that is no log
        owners = find_owners()
        self._known = {*owners.values(), *owners.managed}
        _Reading(self, 0, new=self._known).read(owners)

    def note(self, remade: Collection[str], others: Collection[str]) -> None:
        """Take new first fingerprints of some owners: those that were `remade`, and those of `others` that are new."""
        new = {*remade, *set(others) - self._known}
        self._known |= new
        _Reading(self, 0, new=new).read(self._find_owners())

    def whole(self, room: float) -> SavedChanges:
        """Return all that has changed.

        `room` is in bytes, for what a snapshot would not hold anyway. Whatever exceeds it is listed as lost.
        """
        return self._read(_Reading(self, room))

    def of_this_rank(self, room: float) -> SavedChanges:
        """Return all that has changed, with the module's buffers too, which differ between ranks.

        Tensors that exceed `room` are taken from another rank.
        """
        return self._read(_Reading(self, room, is_of_a_rank=True))

    def _read(self, reading: "_Reading") -> SavedChanges:
        try:
            owners = self._find_owners()
            nodes = reading.read(owners)
        except Exception as error:  # another thread may be changing something. The snapshot still serves a replay
            return {"nodes": {}, "tensors": {}, "lost": [f"something that could not be read ({headline(error)})"]}
        self._known.update(owners.variables)
        if self.remade is None:  # a resumed run's start hooks make these again
            self.remade = reading.unsaved
        unsaved = [path for path, fingerprint in reading.unsaved.items() if self.remade.get(path) != fingerprint]
        lost = [f"{_in_words(path)}, which cannot be saved" for path in unsaved]
        lost += [f"{_in_words(path)}, which is too large" for path in reading.too_large]
        lost += [f"{_in_words(path)}, which may already hold the next batch" for path in reading.ahead]
        return {"nodes": nodes, "tensors": reading.tensors, "lost": lost}


def leave_out(saved: SavedChanges, attributes: Collection[str]) -> None:
    """Drop the tensors under these attributes of the model, which are too large, and list them as lost."""
    paths = [path for path in saved["tensors"] if path[0] == MODEL and path[1][1] in attributes]
    saved["lost"] += [f"{name}, which is too large" for name in {_in_words(path[:2]) for path in paths}]
    for path in paths:
        del saved["tensors"][path]


class _Reading:
    """One walk over the owners. Of those that are `new`, it only takes the first fingerprints."""

    def __init__(self, changes: Changes, room: float, *, new: Collection[str] = (), is_of_a_rank: bool = False) -> None:
        self.tensors: dict[Path, Tensor] = {}
        self.unsaved: dict[Path, object] = {}
        self.too_large: list[Path] = []
        self.ahead: list[Path] = []  # what collating the batch in hand may have changed, and would change once more
        self._changes = changes
        self._room = room
        self._new = new
        self._is_first = False
        self._is_of_a_rank = is_of_a_rank
        self._parts_left = _MOST_PARTS
        self._paths: dict[int, Path] = {}  # of each object, where it was met first
        self._weights: set[int] = set()
        self._in_long = 0  # how many long collections the walk is in

    def read(self, owners: Owners) -> dict[Path, Node]:
        self._paths = {id(owner): (name,) for name, owner in (owners.managed | owners.objects).items()}
        self._note_weights(owners.objects[MODEL], (MODEL,))
        nodes: dict[Path, Node | None] = {}
        for name, value in owners.values().items():
            self._is_first = name in self._new
            if name in owners.objects or not self._is_a_log(value, (name,)):
                node = self._node(value, (name,), is_whole=False)
                nodes[name,] = node
                if node and name in owners.collating:
                    self._note_ahead(value, node, (name,))
        for name, omitted in owners.frameworks_own.items():
            self._is_first = name in self._new
            nodes[name,] = self._attributes(owners.managed[name], (name,), omitted)
        return {path: node for path, node in nodes.items() if node is not None}

    def _is_a_log(self, value: object, path: Path) -> bool:
        """Whether it is a list that has only been appended to. Such results belong to this process, and are not saved.

        A list of arrays is never a log, since it may be an average of the weights.
        """
        if type(value) is not list:
            return False
        if value and issubclass(type(value[0]), (Tensor, np.ndarray)) and value[0].ndim:
            return False
        if self._new:  # the start hooks are yet to run
            return True
        now = list(map(_fingerprint, value[:_LONG]))
        earlier = self._changes.logs.get(path, [])
        is_log = earlier is not None and now[: len(earlier)] == earlier
        self._changes.logs[path] = now if is_log else None
        return is_log

    def _note_ahead(self, value: object, node: Node, path: Path) -> None:
        """Note the changed state of a collate function that may already reflect the next batch.

        A loader's place has a collate object's numbers and generators from before the batch, and nothing else.
        """
        if node[0] == Kind.ANNOTATED:
            node = node[-1]
        kind = node[0]
        if kind == Kind.OBJECT and callable(value):
            changed = node[3]
            parts = parts_of(value)
            self.ahead += [(*path, step) for step in changed if _is_container(parts.get(step))]
        elif kind != Kind.LINK and (_is_container(value) or kind != Kind.OBJECT):
            self.ahead.append(path)

    def _note_weights(self, module: nn.Module, path: Path) -> None:
        """Give each weight its path before the walk, so that an attribute which refers to one is saved as a link."""
        own = vars(module)
        for table in _MODULE_TABLES:
            if not isinstance(own.get(table), dict):
                continue
            for name, part in own[table].items():
                if part is None or id(part) in self._paths:
                    continue
                self._paths[id(part)] = (*path, (True, table), (False, name))
                is_saved = name not in own["_non_persistent_buffers_set"] and not self._is_of_a_rank
                if table == "_modules":
                    self._note_weights(part, self._paths[id(part)])
                elif table == "_parameters" or is_saved:
                    self._weights.add(id(part))

    def _node(self, value: Any, path: Path, is_whole: bool) -> Node | None:
        """Return the node that saves this value, or None if it has not changed. With `is_whole`, save it anyway."""
        kind = type(value)
        if kind in _VALUES:
            return self._if_changed(path, (kind, repr(value)), (Kind.VALUE, value), is_whole)
        if issubclass(kind, Enum):
            node = Kind.MEMBER, kind.__module__, kind.__qualname__, value._name_
            return self._if_changed(path, node, node, is_whole)
        if issubclass(kind, np.generic):
            return self._array(value, path, is_whole)
        first_path = path if kind is tuple else self._paths.setdefault(id(value), path)
        if first_path != path:
            return self._if_changed(path, first_path, (Kind.LINK, first_path), is_whole)
        if id(value) in self._weights:
            weight = self._if_changed(path, value.requires_grad, (Kind.WEIGHT, value.requires_grad), is_whole)
            return self._annotated(value, path, weight)
        if is_proxy(kind) or self._changes.is_ignored(value) or issubclass(kind, DataLoader):
            return None
        if issubclass(kind, Tensor) and is_dense(value):
            return self._annotated(value, path, self._tensor(value, path, is_whole))
        if kind is FunctionType and is_users_module(str(value.__module__)):
            return self._annotated(value, path, self._note_unsaved(value, path, is_whole))
        if issubclass(kind, np.ndarray) and not (value.dtype.hasobject or value.dtype.names):
            return None if issubclass(kind, np.memmap) else self._array(value, path, is_whole)
        if generator := read_generator(value):
            return self._if_changed(path, generator, (Kind.GENERATOR, generator), is_whole)
        if issubclass(kind, Dataset):
            return self._dataset(value, path)
        if not issubclass(kind, (dict, *SEQUENCES, nn.Module)) and is_resource(value):
            return None
        if can_be_rebuilt(kind) and len(path) < _DEEPEST:
            return self._object(value, path, is_whole)
        return self._note_unsaved(value, path, is_whole)

    def _annotated(self, value: object, path: Path, node: Node | None) -> Node | None:
        """Add to the node of a tensor or a function the attributes that were put on it.

        A library's subclass of Tensor is left alone, since it keeps its own workings in its attributes.
        """
        is_plain = type(value) in (Tensor, nn.Parameter, FunctionType) or users_bases(type(value))
        attributes = self._attributes(value, path) if is_plain else None
        return (Kind.ANNOTATED, node or (Kind.KEPT,), attributes) if attributes else node

    def _attributes(self, value: object, path: Path, omitted: Collection[str] = ()) -> Node | None:
        """Return the changed attributes of an object that each start of the script makes for itself."""
        parts = {(True, name): part for name, part in vars(value).items() if name not in omitted}
        return self._parts(value, parts, path, is_whole=False)

    def _if_changed(self, path: Path, fingerprint: object, node: Node, is_whole: bool) -> Node | None:
        return node if self._has_changed(path, fingerprint) or is_whole else None

    def _has_changed(self, path: Path, fingerprint: object) -> bool:
        first = self._changes.first
        if self._is_first:
            first[path] = fingerprint
        elif first.get(path, _MISSING) != fingerprint:
            first.pop(path, None)
            return True
        return False

    def _note_unsaved(self, value: object, path: Path, is_whole: bool) -> Node | None:
        """Note a value that cannot be saved, if it has changed. It gets no node."""
        function = value.__func__ if type(value) is MethodType else value
        fingerprint: object = function.__code__ if type(function) is FunctionType else id(value)
        if type(value) is count:
            fingerprint = repr(value)
        if self._has_changed(path, fingerprint) or is_whole:
            self.unsaved[path] = fingerprint
        return None

    def _tensor(self, tensor: Tensor, path: Path, is_whole: bool) -> Node | None:
        version = 0 if tensor.is_inference() else tensor._version
        if tensor.is_cpu:
            is_sampled = tensor.nbytes > _CHECKED_BYTES
            checksum = checksum_of(tensor, _CHECKED_BYTES)
            fingerprint: object = tensor.dtype, tensor.shape, is_sampled and version, checksum
        else:
            fingerprint = id(tensor), version
        is_in_snapshot = path[0] == MODEL and not (self._in_long or self._is_of_a_rank)
        # A write through `.data` leaves no trace on the host, so one on the device is saved wherever there is room.
        is_cheap = not tensor.is_cpu and (is_in_snapshot or tensor.nbytes <= self._room)
        if not (self._has_changed(path, fingerprint) or is_whole or is_cheap) or self._is_first:
            return None
        if is_in_snapshot or self._has_room(tensor.nbytes, path):
            self.tensors[path] = tensor.detach()
        return Kind.TENSOR, not tensor.is_cpu, tensor.requires_grad if isinstance(tensor, nn.Parameter) else None

    def _array(self, value: object, path: Path, is_whole: bool) -> Node | None:
        array = np.asarray(value)
        node = Kind.ARRAY, array.dtype.str, array.shape, isinstance(value, np.generic)
        if not (self._has_changed(path, (node, checksum_of(array, _CHECKED_BYTES))) or is_whole):
            return None
        if self._has_room(array.nbytes, path):
            self.tensors[path] = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
        return node

    def _has_room(self, size: int, path: Path) -> bool:
        if size <= self._room:
            self._room -= size
            return True
        if not self._is_of_a_rank:
            self.too_large.append(path)
        return False

    def _dataset(self, dataset: object, path: Path) -> Node | None:
        """Save only the numbers in a dataset.

        Once its data has changed, an integer may describe a shard, which is not carried over.
        """
        attributes = stored_attributes(dataset)
        data = [_fingerprint(part) for part in attributes.values() if not _is_numbers(part, (float, int))]
        kinds = (float,) if self._has_changed(path, data) else (float, int)
        numbers = {(True, name): part for name, part in attributes.items() if _is_numbers(part, kinds)}
        nodes = self._nodes(numbers, path, is_whole=False)
        for name, part in attributes.items():
            if node := self._transforms(part, (*path, (True, name))):
                nodes[True, name] = node
        return _object_node(dataset, nodes, []) if nodes else None

    def _transforms(self, part: Any, path: Path) -> Node | None:
        """Save the numbers in an inner dataset, a transform, or a short list of transforms."""
        kind = type(part)
        if kind is list and len(part) <= _MOST_TRANSFORMS:
            found = {
                (False, at): self._transforms(each, (*path, (False, at)))
                for at, each in enumerate(part)
                if callable(each)
            }
            nodes = {step: node for step, node in found.items() if node}
            return _object_node(part, nodes, []) if nodes else None
        is_holder = issubclass(kind, Dataset) or (callable(part) and can_be_rebuilt(kind) and not is_proxy(kind))
        if not is_holder:
            return None
        first_path = self._paths.setdefault(id(part), path)
        return self._dataset(part, path) if first_path == path else None

    def _object(self, value: object, path: Path, is_whole: bool) -> Node | None:
        kind = type(value)
        base = base_among(kind, (dict, *SEQUENCES))
        if base and _is_long(value, base) and path[-1] != (True, "_modules"):
            return self._long(value, base, path, is_whole)
        parts = self._state_of(value, path)
        if not (base or issubclass(kind, nn.Module) or users_bases(kind)):
            if any(map(_is_handle, parts.values())):
                return None  # a client of some service, which each start makes for itself
            if any(map(_is_native, parts.values())):  # as in a DataFrame, whose other attributes are caches
                return self._note_unsaved(value, path, is_whole)
        is_whole |= self._has_changed(path, (kind, len(parts) if base in SEQUENCES else None))
        return self._parts(value, parts, path, is_whole)

    def _parts(self, value: object, parts: dict[PathStep, Any], path: Path, is_whole: bool) -> Node | None:
        if self._is_first:
            self._changes.first_steps[path] = list(parts)
        gone = [step for step in self._changes.first_steps.get(path, ()) if step not in parts]
        nodes = self._nodes(parts, path, is_whole)
        if is_whole:
            return _object_node(value, nodes, None)
        return _object_node(value, nodes, gone) if nodes or gone else None

    def _long(self, value: Any, base: Any, path: Path, is_whole: bool) -> Node | None:
        """Compare a long collection by a sample of its items, and save all of it if that has changed."""
        length = base.__len__(value)
        sample = islice(_items(value, base), 0, None, length // _MOST_PARTS + 1)
        fingerprint = length, hash(tuple(map(_fingerprint, sample)))
        if not (self._has_changed(path, fingerprint) or is_whole):
            return None
        self._parts_left -= length
        if self._parts_left < 0:
            self.too_large.append(path)
            return None
        self._in_long += 1
        nodes = self._nodes(self._state_of(value, path), path, is_whole=True)
        self._in_long -= 1
        return _object_node(value, nodes, None)

    def _nodes(self, parts: dict[PathStep, Any], path: Path, is_whole: bool) -> dict[PathStep, Node]:
        nodes = {step: self._node(part, (*path, step), is_whole) for step, part in parts.items()}
        return {step: node or (Kind.KEPT,) for step, node in nodes.items() if node or is_whole}

    def _state_of(self, value: object, path: Path) -> dict[PathStep, Any]:
        """Return an object's parts, without the framework's own attributes."""
        omitted = {*OF_ANY_MODULE} if issubclass(type(value), nn.Module) else set()
        omitted.update(self._changes.bookkeeping_of(value))
        found: dict[PathStep, Any] = {}
        for (is_attribute, key), part in parts_of(value).items():
            if not (is_attribute and (key in omitted or _is_own_method(value, key, part))):
                found[is_attribute, self._key(key, path)] = part
        return found

    def _key(self, key: object, owner: Path) -> object:
        """Return a dict's key as plain data. A key that is an object, as in an optimizer, becomes a link."""
        if _is_plain_key(key):
            return key
        if isinstance(key, np.generic):  # it is equal to Python's number, and has the same hash
            return key.item()
        if id(key) in self._paths:
            return Kind.LINK, self._paths[id(key)]
        self._note_unsaved(key, (*owner, (False, id(key))), is_whole=False)
        return Kind.LINK, (id(key),)  # which leads nowhere


def can_be_rebuilt(kind: type) -> bool:
    """Whether an instance is no more than its attributes and its items."""
    if issubclass(kind, (type, ModuleType, FunctionType)):
        return False
    natives = [base for base in kind.__mro__[:-1] if not _is_written_in_python(base)]
    return all(issubclass(base, (dict, *SEQUENCES)) or base.__name__ == "SimpleNamespace" for base in natives)


def _is_written_in_python(kind: type) -> bool:
    """An extension can make a heap type too, but that has neither `__dict__` nor `__slots__`."""
    has_storage = bool(kind.__dictoffset__) or "__slots__" in vars(kind)
    return bool(kind.__flags__ & _HEAP_TYPE) and has_storage


def _is_own_method(owner: object, name: str, part: object) -> bool:
    """Whether an attribute is just the owner's method of that name.

    A wrapper leaves one behind when it puts the original back, as DDP's does for `forward`.
    """
    return type(part) is MethodType and part.__self__ is owner and part.__func__ is getattr(type(owner), name, None)


def _is_handle(part: object) -> bool:
    return type(part) not in (*_VALUES, dict, list, tuple, weakref.ref) and not callable(part) and is_resource(part)


def _is_native(part: object) -> bool:
    """Whether its data lies in an extension, out of our sight."""
    kind = type(part)
    is_readable = kind in (*_VALUES, weakref.ref) or issubclass(kind, (Tensor, np.ndarray, np.generic, Enum))
    return not (is_readable or callable(part) or can_be_rebuilt(kind) or read_generator(part))


def _items(collection: Any, base: Any) -> Iterator[object]:
    return iter(dict.values(collection)) if base is dict else base.__iter__(collection)


def _is_numbers(value: object, kinds: tuple[type, ...]) -> bool:
    """Whether it is one number of these kinds, or a few, such as an image's size."""
    numbers = value if type(value) is tuple and len(value) <= _MOST_NUMBERS else [value]
    return all(issubclass(type(each), kinds) for each in numbers)


def _is_container(value: object) -> bool:
    """Whether it can hold the user's data. In a library's object, such as a tokenizer, only caches change."""
    kind = type(value)
    return issubclass(kind, (list, dict, set, deque, Tensor, np.ndarray)) or bool(users_bases(kind))


def _is_long(collection: Any, base: Any) -> bool:
    if base in (set, frozenset):  # Their order differs in the next process, so no item can be saved alone.
        return True
    is_of_tensors = issubclass(type(next(_items(collection, base), None)), (Tensor, np.ndarray))
    return bool(base.__len__(collection) > (_LONG_OF_TENSORS if is_of_tensors else _LONG))


def _object_node(value: Any, parts: dict[PathStep, Node], gone: list[PathStep] | None) -> Node:
    kind = type(value)
    option = None  # what the constructor needs
    if kind is deque:
        option = value.maxlen
    elif kind is defaultdict:
        option = getattr(value.default_factory, "__name__", None)
    return Kind.OBJECT, kind.__module__, kind.__qualname__, parts, gone, option


def _is_plain_key(key: object) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else type(key) in _VALUES


def _fingerprint(item: Any) -> object:
    if type(item) in _VALUES:
        return repr(item)
    return id(item), len(item) if type(item) in (list, dict, set, deque) else None


def _in_words(path: Path) -> str:
    owner, *steps = path
    keys = [key for is_attribute, key in steps if not (is_attribute and key in _MODULE_TABLES)]
    return owner + "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in keys)
