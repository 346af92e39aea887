"""A private, copy-on-write view of the file system.

A file has a name, which is the path that the user's code knows, and a place, where its bytes are. The two are the
same until the view changes the file. Every method expects `os` to be unguarded.

The files are as the crash left them, so the run has already done much of what its code now does again. It is
therefore no error to create what the user's folder already holds, or to remove or rename what is not there.
"""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

LARGEST_COPY = 256 * 2**20  # bytes of one file
WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_MOST_LINKS = 40  # as in Linux


class Located(NamedTuple):
    """A file in the view. It need not exist."""

    name: str
    place: str


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder + os.sep) for folder in folders)


def is_device(path: str) -> bool:
    return path == os.devnull or (path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm"))


def is_huge(place: str) -> bool:
    return os.path.isfile(place) and os.path.getsize(place) > LARGEST_COPY


class View:
    """Maps names to places. It keeps the changed files in the folder `store`, and has its own working directory."""

    def __init__(self, store: str, writable: list[str]) -> None:
        """The `writable` folders are changed for real. One of them holds `store`."""
        self.cwd = os.getcwd()
        self.last_found: str | None = None  # the latest path that was asked about and was there
        self._store = store
        self._writable = writable
        self._pinned = set(writable)
        self._places: dict[str, str] = {}  # by name
        self._nowhere = os.path.join(store, "removed")  # never made

    def pin(self, folder: str) -> None:
        """Keep the folder readable when a folder above it is removed."""
        self._pinned.add(os.path.realpath(folder))

    def is_writable(self, path: str) -> bool:
        return is_device(path) or is_within(path, self._writable)

    def is_too_large_to_copy(self, place: str) -> bool:
        """Whether it is a file of the user's that the view cannot take a copy of in order to change it."""
        return is_huge(place) and not self.is_writable(place)

    def is_own_descriptor(self, descriptor: int) -> bool:
        """Whether it leads into a writable folder. Only Linux says where a descriptor leads."""
        return is_within(os.path.realpath(f"/proc/self/fd/{descriptor}"), self._writable)

    def locate(self, path: str, follows: bool = True) -> Located:
        full = os.path.join(self.cwd, path)
        return Located(full, full) if is_device(full) else self._resolve(full, follows, _MOST_LINKS)

    def to_read(self, path: str, follows: bool = True) -> str:
        return self.locate(path, follows).place if self._places else os.path.join(self.cwd, path)

    def to_write(self, path: str, keeps_content: bool, suffixes: Iterable[str] = ()) -> str:
        """Return a place for the file that may be written. A database's other files, which add `suffixes`, go along."""
        name, place = self.locate(path)
        exists = any(os.path.exists(place + suffix) for suffix in ("", *suffixes))
        if self.is_writable(name) or (self.is_writable(place) and exists):
            return place
        olds = {suffix: self.locate(name + suffix).place for suffix in ("", *suffixes)}
        new = self.to_create(name)
        for suffix, old in olds.items():
            self._places[name + suffix] = new + suffix
            if keeps_content and os.path.isfile(old):
                shutil.copyfile(old, new + suffix)
        return new

    def to_create(self, path: str) -> str:
        """Return a place where nothing is yet, for a new file that takes over the name."""
        name = self.locate(path, follows=False).name
        if self.is_writable(name):
            return name
        self._put(name, self._new_place(name))
        return self._places[name]

    def to_open(self, path: str, flags: int) -> tuple[str, int]:
        """Return the place and the flags to give to `os.open`."""
        if not flags & WRITES:
            return self.to_read(path), flags
        place = self.locate(path).place
        if os.path.isdir(place) and not self.is_writable(place):
            raise _error(errno.EISDIR, path)
        if not os.path.exists(place) and not flags & os.O_CREAT:
            raise _error(errno.ENOENT, path)
        keeps_content = not flags & (os.O_TRUNC | os.O_EXCL)
        if keeps_content and self.is_too_large_to_copy(place):
            if flags & (os.O_WRONLY | os.O_APPEND):
                return self._new_place(place), flags | os.O_CREAT  # what is written is dropped
            return place, flags & ~WRITES
        return self.to_write(path, keeps_content), flags | os.O_CREAT

    def names_in(self, path: str) -> list[str]:
        name, place = self.locate(path)
        changed = self._changed_in(name)
        kept = [each for each in os.listdir(place) if each not in changed]
        return kept + [each for each, where in changed.items() if os.path.lexists(where)]

    def lists_as_it_is(self, path: str) -> bool:
        """Whether the system's own listing of this very path is right."""
        name, place = self.locate(path)
        return place == name == os.path.realpath(path) and not self._changed_in(name)

    def make_folder(self, path: str) -> None:
        name, place = self.locate(path, follows=False)
        if os.path.lexists(place) and (self.is_writable(place) or not os.path.isdir(place)):
            raise _error(errno.EEXIST, path)
        if not os.path.lexists(place):
            os.mkdir(self.to_create(name))

    def remove(self, path: str) -> None:
        """Remove a file, or a folder with all that it holds."""
        name = self.locate(path, follows=False).name
        for each, place in self._changed_under(name).items():
            del self._places[each]
            if is_within(place, [self._store]) and os.path.isfile(place):  # a step may save its weights each time
                os.remove(place)
        self._places[name] = self._nowhere

    def rename(self, source: str, target: str) -> None:
        old = self.locate(source, follows=False)
        new = self.locate(target, follows=False)
        if old.name == new.name or not os.path.lexists(old.place):
            return
        if self.is_writable(new.name):
            if os.path.isdir(old.place):
                raise _error(errno.EXDEV, source)  # `shutil.move` then copies it
            shutil.copyfile(old.place, new.place)
            self.remove(old.name)
            return
        self.remove(new.name)
        if self.is_writable(old.name):
            shutil.move(old.place, self.to_create(new.name))
            return
        for name, place in self._changed_under(old.name).items():
            del self._places[name]
            self._places[new.name + name.removeprefix(old.name)] = place
        self._places[old.name] = self._nowhere
        self._put(new.name, old.place)

    def prefer_users_files(self) -> None:
        """Drop each of the view's changes to a file that really exists."""
        self._places = {name: place for name, place in self._places.items() if not os.path.lexists(name)}

    def save(self) -> "SavedView":
        paths = list(Path(self._store).rglob("*"))
        files = [path for path in paths if path.is_file() and not path.is_symlink() and not is_huge(str(path))]
        contents = {}
        for file in files:
            with suppress(OSError):  # another thread may have removed it
                contents[file] = file.read_bytes()
        return SavedView(self.cwd, dict(self._places), set(paths), contents)

    def restore(self, saved: "SavedView") -> None:
        """Put the view back. Files are rewritten in place, because a module may hold them open."""
        self.cwd = saved.cwd
        self._places = saved.places
        for path in set(Path(self._store).rglob("*")) - saved.paths:
            with suppress(OSError):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        for file, content in saved.contents.items():
            with suppress(OSError), _opened_in_place(file) as descriptor:
                os.write(descriptor, content)
                os.ftruncate(descriptor, len(content))

    def _resolve(self, full: str, follows: bool, links_left: int) -> Located:
        above, last = os.path.split(full)
        if above == full:
            return Located(full, full)
        parent = self._resolve(above, True, links_left)
        if last in ("", os.curdir):
            return parent
        if last == os.pardir:
            return self._resolve(os.path.dirname(parent.name), True, links_left)
        name = os.path.join(parent.name, last)
        place = name if name in self._pinned else self._places.get(name) or os.path.join(parent.place, last)
        if not (follows and os.path.islink(place)):
            return Located(name, place)
        if not links_left:
            raise _error(errno.ELOOP, full)
        return self._resolve(os.path.join(parent.name, os.readlink(place)), True, links_left - 1)

    def _put(self, name: str, place: str) -> None:
        """Give the name this place, and make any missing folders above it.

        A command that was not run may have made them in the run, or this may be another machine.
        """
        parent = os.path.dirname(name)
        if parent != name and not os.path.isdir(self.locate(parent).place):
            self.make_folder(parent)
        self._places[name] = place

    def _new_place(self, name: str) -> str:
        """Return a new place that ends in the file's name, because writers choose a format by it."""
        return os.path.join(tempfile.mkdtemp(dir=self._store), os.path.basename(name))

    def _changed_in(self, folder: str) -> dict[str, str]:
        changes = self._places.copy().items()  # another thread may be writing
        return {os.path.basename(name): place for name, place in changes if os.path.dirname(name) == folder}

    def _changed_under(self, top: str) -> dict[str, str]:
        return {name: place for name, place in self._places.copy().items() if is_within(name, [top])}


class SavedView(NamedTuple):
    """A view as it was at some moment."""

    cwd: str
    places: dict[str, str]
    paths: set[Path]
    contents: dict[Path, bytes]


@contextmanager
def _opened_in_place(file: Path) -> Iterator[int]:
    file.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
