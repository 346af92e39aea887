"""Find the user's code behind a class or a function, and the variables that it names. Standard library only."""

import sys
from collections.abc import Iterator
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

from .bugs import PACKAGE, is_users


def is_users_module(name: str) -> bool:
    if name in ("__main__", "__mp_main__"):  # a notebook has no file
        return True
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""
    return name.partition(".")[0] != PACKAGE and is_users(file)


def is_users_function(function: FunctionType) -> bool:
    """Return whether the user wrote it. Its globals decide, since a library's wrapper may copy the `__module__`."""
    return is_users_module(str(function.__globals__.get("__name__")))


def users_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if is_users_module(str(base.__module__))]


def functions_in(member: Any) -> Iterator[FunctionType]:
    """Yield the functions behind one attribute of a class: a method, a property, or either under decorators."""
    kind = type(member)
    if kind is FunctionType:
        yield member
        yield from functions_in(vars(member).get("__wrapped__"))
    elif kind in (staticmethod, classmethod):
        yield from functions_in(member.__func__)
    elif kind is property:
        yield from functions_in(member.fget)
    elif kind is cached_property:
        yield from functions_in(member.func)


def names_in(code: CodeType) -> set[str]:
    """Return the globals, attributes and imports that the code names, also in the functions that it defines."""
    inner = [names_in(constant) for constant in code.co_consts if type(constant) is CodeType]
    return set(code.co_names).union(*inner)


def variables_named_by(function: FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the namespace and name of each variable that a function may read.

    Those are its globals, and the globals of the user's modules that it uses.
    """
    names = sorted(name for name in names_in(function.__code__) if not name.startswith("__"))
    imported = [sys.modules[name] for name in names if name in sys.modules and is_users_module(name)]
    namespaces = [function.__globals__, *map(vars, imported)]
    for namespace in namespaces:  # the list grows as modules are found
        for name in filter(namespace.__contains__, names):
            value = namespace[name]
            if type(value) is not ModuleType:
                yield namespace, name
            elif is_users_module(value.__name__) and all(vars(value) is not known for known in namespaces):
                namespaces.append(vars(value))


def environment_named_by(function: FunctionType) -> list[str]:
    """Return the strings in a function that may name environment variables, if it uses the environment at all.

    The strings in the globals that it reads count too.
    """
    if names_in(function.__code__).isdisjoint({"environ", "getenv"}):
        return []
    constants = [function.__code__, *(namespace[name] for namespace, name in variables_named_by(function))]
    for constant in constants:  # the list grows as nested constants are found
        if type(constant) is CodeType:
            constants += constant.co_consts
        elif type(constant) is tuple:
            constants += [each for each in constant if type(each) is str]
    return sorted({each for each in constants if type(each) is str and each.isidentifier()})
