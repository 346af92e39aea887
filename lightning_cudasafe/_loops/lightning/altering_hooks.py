"""Which of the user's callbacks, plugins and strategies stand between a batch and the model, or gradients and weights.

If such a guard does not run in a replay, the replay fails on samples that were harmless in the run.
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
    """Each as "Class.method", with what it may change: "batch" or "gradients"."""
    starts = [f"on_{stem}_batch_start" for stem in _STEMS]
    for kind, names in (("batch", [*starts, *_BATCH]), ("gradients", _GRADIENTS)):
        for name in names:
            if is_users_hook(owner, name) and (not name.startswith("on_") or _may_write(getattr(owner, name), owner)):
                yield f"{type(owner).__name__}.{name}", kind


def _may_write(function: Any, owner: Any, depth: int = 2) -> bool:
    """A callback's hook returns nothing, so it can guard only by writing. Most only log."""
    if (code := getattr(function, "__code__", None)) is None:
        return True
    writes, names = _writes_and_names(code)
    scope = function.__globals__ | getattr(owner, "__dict__", {})
    helpers = [getattr(type(owner), name, None) or scope.get(name) for name in names if depth]
    helpers += [vars(type(each)).get(name) for each in helpers for name in ("__call__", "forward")]
    own = [each for each in helpers if isinstance(each, FunctionType) and is_users(each.__code__.co_filename)]
    return writes or any(_may_write(helper, owner, depth - 1) for helper in own)


@cache
def _writes_and_names(code: CodeType) -> tuple[bool, frozenset[str]]:
    inner = [_writes_and_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    writes = any(_WRITES.fullmatch(f"{each.opname} {each.argrepr}".strip()) for each in dis.get_instructions(code))
    writes = writes or any(isinstance(keywords, tuple) and "out" in keywords for keywords in code.co_consts)
    return writes or any(found for found, _ in inner), frozenset(code.co_names).union(*(names for _, names in inner))
