"""Save and restore what a script has set up in its process, which an import alone does not bring back.

That is the variables of the user's own modules and classes, as `config.classes = 10` leaves them, and the tables of
the libraries that configure a run.
"""

import os
import pickle
import sys
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from .._util.bugs import PACKAGE, is_users
from .._util.secrets import is_withheld
from .pickling import take_small_apart
from .revive import stored_state
from .safe_reduce import is_proxy
from .unpickling import unpickle

# Each is a module, the path of a variable in it, and its pickle. Bundles hold them, so they stay plain tuples.
SavedVariables = list[tuple[str, str, bytes]]

_TABLES = {"omegaconf.basecontainer": "BaseContainer._resolvers", "hydra.core.singleton": "Singleton._instances"}
_LARGEST = 2**18  # bytes of one variable
_SCALARS = (bool, int, float, str, type(None))
SCRIPTS = ("__main__", "__mp_main__")


def save(roots: set[str]) -> SavedVariables:
    """Pickle the variables of the user's modules. `roots` names the modules that define the model's parts."""
    saved = [("sys", "argv", pickle.dumps(sys.argv))]
    for module in _users_modules(roots):
        for path, value in _variables(module):
            with suppress(Exception):  # another thread may be changing it
                if (pickled := take_small_apart(value, _LARGEST)) is not None:
                    saved.append((module.__name__, path, pickled))
    for name, path in _TABLES.items():
        with suppress(Exception):
            for key, value in attrgetter(path)(sys.modules[name]).items():
                is_set_by_script = not key.startswith("oc.") if isinstance(key, str) else key.__name__ == "HydraConfig"
                pickled = take_small_apart({key: value}, _LARGEST) if is_set_by_script else None
                if pickled:
                    saved.append((name, path, pickled))
    # Pickled code comes with the text of its file, so it is worth compressing.
    return [(module, path, zlib.compress(pickled, 1)) for module, path, pickled in saved]


def restore(saved: SavedVariables) -> None:
    """Set the saved variables, in place if possible, since other modules may have imported the objects themselves."""
    for module, path, pickled in saved:
        with suppress(Exception):  # then the variable keeps the value that the import gave it
            if module in sys.modules or module in _TABLES:  # else the model does not use it
                _restore(module, path, unpickle(zlib.decompress(pickled), _refuse))


def _restore(module: str, path: str, new: object) -> None:
    *owners, name = path.split(".")
    owner = attrgetter(*owners)(sys.modules[module]) if owners else sys.modules[module]
    old = vars(owner).get(name)
    is_path_elsewhere = isinstance(new, (str, os.PathLike)) and os.path.isabs(new) and not os.path.exists(new)
    if is_withheld(new):  # a secret: the placeholder is set, so that a trial notes when it is read
        setattr(owner, name, new)
    elif module in _TABLES:
        vars(owner)[name].update(new | vars(owner)[name])
    elif old is not new and not (is_path_elsewhere and old) and not _refill(old, new):
        setattr(owner, name, new)


def _refuse(kind: str) -> NoReturn:
    raise pickle.UnpicklingError(kind)


def _refill(old: Any, new: Any) -> bool:
    """Give `old` the contents of `new`, and return whether that was possible."""
    if type(old) is not type(new) or callable(old) or not (isinstance(old, (dict, list)) or hasattr(old, "__dict__")):
        return False
    base: Any = next((base for base in (OrderedDict, dict, list) if isinstance(old, base)), object)
    items = []
    if base is not object:
        items = list(base.items(new) if isinstance(new, dict) else new)
    stored_state(old, (dict(getattr(new, "__dict__", {})), base, items))
    return True


def _users_modules(roots: set[str]) -> list[ModuleType]:
    """Return the user's modules among `roots`, and those that they use in turn.

    The script is left out, because its variables are saved with its functions.
    """
    found: dict[str, ModuleType] = {}
    left = list(roots)
    seen = set(roots)
    while left:
        name = left.pop()
        module = sys.modules.get(name)
        variables = vars(module) if type(module) is ModuleType else {}
        if name.partition(".")[0] == PACKAGE or not is_users(variables.get("__file__") or ""):
            continue
        if name not in SCRIPTS and module is not None:
            found[name] = module
        used = set(map(_module_of, list(variables.values())))
        left += used - seen
        seen |= used
    return [found[name] for name in sorted(found)]


def _module_of(value: object) -> str:
    if type(value) is ModuleType:
        return value.__name__
    return str((value if issubclass(type(value), (type, FunctionType)) else type(value)).__module__)


def _is_off_limits(value: object) -> bool:
    """Return whether a value must not be read: the environment has secrets, and a lazy proxy would load its target."""
    return value is os.environ or is_proxy(type(value)) or type(value) in weakref.ProxyTypes


def _variables(module: ModuleType) -> Iterator[tuple[str, object]]:
    """Yield the path and value of a module's data, of its classes' data, and of what the script has patched in."""
    for name, value in list(vars(module).items()):
        is_code = issubclass(type(value), (type, FunctionType))
        if name.startswith(("__", "@")) or issubclass(type(value), ModuleType) or _is_off_limits(value):
            continue
        if _module_of(value) in SCRIPTS or not (is_code or callable(value)):
            yield name, value
        elif issubclass(type(value), type) and value.__module__ == module.__name__:
            for key, part in list(vars(value).items()):
                is_patch = type(part) is FunctionType and _module_of(part) in SCRIPTS
                if is_patch or (type(part) in (*_SCALARS, dict, list) and not key.startswith("_")):
                    yield f"{name}.{key}", part
