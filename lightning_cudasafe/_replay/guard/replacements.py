"""Replace a function under every name that it has, also in a module that is imported later."""

import sys
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..._util.bugs import is_installed, passes_on
from ..._util.patches import Patches, WrapperFunction
from .exemptions import this_thread, unguarded

if TYPE_CHECKING:
    from importlib.abc import Loader


class _Replacement:
    """Stands in for a function. Like a built-in one, it does not become a method when a class holds it."""

    def __init__(self, call: WrapperFunction, original: Callable[..., object]) -> None:
        update_wrapper(self, original)
        self._call = call
        self.original = original

    @passes_on
    def __call__(self, /, *args: Any, **kwargs: Any) -> object:
        return self._call(self.original, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        """Compare equal to the original, since shutil asks whether a function is in `os.supports_follow_symlinks`."""
        return other is self or other is self.original

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> str:
        return self.original.__name__


class Replacements(Patches):
    """The functions that one guard has replaced. It is also an import finder, to learn when a module arrives."""

    def __init__(self) -> None:
        super().__init__()
        self.is_open = True
        self._by_original: dict[int, _Replacement] = {}
        self._names: set[str] = set()
        self._awaited: dict[str, list[Callable[[ModuleType], None]]] = {}
        self.callback(setattr, self, "is_open", False)
        sys.meta_path.insert(0, self)
        self.callback(sys.meta_path.remove, self)

    def replace(self, owner: object, name: str, wrapper: WrapperFunction) -> None:
        """Replace a function by `wrapper`, which gets the original and then its arguments.

        A name that this platform or version lacks is left out.
        """
        original = getattr(owner, name, None)
        if original is None:
            return
        call = partial(self._call, wrapper)
        if isinstance(owner, type):
            self.wrap_all(owner, name, partial(_call_method, call))
        else:
            self._by_original[id(original)] = _Replacement(call, original)
            self._names.add(name)
            self.set(owner, name, self._by_original[id(original)])

    def replace_aliases(self) -> None:
        """Replace the functions under their other names too.

        A module that ran `from os import remove` holds the original. So does `posix`, where a pickle looks.

        Installed packages have most of a process's variables, so they are searched only under the functions' own names.
        The audit hook refuses a call that comes by another.
        """
        for module in list(sys.modules.values()):
            if issubclass(type(module), ModuleType):
                variables = object.__getattribute__(module, "__dict__")  # this does not wake a lazy module
                is_library = is_installed(str(variables.get("__file__")))
                for name in variables.keys() & self._names if is_library else list(variables):
                    value = variables.get(name)
                    original = value.original if type(value) is _Replacement else value  # of an earlier guard
                    if id(original) in self._by_original:
                        self.set(module, name, self._by_original[id(original)])

    def when_imported(self, name: str, adapt: Callable[[ModuleType], None]) -> None:
        if sys.modules.get(name) is None:
            self._awaited.setdefault(name, []).append(adapt)
        else:
            adapt(sys.modules[name])

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        others = [finder for finder in sys.meta_path if finder is not self]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _AdaptingLoader(spec.loader, self._awaited[name])  # type: ignore[assignment]
        return spec

    @passes_on
    def _call(self, wrapper: WrapperFunction, original: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        if this_thread.is_exempt or not self.is_open:
            return original(*args, **kwargs)
        if this_thread.is_at_prompt:
            return unguarded(original, *args, **kwargs)
        return wrapper(original, *args, **kwargs)


@passes_on
def _call_method(
    call: WrapperFunction, method: Callable[..., object], instance: object, /, *args: Any, **kwargs: Any
) -> object:
    return call(method, *args, **kwargs)


class _AdaptingLoader:
    """Loads a module as its own loader does, and then has it adapted."""

    def __init__(self, loader: "Loader", adapters: list[Callable[[ModuleType], None]]) -> None:
        self._loader = loader
        self._adapters = adapters

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    @passes_on
    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        for adapt in self._adapters:
            adapt(sys.modules.get(module.__name__, module))
