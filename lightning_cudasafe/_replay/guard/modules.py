"""Let one of the user's modules finish its import when a statement fails because of the guard.

A module may register the run with a server before it defines the model. The statements after that one still run.
Those that fail in turn are passed over too, and a step that needs what they would have defined raises.
"""

import __future__

import ast
import traceback
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from ..._base.bugs import is_users, passes_on
from . import refusals
from .files import Function
from .replacements import Replacements


def finish_imports(replacements: Replacements) -> None:
    replacements.wrap_all(SourceFileLoader, "exec_module", _execute)


@passes_on
def _execute(execute: Function, loader: SourceFileLoader, module: ModuleType) -> None:
    before = len(refusals.so_far)
    try:
        execute(module)
    except (Exception, SystemExit) as error:
        reason = _guards_doing(error, refusals.so_far[before:])
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_globals is vars(module)]
        if not (reason and lines and is_users(loader.path)):
            raise
        refusals.in_imports.append(reason)
        _execute_after(lines[0], loader, module)


def _guards_doing(error: BaseException, during_import: list[str]) -> str | None:
    if isinstance(error, ModuleNotFoundError):
        return None
    lacks_a_name = isinstance(error, (ImportError, AttributeError))  # another module may have been cut short
    earlier = [*(refusals.in_imports if lacks_a_name else ()), *during_import]
    return refusals.refusal_behind(error) or (earlier[-1] if earlier else None)


def _execute_after(line: int, loader: SourceFileLoader, module: ModuleType) -> None:
    has_lazy_annotations = vars(module).get("annotations") is __future__.annotations
    flags = __future__.annotations.compiler_flag if has_lazy_annotations else 0
    statement: Any
    for statement in ast.parse(loader.get_data(loader.path)).body:
        if statement.lineno > line:
            with suppress(Exception, SystemExit):
                exec(compile(ast.Module([statement], []), loader.path, "exec", flags, dont_inherit=True), vars(module))
