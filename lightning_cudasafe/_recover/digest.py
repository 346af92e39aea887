"""Digest a script's objects and code, so that another process can tell whether it has the same ones.

The user's objects are read as they are stored, and none of their methods is called.
"""

import hashlib
import marshal
import os
import pickle
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from .._bundle.containers import stored_attributes
from .._bundle.safe_reduce import is_proxy, reduce_quietly
from .._record.run_state.contents import OF_ANY_MODULE, checksum_of, is_resource
from .._util.code import environment_named_by, functions_in, is_users_function, users_bases, variables_named_by
from .._util.memory import is_dense

_LARGEST_ARRAY = 2**30  # bytes
_MOST_OBJECTS = 100_000  # of one collection. Plain data is quick, and is always read whole
_DEEPEST = 48
_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_OF_A_LOADER = ("dataset", "batch_size", "drop_last", "sampler", "batch_sampler", "collate_fn", "generator")

_first_digests: dict[int, tuple[object, str]] = {}  # by id, each list or set with its digest when first met


def short(*parts: object) -> str:
    """Return a short digest of plain data."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


class Digester:
    """Digests objects and the user's code behind them. An object that is met again adds only its type's name.

    Attributes:
        code: The digest of each function of the user's that it has met, by name.
        variables: The digest of each global or class attribute that those functions name.
        values: The value of each of those variables.
    """

    def __init__(self, is_ignored: Callable[[object], bool]) -> None:
        self.code: dict[str, str] = {}
        self.variables: dict[str, str] = {}
        self.values: dict[str, object] = {}
        self._is_ignored = is_ignored
        self._met: dict[int, object] = {}
        self._named: deque[tuple[str, object]] = deque()  # variables that are still to be digested

    def of(self, value: object, depth: int = _DEEPEST) -> str:
        """Return a digest of the value and all that it holds."""
        kind = type(value)
        if kind in _SCALARS:
            return ascii(value)
        if kind is not tuple:  # Python shares equal tuples as it pleases
            if id(value) in self._met:
                return kind.__name__
            self._met[id(value)] = value
        if not depth or is_proxy(kind) or self._is_ignored(value):
            return kind.__name__
        try:
            self._note_class(kind)
            return short(kind.__qualname__, self._contents(value, depth - 1))
        except Exception:  # we cannot tell what it holds, so it is equal to nothing
            return uuid.uuid4().hex

    def of_tensor(self, tensor: Tensor, most_bytes: int) -> str:
        self._met[id(tensor)] = tensor
        if is_lazy(tensor) or tensor.is_nested:
            return type(tensor).__name__
        return short(tensor.dtype, tuple(tensor.shape), is_dense(tensor) and checksum_of(tensor, most_bytes))

    def pass_over(self, value: object) -> None:
        """Mark an object as met, because the caller digests its attributes one by one. Its class's code counts."""
        self._met[id(value)] = value
        self._note_class(type(value))

    def digest_variables(self) -> None:
        """Digest the variables that the code names.

        Call this last, so that an object which is also a global has been digested under its better name.
        """
        while self._named:
            name, value = self._named.popleft()
            if name not in self.variables:
                self.variables[name] = self._of_variable(value)
                self.values[name] = value

    def _of_variable(self, value: object) -> str:
        """Digest a variable, but a list or set only once in this process.

        Code appends its results to such a list, and that does not make a second `fit` another job.
        """
        if type(value) not in (list, set):
            return self.of(value)
        _, digest = _first_digests.setdefault(id(value), (value, self.of(value)))
        return digest

    def _contents(self, value: Any, depth: int) -> object:
        kind = type(value)
        if issubclass(kind, Tensor):
            return self.of_tensor(value, _LARGEST_ARRAY)
        if issubclass(kind, (np.ndarray, np.generic)):
            return self._array(value, depth)
        if issubclass(kind, (bytearray, memoryview, pickle.PickleBuffer)):
            return checksum_of(np.frombuffer(value, np.uint8), _LARGEST_ARRAY)
        if issubclass(kind, (type, ModuleType, Enum)):
            self._note_class(value if issubclass(kind, type) else kind)
            return value.name if issubclass(kind, Enum) else value.__name__
        if kind is FunctionType:
            return self._function(value, depth)
        if kind is MethodType:
            return self.of((value.__func__, value.__self__), depth)
        if issubclass(kind, (list, tuple, dict, set, frozenset, deque)):
            return self._items(value, depth), self._attributes(value, depth)
        if issubclass(kind, (nn.Module, DataLoader)) or users_bases(kind):
            return self._attributes(value, depth)
        if "__wrapped__" in stored_attributes(value):  # as a cached function has
            return self.of(value.__wrapped__, depth)
        return None if is_resource(value) else self._as_pickled(value, depth)

    def _array(self, array: np.ndarray | np.generic, depth: int) -> object:
        if isinstance(array, np.memmap) and array.filename and os.path.exists(array.filename):
            file = os.stat(array.filename)  # reading it all could take hours
            return array.shape, str(array.filename), array.offset, file.st_size, file.st_mtime_ns
        if array.dtype.hasobject:
            return self.of(array.tolist(), depth)
        return str(array.dtype), array.shape, checksum_of(array, _LARGEST_ARRAY)

    def _items(self, collection: Any, depth: int) -> object:
        kind = type(collection)
        if issubclass(kind, (set, frozenset)):  # their order differs from one process to the next
            return sorted(self.of(item, depth) for item in islice(collection, _MOST_OBJECTS))
        base: Any = next(base for base in (dict, list, tuple, deque) if issubclass(kind, base))
        items = list(dict.items(collection) if base is dict else base.__iter__(collection))
        if len(items) > _MOST_OBJECTS:
            with suppress(ValueError):  # it holds more than plain data
                return hashlib.sha256(marshal.dumps(items, 2)).hexdigest()
        stride = len(items) // _MOST_OBJECTS + 1
        return len(items), [self.of(item, depth) for item in items[::stride]]

    def _attributes(self, value: Any, depth: int) -> object:
        attributes = stored_attributes(value)
        if issubclass(type(value), DataLoader):  # the number of workers may follow the machine
            attributes = {name: attributes.get(name) for name in _OF_A_LOADER}
        elif issubclass(type(value), nn.Module):
            attributes = settings_of(value)
        return [(name, self.of(part, depth)) for name, part in attributes.items()]

    def _as_pickled(self, value: Any, depth: int) -> object:
        """Digest a library's object as pickle sees it, since the object may keep its state in C."""
        try:
            reduced = reduce_quietly(value, pickle.HIGHEST_PROTOCOL)
        except Exception:
            return self._attributes(value, depth)
        if isinstance(reduced, str):
            return reduced
        return [self.of(list(part) if isinstance(part, Iterator) else part, depth) for part in reduced[1:]]

    def _function(self, function: FunctionType, depth: int) -> object:
        if not is_users_function(function):
            return function.__qualname__, self.of(vars(function).get("__wrapped__"), depth)
        name = function.__qualname__
        self.code[name] = short(self.code.get(name), _instructions(function.__code__))  # lambdas share their name
        for namespace, variable in variables_named_by(function):
            self._named.append((f"{namespace['__name__']}.{variable}", namespace[variable]))
        for variable in filter(os.environ.__contains__, environment_named_by(function)):
            self._named.append((f"the variable {variable}", os.environ[variable]))
        closure = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                closure.append(self._of_variable(cell.cell_contents))
        return name, closure, self.of((function.__defaults__, function.__kwdefaults__), depth)

    def _note_class(self, kind: type) -> None:
        for base in users_bases(kind):
            if id(base.__mro__) in self._met:  # the class itself may have been met as a value
                continue
            self._met[id(base.__mro__)] = base
            for name, member in list(vars(base).items()):
                functions = tuple(functions_in(member))
                if functions or not name.startswith(("__", "_abc_")):
                    self._named.append((f"{base.__qualname__}.{name}", functions or member))


def settings_of(module: nn.Module) -> dict[str, Any]:
    """Return a module's attributes without torch's bookkeeping.

    Hooks are listed without their keys, which are numbers that count through the whole process.
    """
    attributes = stored_attributes(module)
    hooks = [hook for name in ("_forward_pre_hooks", "_forward_hooks") for hook in attributes.get(name, {}).values()]
    return {name: part for name, part in attributes.items() if name not in OF_ANY_MODULE} | {"hooks": tuple(hooks)}


def _instructions(code: CodeType) -> object:
    """Return the code without line numbers, so that comments and edits elsewhere in the file do not count."""
    return code.co_code, code.co_names, [_constant(each) for each in code.co_consts]


def _constant(value: object) -> object:
    if type(value) is CodeType:
        return _instructions(value)
    return sorted(map(ascii, value)) if type(value) is frozenset else value
