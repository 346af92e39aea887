"""The user's line and the module behind the op that is being dispatched."""

import sys
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import NamedTuple

from torch import nn

from .._util.bugs import PACKAGE
from .._util.errors import owner_of
from .names import ModuleNames

_MOST_CODES = 20_000  # a notebook or a compiler keeps making more
_FORWARDING_MODULES = ("pytorch_lightning.", "lightning.")  # their methods only pass a call on


class Caller(NamedTuple):
    """Where an op was called."""

    frame: FrameType | None  # the user's innermost, or else a library's. Do not keep it
    module: str | None


@dataclass(slots=True)
class _Code:
    """What all frames of one function have in common."""

    code: CodeType  # kept alive, so that its id is not reused
    owner: str
    is_ours: bool
    may_be_module_method: bool
    variables: tuple[str, ...]


class Callers:
    """Finds the caller of an op. It remembers what it learns of each function, so that a walk up the stack is quick."""

    def __init__(self) -> None:
        self.names = ModuleNames()
        self._codes: dict[int, _Code] = {}

    def find(self, frame: FrameType | None) -> Caller:
        """Search from `frame` outwards, up to the start of the step if one of our loops is running it."""
        codes = self._codes
        found = None
        module = None
        is_users = False
        while frame is not None and not (is_users and module is not None):
            code = codes.get(id(frame.f_code)) or self._learn(frame)
            if code.is_ours and found is not None:
                break
            if not is_users and code.owner != "framework":
                is_users = code.owner == "user"
                if is_users or found is None:
                    found = frame
            if module is None and code.may_be_module_method:
                module = self._module_in(frame, code)
            frame = frame.f_back
        return Caller(found, module)

    def _module_in(self, frame: FrameType, code: _Code) -> str | None:
        variables = frame.f_locals
        owner = variables.get("self")
        # Before Python 3.13 the frame keeps this copy, and with it tensors that the function has let go of.
        if type(variables) is dict and sys.getrefcount(variables) <= 3 and sys.gettrace() is None:
            for name in code.variables:  # any others were put there by the user, as `exec` does
                variables.pop(name, None)
        if not issubclass(type(owner), nn.Module):
            code.may_be_module_method = False
            return None
        return self.names.of(owner, type(owner))  # type: ignore[arg-type]

    def _learn(self, frame: FrameType) -> _Code:
        if len(self._codes) > _MOST_CODES:
            self._codes.clear()
        code = frame.f_code
        module = str(frame.f_globals.get("__name__"))
        has_self = code.co_argcount > 0 and code.co_varnames[0] == "self"
        is_method = has_self and not module.startswith(_FORWARDING_MODULES)
        is_ours = module.startswith(f"{PACKAGE}.")
        variables = code.co_varnames + code.co_cellvars + code.co_freevars
        learnt = _Code(code, owner_of(frame), is_ours, is_method and not is_ours, variables)
        self._codes[id(code)] = learnt
        return learnt
