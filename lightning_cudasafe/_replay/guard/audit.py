"""Refuse the network, and any change to a file that has got past the view, as one through `io.FileIO` does."""

import os
import socket
import sys
from functools import cache
from typing import Any

from ..._util.bugs import passes_on
from .exemptions import exempt, network, this_thread
from .files import FilePath, Function, is_path
from .refusals import refuse
from .replacements import Replacements
from .view import WRITES, View

_CHANGES = {  # audit events, with how many of their first arguments are paths that they change
    **dict.fromkeys(("os.mkdir", "os.remove", "os.rmdir", "os.truncate", "os.chmod", "os.chown", "os.utime"), 1),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink"), 2),
    "open": 1,
    "sqlite3.connect": 1,
}
_SENDS = ("socket.connect", "socket.sendto", "socket.sendmsg")
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
_STARTS = ("os.exec", "os.posix_spawn", "os.spawn", "os.startfile", "os.system")
_EVENTS = {*_CHANGES, *_SENDS, *_LOOKUPS, *_STARTS}

_views: list[View] = []  # an audit hook cannot be removed, so it asks here whether it applies


def refuse_the_rest(view: View, replacements: Replacements) -> None:
    _add_hook()
    _views.append(view)
    replacements.callback(_views.remove, view)
    replacements.replace(socket.socket, "bind", _bind)


@passes_on
def _bind(bind: Function, address: object) -> None:
    """Bind a server to a spare port. The run may still have its own, or be about to take it again."""
    if isinstance(address, tuple):
        address = address[0], 0, *address[2:]
    elif address and not _is_own_socket(address):
        refuse("reach the network")
    bind(address)


@cache
def _add_hook() -> None:
    sys.addaudithook(_audit)


@passes_on
def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not _views or this_thread.is_exempt or this_thread.is_at_prompt:
        return
    if event in _STARTS:
        refuse("start a program in this way")
    elif event in (*_LOOKUPS, *_SENDS) and network.is_open:
        return
    elif event in _LOOKUPS:
        if arguments[0] not in (None, "", "localhost", "127.0.0.1", "::1", socket.gethostname()):
            refuse("reach the network")
    elif event in _SENDS:
        address = arguments[1]
        if address is not None and not _is_own_socket(address):
            refuse("reach the network")
    elif event != "open" or arguments[2] & WRITES:
        for path in arguments[: _CHANGES[event]]:
            if is_path(path) and path != ":memory:" and not _is_writable(path):
                refuse(f"change {os.fsdecode(path)}")


def _is_own_socket(address: object) -> bool:
    """Whether it is a socket in a folder of the replay's, as those of multiprocessing are."""
    return is_path(address) and os.path.isabs(address) and _is_writable(address)


def _is_writable(path: FilePath) -> bool:
    with exempt():
        return _views[-1].is_writable(os.path.realpath(os.fsdecode(path)))
