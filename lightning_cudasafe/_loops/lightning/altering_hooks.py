"""Which of the user's callbacks, plugins and strategies may alter a batch or the gradients.

If such a hook does not run in a replay, the replay fails on samples that were harmless in the run. The answer matters
only for a hook that cannot run there, so no trial can give it, and the hook's code is read instead.
"""

import dis
import re
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from ..._util.bugs import PACKAGE, is_users

_LIGHTNING = ("pytorch_lightning", "lightning", "lightning_fabric", PACKAGE)
_STEMS = ("train", "validation", "test", "predict")
_BATCH = ("convert_input", "batch_to_device", "training_step", "validation_step", "test_step", "predict_step")
_GRADIENTS = (
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "pre_backward",
    "backward",
    "post_backward",
    "optimizer_step",
    "clip_gradients",
    "_after_closure",
)
_WRITES = re.compile(
    r"(STORE|DELETE)_(SUBSCR|SLICE|ATTR .*)|BINARY_OP \S+=|"
    r"LOAD_(ATTR|METHOD|GLOBAL) .*\b([a-z]\w*_|update|pop|zero_grad|clip_gradients)\b.*"
)


def is_users_hook(owner: Any, name: str) -> bool:
    hook = getattr(owner, name, None)
    return callable(hook) and str(getattr(hook, "__module__", "")).partition(".")[0] not in _LIGHTNING


def altering_hooks_of(owner: Any) -> Iterator[tuple[str, str]]:
    """Yield each such hook of the owner as "Class.method", with what it may change: "batch" or "gradients"."""
    starts = [f"on_{stem}_batch_start" for stem in _STEMS]
    for kind, names in (("batch", [*starts, *_BATCH]), ("gradients", _GRADIENTS)):
        for name in names:
            if not is_users_hook(owner, name):
                continue
            is_callbacks_hook = name.startswith("on_")
            if not is_callbacks_hook or _may_write(getattr(owner, name), owner):
                yield f"{type(owner).__name__}.{name}", kind


def _may_write(function: Any, owner: Any, depth: int = 2) -> bool:
    """Return whether a hook, or a function of the user's that it names, may write to an object.

    A callback's hook returns nothing, so it can alter a batch only by writing. Most only log.
    """
    code = getattr(function, "__code__", None)
    if code is None:
        return True
    writes, names = _writes_and_names(code)
    scope = function.__globals__ | getattr(owner, "__dict__", {})
    helpers = [getattr(type(owner), name, None) or scope.get(name) for name in names if depth]
    helpers += [vars(type(each)).get(name) for each in helpers for name in ("__call__", "forward")]
    own = [each for each in helpers if isinstance(each, FunctionType) and is_users(each.__code__.co_filename)]
    return writes or any(_may_write(helper, owner, depth - 1) for helper in own)


@cache
def _writes_and_names(code: CodeType) -> tuple[bool, frozenset[str]]:
    """Return whether the code or a function inside it seems to write, and all the names that they use."""
    writes = any(_WRITES.fullmatch(f"{each.opname} {each.argrepr}".strip()) for each in dis.get_instructions(code))
    names = frozenset(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, tuple) and "out" in constant:  # the keywords of a call
            writes = True
        elif isinstance(constant, CodeType):
            inner_writes, inner_names = _writes_and_names(constant)
            writes = writes or inner_writes
            names |= inner_names
    return writes, names
