"""Find the variables that a step function can read: its globals, its closure, bound arguments, and their attributes.

The same walk finds them in the run and in a replay, so a path names one in both. It calls nothing of the user's.
"""

from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from ..._util.bugs import PACKAGE, is_users

VariableSlot = tuple[Any, Any]  # what holds a variable, and its key there

MISSING: Any = object()
SCALARS = frozenset((bool, int, float, str, type(None)))
_DEEPEST = 6
_LONGEST = 16  # items of a list or dict that is looked into as a whole
_OPAQUE = (Tensor, Optimizer, DataLoader, Dataset, type)
_ACCELERATE = {  # what `accumulate` and `gather_for_metrics` go by
    "Accelerator": ("step", "gradient_state"),
    "GradientState": ("sync_gradients", "_dataloader_references_ref"),
    "DataLoaderShard": ("end_of_dataloader", "remainder"),
    "DataLoaderDispatcher": ("end_of_dataloader", "remainder"),
}


class Variables:
    """One function's variables: their `slots` by path, and the `functions` and `objects` that lead to them.

    It is made anew for each step, because keeping it would keep alive objects that the loop has let go of.
    """

    def __init__(self, function: Any) -> None:
        self.slots: dict[str, VariableSlot] = {}
        self.found: dict[str, Any] = {}  # their values at the time of the walk
        self.functions: list[FunctionType] = []
        self.objects: dict[int, Any] = {}
        self._seen: set[tuple[int, int]] = set()
        self._visit(function, "", frozenset(), _DEEPEST)

    def read(self) -> dict[str, Any]:
        return {path: read_slot(*slot) for path, slot in self.slots.items()}

    def write(self, values: dict[str, Any]) -> None:
        for path in values.keys() & self.slots.keys():
            _set(*self.slots[path], values[path])

    def _add(self, path: str, holder: Any, key: Any, names: frozenset[str], depth: int) -> None:
        self.slots[path] = holder, key
        self.found[path] = value = read_slot(holder, key)
        kind: type = type(value)
        if depth and _may_lead_on(kind):
            self._visit(value, path, names, depth - 1)

    def _visit(self, value: Any, path: str, names: frozenset[str], depth: int) -> None:
        """Add the variables within a value. `names` are those that the code which uses the value mentions."""
        kind: type = type(value)
        mark = id(value), 0 if kind is FunctionType else id(names)
        if mark in self._seen or not _may_lead_on(kind):
            return
        self._seen.add(mark)
        if kind is FunctionType:
            self._visit_function(value, path, depth)
        elif kind is MethodType:
            self._visit(value.__func__, path, names, depth)
            self._visit(value.__self__, f"{path}.self", _names_of(value), depth)
        elif kind is partial:
            self._visit(value.func, f"{path}.", names, depth)
            for index in range(len(value.args)):
                self._add(f"{path}.argument {index}", value, index, _names_of(value), depth)
            for key in value.keywords:
                self._add(f"{path}.{key}", value.keywords, key, _names_of(value), depth)
        elif kind is dict:
            for key in list(value) if len(value) <= _LONGEST else [name for name in _in_order(names) if name in value]:
                if type(key) in (str, int):
                    self._add(f"{path}[{key!r}]", value, key, names, depth)
        elif kind is list:
            for index in range(len(value)) if len(value) <= _LONGEST else ():
                self._add(f"{path}[{index}]", value, index, names, depth)
        elif kind.__dictoffset__ and (kind is not ModuleType or is_users(vars(value).get("__file__") or "")):
            self._visit_object(value, path, names, depth)

    def _visit_function(self, function: FunctionType, path: str, depth: int) -> None:
        code = function.__code__
        if (wrapped := vars(function).get("__wrapped__")) is not None:
            self._visit(wrapped, f"{path}.", _names_in(code), depth)
        is_the_step = wrapped is None and not path.strip(".")
        if not (is_the_step or is_users(code.co_filename)):
            return
        self.functions.append(function)
        names = _names_in(code)
        scope = function.__globals__
        for name in filter(scope.__contains__, _in_order(names)):
            if not name.startswith("__"):
                self._add(f"{path}.{name}", scope, name, names, depth)
        for index, cell in enumerate(function.__closure__ or ()):
            self._add(f"{path}.{code.co_freevars[index]}", cell, None, names, depth)
        if defaults := function.__defaults__:
            for index, name in enumerate(code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]):
                self._add(f"{path}.{name}", function, index, names, depth)
        for name in function.__kwdefaults__ or ():
            self._add(f"{path}.{name}", function.__kwdefaults__, name, names, depth)

    def _visit_object(self, owner: Any, path: str, names: frozenset[str], depth: int) -> None:
        kind: Any = type(owner)
        attributes = object.__getattribute__(owner, "__dict__")
        if kind.__name__ in _ACCELERATE and kind.__module__.startswith("accelerate."):
            return self._visit_accelerates(owner, path)
        if not issubclass(kind, (nn.Module, ModuleType)):
            self.objects[id(owner)] = owner
        methods, names = _methods_of(kind, names)
        for name in sorted(names & attributes.keys()):
            self._add(f"{path}.{name}", attributes, name, names, depth)
        for method in methods:
            self._visit(method, f"{path}.{method.__name__}", names, depth)

    def _visit_accelerates(self, owner: Any, path: str) -> None:
        for name in _ACCELERATE.get(type(owner).__name__, ()):
            part = vars(owner).get(name)
            if type(part) in SCALARS:
                self.slots[f"{path}.{name}"] = vars(owner), name
                self.found[f"{path}.{name}"] = vars(owner).get(name, MISSING)
            else:  # of the loaders, the latest is the one in use
                self._visit_accelerates(part[-1] and part[-1]() if type(part) is list else part, path)


def variables_of(function: FunctionType) -> dict[str, Any]:
    """Return the globals that a function names, and its closure, by name."""
    code = function.__code__
    scope = function.__globals__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    return {name: scope[name] for name in _names_in(code) & scope.keys()} | {
        n: read_slot(cell, None) for n, cell in cells
    }


@lru_cache(1024)
def _may_lead_on(kind: type) -> bool:
    """Whether the walk looks into an object of this type."""
    is_ours = str(kind.__module__).partition(".")[0] == PACKAGE
    return not (kind in SCALARS or issubclass(kind, _OPAQUE) or is_ours)


@lru_cache(1024)
def _names_in(code: CodeType) -> frozenset[str]:
    """Return the names that code mentions. Its strings count too, because they may be keys."""
    inner = (_names_in(each) if type(each) is CodeType else {each} for each in code.co_consts if _has_names(each))
    return frozenset(code.co_names).union(*inner)


@lru_cache(1024)
def _in_order(names: frozenset[str]) -> list[str]:
    """Sort the names. A variable's path is the first way that leads to it, and must be the same in a replay."""
    return sorted(names)


def _has_names(constant: Any) -> bool:
    return type(constant) is CodeType or (type(constant) is str and constant.isidentifier())


def _names_of(function: Any) -> frozenset[str]:
    while type(function) in (partial, MethodType) or "__wrapped__" in getattr(function, "__dict__", ()):
        function = getattr(function, {partial: "func", MethodType: "__func__"}.get(type(function), "__wrapped__"))
    return _names_in(function.__code__) if type(function) is FunctionType else frozenset()


@lru_cache(1024)
def _methods_of(kind: type, names: frozenset[str]) -> tuple[list[FunctionType], frozenset[str]]:
    """Return the user's methods that code with these names may call, and the names with those of the methods added."""
    own: dict[str, Any] = {
        name: part.fget if type(part) is property else part
        for base in reversed(kind.__mro__)
        for name, part in vars(base).items()
    }
    methods: dict[str, FunctionType] = {}
    while new := {
        name: own[name]
        for name in sorted((names | {"__call__", "forward"}) & own.keys() - methods.keys())
        if type(own[name]) is FunctionType and is_users(own[name].__code__.co_filename)
    }:
        methods |= new
        names = names.union(*map(_names_of, new.values()))
    return list(methods.values()), names


def read_slot(holder: Any, key: Any) -> Any:
    kind = type(holder)
    try:
        if kind is CellType:
            return holder.cell_contents
        if kind is partial:
            return holder.args[key]
        return holder.__defaults__[key] if kind is FunctionType else holder[key]
    except (LookupError, ValueError):
        return MISSING


def _set(holder: Any, key: Any, value: Any) -> None:
    kind = type(holder)
    if kind is CellType:
        holder.cell_contents = value
    elif kind is partial:
        arguments = (*holder.args[:key], value, *holder.args[key + 1 :])
        holder.__setstate__((holder.func, arguments, holder.keywords, vars(holder)))
    elif kind is FunctionType:
        holder.__defaults__ = (*holder.__defaults__[:key], value, *holder.__defaults__[key + 1 :])
    else:
        holder[key] = value
