"""Keep the user's code from other processes. A command seems to succeed without being run, and a signal is dropped.

Landlock alone would not do: a command could still change a file's mode, or ask a service to act for it.
"""

import inspect
import os
import re
import shlex
import subprocess
import sys
import traceback
from functools import partial
from typing import Any

from ..._util.bugs import PACKAGE, is_users, passes_on
from . import refusals
from .exemptions import exempt
from .files import Function
from .replacements import Replacements
from .view import View

# Commands that only give an answer, which the code may need. Each pattern is matched against the whole command.
_QUERIES = re.compile(
    r"""
    (cat|cut|df|du|echo|false|free|getconf|grep|head|id|ls|lscpu|md5sum|nproc|printenv|printf|ps|pwd|readlink
        |realpath|sha\d+sum|stat|tail|test|tr|true|uname|wc|which|whoami|fc-list)(\ .*)?
    | hostname(\ -[a-zAI])? | date(\ -u)?(\ \+.*)? | ldconfig\ -p | \S+\ --version
    | nvidia-smi(\ (-L|-q|--list-gpus|--query\S*|--format\S*|--id\S*|-i\ \S+))*
    | git(\ -C\ \S+|\ --no-pager)*\ (
        (cat-file|describe|diff|diff-index|log|ls-files|rev-list|rev-parse|show|status|version)(?!.*--output)(\ .*)?
        | branch(\ --show-current)? | config\ --get\ \S+ | remote\ (-v|get-url\ \S+) | symbolic-ref(\ -\S+)*\ HEAD)
    """,
    re.VERBOSE | re.DOTALL,
)
_COMPILERS = re.compile(r"(.*-)?(cc|c\+\+|gcc|g\+\+|clang(\+\+)?|nvcc|hipcc|ptxas|cuobjdump|ld|ninja)(-[\d.]+)?")
_MAY_START_ANYTHING = ("torch", "triton", "ctypes", "platform")  # they compile kernels, or look for libraries
_HARMLESS_REDIRECTION = re.compile(r"\d?>\s*(/dev/null|&\d)")
_DISCARDS_INPUT = "exec 3<&0; cat <&3 >/dev/null 2>&1 &"  # so that writing to it does not break the pipe
_POPEN = inspect.signature(subprocess.Popen)


def keep_from_processes(view: View, replacements: Replacements) -> None:
    replacements.replace(subprocess.Popen, "__init__", partial(_start, view))
    replacements.replace(os, "system", _system)
    replacements.replace(os, "kill", _kill)
    replacements.replace(os, "killpg", _kill)


def is_query(words: list[str]) -> bool:
    program = os.path.basename(words[0])
    if program in ("sh", "bash") and len(words) == 3 and words[1] == "-c":
        return _is_query_in_shell(words[2])
    return bool(_QUERIES.fullmatch(" ".join([program, *words[1:]])))


def _is_query_in_shell(line: str) -> bool:
    line = _HARMLESS_REDIRECTION.sub("", line)
    if re.search(r"[<>`(\n]", line):
        return False
    try:
        commands = [shlex.split(part) for part in re.split(r"[|;&]+", line)]
    except ValueError:
        return False
    return all(is_query(words) for words in commands if words)


@passes_on
def _start(view: View, initialise: Function, /, *args: Any, **kwargs: Any) -> None:
    options = dict(_POPEN.bind(*args, **kwargs).arguments)
    given = options["args"]
    if isinstance(given, (str, bytes, os.PathLike)):
        given = [given]
    words = [os.fsdecode(word) for word in given]
    command = ["sh", "-c", *words] if options.get("shell") else words
    if is_query(command) or _is_compilation(command):
        with exempt():
            options["cwd"] = view.to_read(os.fsdecode(options.get("cwd") or os.curdir))
    else:
        refusals.note(f"run `{os.path.basename(words[0].partition(' ')[0])}`")  # its arguments may hold a secret
        is_fed = options.get("stdin") == subprocess.PIPE and os.name == "posix"
        options |= {"args": _DISCARDS_INPUT if is_fed else "exit 0", "shell": True}
        options |= {"executable": None, "cwd": None, "env": None}
    with exempt():
        initialise(**options)


def _is_compilation(command: list[str]) -> bool:
    """Whether a library is compiling a kernel. A build that the user's own code starts was done by the run."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in _MAY_START_ANYTHING:
            return True
        if package != PACKAGE and is_users(frame.f_code.co_filename):
            return False
        if package != PACKAGE and package not in sys.stdlib_module_names:
            return bool(_COMPILERS.fullmatch(os.path.basename(command[0])))
    return False


@passes_on
def _system(system: Function, command: str | bytes) -> int:
    status = subprocess.call(command, shell=True)
    return status << 8 if os.name == "posix" and status > 0 else abs(status)


@passes_on
def _kill(kill: Function, process: int, number: int) -> None:
    is_question = number == 0 and os.name == "posix"
    is_itself = process == os.getpid() and kill.__name__ == "kill"
    if is_question or is_itself or _is_child(process):
        kill(process, number)


def _is_child(process: int) -> bool:
    try:
        os.waitid(os.P_PID, process, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except (OSError, AttributeError):  # some systems cannot ask without reaping it
        return False
    return True
