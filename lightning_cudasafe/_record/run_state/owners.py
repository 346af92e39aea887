"""Where a run may keep state that no `state_dict` holds: its objects, and the variables that their code names."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from ..._util.code import environment_named_by, functions_in, is_users_function, users_bases, variables_named_by

Variable = tuple[Any, str]  # its namespace, and its name there
VariablesByName = dict[str, Variable]  # by its full name

_IN_ANY_NAMESPACE = "__doc__"  # Every namespace has it, so it leads to the one where a new variable must be set.


@dataclass(frozen=True)
class Owners:
    """Where a run keeps its state."""

    objects: dict[str, Any]  # by name, the model first
    variables: VariablesByName
    managed: dict[str, Any]  # what the framework restores by itself, and the others may refer to
    frameworks_own: dict[str, Collection[str]] = field(default_factory=dict)  # attributes to skip, by managed object
    collating: Collection[str] = ()  # the variables with which this process makes its training batches

    def values(self) -> dict[str, object]:
        return self.objects | {key: names[name] for key, (names, name) in self.variables.items()}

    def variable(self, key: str) -> Variable | None:
        """Return the namespace of a variable and its name there. The variable need not exist yet."""
        if key in self.variables:
            return self.variables[key]
        prefix, _, name = key.rpartition(".")
        neighbour = self.variables.get(f"{prefix}.{_IN_ANY_NAMESPACE}")
        if neighbour is None:
            return None
        namespace, _ = neighbour
        return namespace, name


def variables_of(code: Iterable[object]) -> VariablesByName:
    """Return the attributes and methods of these classes, and the globals and environment variables that they name.

    It goes on through the user's functions, and `code` may hold such functions too.
    """
    members = list(code)
    classes = list(dict.fromkeys(base for kind in members if isinstance(kind, type) for base in users_bases(kind)))
    members += [member for base in classes for member in vars(base).values()]
    found: VariablesByName = {}
    for member in members:  # the list grows during the loop
        for function in filter(is_users_function, functions_in(member)):
            for key, (namespace, name) in _named_by(function):
                if key not in found:
                    found[key] = namespace, name
                    members.append(namespace[name])
    classes += [member for member in members if type(member) is type and users_bases(member)]
    for kind in classes:
        found |= _members_of(kind)
    return found


def _named_by(function: FunctionType) -> Iterator[tuple[str, Variable]]:
    variables = list(variables_named_by(function))
    namespaces = [function.__globals__, *(namespace for namespace, _ in variables)]
    for namespace, name in [*variables, *((each, _IN_ANY_NAMESPACE) for each in namespaces)]:
        if name in namespace:
            yield _key(namespace["__name__"], name), (namespace, name)
    for name in environment_named_by(function):
        yield f"os.environ.{name}", (_Environment(), name)


def _members_of(kind: type) -> VariablesByName:
    found: VariablesByName = {}
    for name, member in vars(kind).items():
        key = _key(kind.__module__, kind.__qualname__, name)
        is_data = not (name.startswith(("__", "_abc_")) or callable(member) or hasattr(type(member), "__get__"))
        if is_data or name == _IN_ANY_NAMESPACE:
            found[key] = _ClassAttributes(kind), name
        elif method := next(filter(is_users_function, functions_in(member)), None):
            found[key] = {name: vars(method)}, name  # for the attributes that are put on it
    return found


def _key(*names: str) -> str:
    return ".".join(names).replace("__mp_main__", "__main__")


@dataclass(frozen=True)
class _ClassAttributes:
    """A class's attributes as a namespace, so that they are read and set as globals are."""

    kind: type

    def __getitem__(self, name: str) -> object:
        return vars(self.kind).get(name)

    def __setitem__(self, name: str, value: object) -> None:
        type.__setattr__(self.kind, name, value)


class _Environment:
    """The environment as a namespace, in which a variable that is not set is None."""

    def __getitem__(self, name: str) -> str | None:
        return os.environ.get(name)

    def __setitem__(self, name: str, value: str | None) -> None:
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
