"""Let one of the user's modules finish its import when a statement fails because of the guard.

A module may register the run with a server before it defines the model. The statements after that one still run.
Those that fail in turn are passed over too, and a step that needs what they would have defined raises.

A module may also refuse to start if its output folder exists. It did not when the run began, so it is hidden.
"""

import __future__

import ast
import dis
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import SourceFileLoader
from types import ModuleType

from ..._util.bugs import is_users, passes_on
from . import refusals
from .exemptions import exempt
from .files import Function
from .replacements import Replacements
from .view import View


def finish_imports(view: View, replacements: Replacements) -> None:
    replacements.wrap_all(SourceFileLoader, "exec_module", partial(_execute, view))


@passes_on
def _execute(view: View, execute: Function, loader: SourceFileLoader, module: ModuleType) -> None:
    try:
        _run(partial(execute, module), view, loader, module)
    finally:
        view.last_found = None  # a path that this module looked up must not be hidden for its importer


@passes_on
def _run(run: Callable[[], object], view: View, loader: SourceFileLoader, module: ModuleType, *hidden: str) -> None:
    """Run a module's code, and go on past an error that the guard caused. `hidden` are the paths hidden so far."""
    before = len(refusals.so_far)
    try:
        run()
    except (Exception, SystemExit) as error:
        found = view.last_found
        view.last_found = None
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_globals is vars(module)]
        if not (lines and is_users(loader.path)):
            raise
        if reason := _caused_by_guard(error, refusals.so_far[before:]):
            refusals.in_imports.append(reason)
            for statement in _statements_from(lines[0], loader)[1:]:
                with suppress(Exception, SystemExit):
                    _execute_all([statement], loader, module)
        elif found and found not in hidden and _is_on_purpose(error):
            again = partial(_execute_all, _statements_from(lines[0], loader), loader, module)
            with _hidden(found, view):
                _run(again, view, loader, module, *hidden, found)
        else:
            raise


@contextmanager
def _hidden(path: str, view: View) -> Iterator[None]:
    """Hide the path until the imports end. It is put back at once if the block raises."""
    with exempt():
        before = view.save()
        view.remove(path)
    try:
        yield
    except BaseException:
        with exempt():
            view.restore(before)
        raise


def _is_on_purpose(error: BaseException) -> bool:
    """Whether it is an exit, or comes from the user's own `raise` or `assert`."""
    last = error.__traceback__
    assert last is not None
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    is_raised = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return isinstance(error, SystemExit) or (is_raised and is_users(code.co_filename))


def _caused_by_guard(error: BaseException, during_import: list[str]) -> str | None:
    if isinstance(error, ModuleNotFoundError):
        return None
    lacks_a_name = isinstance(error, (ImportError, AttributeError))  # another module may have been cut short
    earlier = [*(refusals.in_imports if lacks_a_name else ()), *during_import]
    return refusals.refusal_behind(error) or (earlier[-1] if earlier else None)


def _statements_from(line: int, loader: SourceFileLoader) -> list[ast.stmt]:
    return [each for each in ast.parse(loader.get_data(loader.path)).body if (each.end_lineno or 0) >= line]


@passes_on
def _execute_all(statements: list[ast.stmt], loader: SourceFileLoader, module: ModuleType) -> None:
    has_lazy_annotations = vars(module).get("annotations") is __future__.annotations
    flags = __future__.annotations.compiler_flag if has_lazy_annotations else 0
    exec(compile(ast.Module(statements, []), loader.path, "exec", flags, dont_inherit=True), vars(module))
