"""Make Python's own file functions work on the view."""

import builtins
import errno
import io
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeGuard

from ..._util.bugs import passes_on
from .exemptions import exempt
from .replacements import Replacements
from .view import View

Function = Callable[..., object]
FilePath = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_READERS = ("stat", "access", "statvfs", "listxattr", "getxattr")
_READERS_OF_LINKS = ("lstat", "readlink")
_METADATA = ("chmod", "chown", "lchown", "utime", "setxattr", "removexattr", "chflags", "fchmod", "fchown")


def is_path(value: object) -> TypeGuard[FilePath]:
    """Whether it is a path. A descriptor is not, nor an empty string, which the original function must refuse."""
    return isinstance(value, (str, bytes, os.PathLike)) and bool(os.fspath(value))


def redirect_files(view: View, replacements: Replacements) -> None:
    files = _Files(view)
    with_one_path: dict[str, Function] = {
        **dict.fromkeys(_READERS, files.read),
        **dict.fromkeys(_READERS_OF_LINKS, files.read_link),
        "open": files.open,
        "truncate": files.truncate,
        "mkdir": files.mkdir,
        "mkfifo": files.create,
        "remove": files.remove,
        "unlink": files.remove,
        "rmdir": files.rmdir,
        "chdir": files.chdir,
    }
    for name, function in with_one_path.items():
        replacements.replace(os, name, partial(_call_with_path, function))
    for name in _METADATA:
        replacements.replace(os, name, files.change_metadata)
    replacements.replace(shutil, "rmtree", partial(_call_with_path, files.rmtree))
    replacements.replace(os, "rename", files.rename)
    replacements.replace(os, "replace", files.rename)
    replacements.replace(os, "link", files.link)
    replacements.replace(os, "symlink", files.symlink)
    replacements.replace(os, "listdir", files.listdir)
    replacements.replace(os, "scandir", files.scandir)
    replacements.replace(os, "getcwd", lambda _: view.cwd)
    replacements.replace(os, "getcwdb", lambda _: os.fsencode(view.cwd))
    replacements.replace(io, "open", _open)
    replacements.set(builtins, "open", io.open)


def _joined(path: FilePath, dir_fd: int | None) -> str:
    text = os.fsdecode(path)
    return text if dir_fd is None else os.path.join(os.readlink(f"/proc/self/fd/{dir_fd}"), text)


@passes_on
def _call_with_path(function: Function, original: Function, path: object, *args: Any, **kwargs: Any) -> object:
    if not is_path(path):
        return original(path, *args, **kwargs)
    with exempt():
        try:
            return function(original, _joined(path, kwargs.pop("dir_fd", None)), *args, **kwargs)
        except OSError as error:
            error.filename = error.filename and os.fspath(path)  # name the user's path, and not the view's copy
            raise


@passes_on
def _open(original: Function, file: object, *args: Any, opener: Function | None = None, **kwargs: Any) -> object:
    """Open a file in the view through an opener, so that the file object keeps the name that it was given."""

    @passes_on
    def open_in_view(path: FilePath, flags: int) -> object:
        with exempt(False):
            return opener(path, flags) if opener else os.open(path, flags, 0o666)

    with exempt():
        return original(file, *args, opener=open_in_view, **kwargs)


class _Files:
    """Each method stands for a function of `os`, and gets that function first."""

    def __init__(self, view: View) -> None:
        self._view = view

    def read(self, original: Function, path: str, *args: Any, **kwargs: Any) -> object:
        answer = original(self._view.to_read(path, kwargs.get("follow_symlinks", True)), *args, **kwargs)
        self._view.last_found = path
        return answer

    def read_link(self, original: Function, path: str) -> object:
        return original(self._view.to_read(path, follows=False))

    @passes_on
    def change_metadata(self, original: Function, path: object = None, *args: Any, **kwargs: Any) -> None:
        """Change only the view's own files. Even a read-only descriptor would change the user's real file."""
        path = kwargs.pop("fd", path)
        if not isinstance(path, int):
            _call_with_path(self._change_metadata, original, path, *args, **kwargs)
            return
        with exempt():
            os.fstat(path)  # it raises for a closed one
            if self._view.is_own_descriptor(path):
                original(path, *args, **kwargs)

    def _change_metadata(self, original: Function, path: str, *args: Any, **kwargs: Any) -> None:
        place = self._view.locate(path, kwargs.get("follow_symlinks", True)).place
        if self._view.is_writable(place) and not os.path.islink(place):
            original(place, *args, **kwargs)
        else:
            os.lstat(place)  # `Path.touch` creates the file if this raises

    def open(self, original: Function, path: str, flags: int, mode: int = 0o777) -> object:
        return original(*self._view.to_open(path, flags), mode)

    def truncate(self, original: Function, path: str, length: int) -> None:
        place, _ = self._view.to_open(path, os.O_WRONLY)
        with open(place, "ab") as file:
            file.truncate(length)

    def create(self, original: Function, path: str, *args: Any, **kwargs: Any) -> None:
        original(self._view.to_create(path), *args, **kwargs)

    def mkdir(self, original: Function, path: str, mode: int = 0o777) -> None:
        self._view.make_folder(path)

    def remove(self, original: Function, path: str) -> None:
        name, place = self._view.locate(path, follows=False)
        if self._view.is_writable(name):
            original(place)
        elif os.path.isdir(place) and not os.path.islink(place):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        else:
            self._view.remove(name)

    def rmdir(self, original: Function, path: str) -> None:
        name, place = self._view.locate(path, follows=False)
        if self._view.is_writable(name):
            original(place)
        elif os.path.exists(place) and self._view.names_in(name):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        else:
            self._view.remove(name)

    def rmtree(self, original: Function, path: str, *args: Any, **kwargs: Any) -> None:
        name, place = self._view.locate(path, follows=False)
        if self._view.is_writable(name):
            original(name, *args, **kwargs)
        elif os.path.isdir(place) and not os.path.islink(place):
            self._view.remove(name)

    def chdir(self, original: Function, path: str) -> None:
        name, place = self._view.locate(path)
        original(place)
        self._view.cwd = name

    def rename(
        self,
        original: Function,
        src: FilePath,
        dst: FilePath,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
    ) -> None:
        with exempt():
            names = [self._name(src, src_dir_fd), self._name(dst, dst_dir_fd)]
            if all(map(self._view.is_writable, names)):
                original(*names)
            else:
                self._view.rename(*names)

    def link(self, original: Function, src: FilePath, dst: FilePath, **options: int | None) -> None:
        """Make a symbolic link if the source is the user's file, since a hard link would be a way to write to it."""
        with exempt():
            source = self._view.locate(_joined(src, options.get("src_dir_fd"))).place
            target = self._view.to_create(_joined(dst, options.get("dst_dir_fd")))
            if self._view.is_writable(source):
                original(source, target)
            else:
                os.symlink(source, target)

    def symlink(
        self, original: Function, src: FilePath, dst: FilePath, *args: Any, dir_fd: int | None = None, **kwargs: Any
    ) -> None:
        with exempt():
            original(src, self._view.to_create(_joined(dst, dir_fd)), *args, **kwargs)

    def listdir(self, original: Function, path: object = None) -> object:
        path = os.curdir if path is None else path
        if not is_path(path):
            return original(path)
        with exempt():
            names = self._view.names_in(os.fsdecode(path))
        self._view.last_found = os.fsdecode(path)
        return list(map(os.fsencode, names)) if isinstance(os.fspath(path), bytes) else names

    def scandir(self, original: Function, path: object = None) -> object:
        path = os.curdir if path is None else path
        with exempt():
            if not is_path(path) or self._view.lists_as_it_is(os.fsdecode(path)):
                return original(path)
        return _Listing([_Entry(os.fspath(path), name) for name in os.listdir(path)])

    def _name(self, path: FilePath, dir_fd: int | None) -> str:
        return self._view.locate(_joined(path, dir_fd), follows=False).name


class _Entry:
    """An `os.DirEntry` in the view. Python does not let us make a real one."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name = name
        self.path = os.path.join(folder, name)

    def __fspath__(self) -> str | bytes:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, kind: Callable[[int], bool], follows: bool) -> bool:
        try:
            return kind(self.stat(follow_symlinks=follows).st_mode)
        except FileNotFoundError:
            return False


class _Listing:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Listing":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
