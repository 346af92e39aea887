"""Libraries that open files or connections from native code, which never passes through Python's own functions."""

import mmap
import os
import shutil
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeGuard
from urllib.parse import quote, unquote, urlsplit

import numpy as np
import torch

from ..._util.bugs import passes_on
from .exemptions import exempt
from .files import FilePath, Function, is_path
from .refusals import refuse
from .replacements import Replacements
from .view import View, is_huge

_SHARED = "/dev/shm/"  # where named shared memory is


class _PathArgument(NamedTuple):
    """Where a function takes a path, and how to find the place to give it instead."""

    module: str
    function: str
    position: int
    keyword: str
    place: Callable[[View, str], str]


def _read(view: View, path: str) -> str:
    return view.to_read(path)


def _write(view: View, path: str) -> str:
    return view.to_write(path, keeps_content=False)


def _update(view: View, path: str, suffixes: tuple[str, ...] = ()) -> str:
    if view.is_too_large_to_copy(view.locate(path).place):
        refuse(f"copy a file as large as {path} in order to change it")
    return view.to_write(path, keeps_content=True, suffixes=suffixes)


_PATH_ARGUMENTS = (
    _PathArgument("torch.serialization", "_open_zipfile_writer", 0, "name_or_buffer", _write),  # under `torch.save`
    _PathArgument("torch.jit._script", "RecursiveScriptModule.save", 0, "f", _write),
    _PathArgument("safetensors._safetensors_rust", "serialize_file", 1, "filename", _write),
    _PathArgument("safetensors.torch", "load_file", 0, "filename", _read),
    _PathArgument("safetensors.numpy", "load_file", 0, "filename", _read),
    _PathArgument("cv2", "imwrite", 0, "filename", _write),
    _PathArgument("cv2", "imread", 0, "filename", _read),
    _PathArgument("pyarrow.parquet.core", "ParquetWriter.__init__", 0, "where", _write),
    _PathArgument("pyarrow.parquet.core", "read_table", 0, "source", _read),
    _PathArgument("_gdbm", "open", 0, "filename", _update),  # shelve uses this and the next
    _PathArgument("_dbm", "open", 0, "filename", partial(_update, suffixes=(".db", ".dir", ".pag"))),
)


def adapt_libraries(view: View, replacements: Replacements) -> None:
    def replace_in(module: str, function: str, wrapper: Function) -> None:
        replacements.when_imported(module, partial(_replace, replacements, function, wrapper))

    for argument in _PATH_ARGUMENTS:
        replace_in(argument.module, argument.function, partial(_with_place, view, argument))
    replace_in("_sqlite3", "connect", partial(_connect_sqlite, view))
    replace_in("h5py._hl.files", "File.__init__", partial(_open_hdf5, view))
    replace_in("torch", "from_file", partial(_map_file, view))
    replace_in("_posixshmem", "shm_open", lambda _, name, flags, mode=0o777: os.open(_SHARED + name, flags, mode))
    replace_in("_posixshmem", "shm_unlink", lambda _, name: os.unlink(_SHARED + name))
    replacements.when_imported("multiprocessing.shared_memory", partial(_adapt_shared_memory, replacements))
    replace_in("lmdb", "open", partial(_open_lmdb, view))
    replace_in("torch.distributed.rendezvous", "_create_c10d_store", _create_store)
    # Its thread is not there in a trial's fork, so its queue would fill and then block.
    replace_in("tensorboard.summary.writer.event_file_writer", "_AsyncWriter.write", lambda *_: None)
    # `from_pretrained` then reads its cache at once, where it would first try the network several times.
    replacements.when_imported("huggingface_hub.constants", lambda it: replacements.set(it, "HF_HUB_OFFLINE", True))
    replacements.when_imported("pyarrow", lambda it: replacements.set(it, "OSFile", _arrow_file(view, it.OSFile)))
    replacements.set(np.memmap, "__new__", staticmethod(partial(_new_memmap, view, np.memmap.__new__)))


def _replace(replacements: Replacements, function: str, wrapper: Function, module: ModuleType) -> None:
    kind, _, name = function.rpartition(".")
    if not kind or hasattr(module, kind):
        replacements.replace(attrgetter(kind)(module) if kind else module, name, wrapper)


def _is_local(path: object) -> TypeGuard[FilePath]:
    return is_path(path) and "://" not in os.fsdecode(path)


@passes_on
def _with_place(view: View, argument: _PathArgument, original: Function, /, *args: Any, **kwargs: Any) -> object:
    def place_of(path: object) -> object:
        with exempt():
            return argument.place(view, os.fsdecode(path)) if _is_local(path) else path

    placed = [place_of(value) if position == argument.position else value for position, value in enumerate(args)]
    if argument.keyword in kwargs:
        kwargs[argument.keyword] = place_of(kwargs[argument.keyword])
    return original(*placed, **kwargs)


@passes_on
def _connect_sqlite(view: View, connect: Function, database: FilePath, *args: Any, **kwargs: Any) -> object:
    path = os.fsdecode(database)
    query = ""
    if path.startswith("file:") and kwargs.get("uri"):
        url = urlsplit(path)
        path = unquote(url.path)
        query = url.query
    with exempt():
        if path in ("", ":memory:") or "mode=memory" in query:
            return connect(database, *args, **kwargs)
        place = view.locate(path).place
        if view.is_too_large_to_copy(place):
            query = "immutable=1"  # a reader would otherwise make lock files beside it
        else:
            place = view.to_write(path, keeps_content=True, suffixes=("-wal", "-journal"))
        return connect(f"file:{quote(place)}?{query}", *args, **kwargs | {"uri": True})


@passes_on
def _open_hdf5(view: View, initialise: Function, name: object, mode: str = "r", *args: Any, **kwargs: Any) -> object:
    if _is_local(name):
        with exempt():
            name = {"r": _read, "r+": _update, "a": _update}.get(mode, _write)(view, os.fsdecode(name))
    return initialise(name, mode, *args, **kwargs)


@passes_on
def _open_lmdb(view: View, open_lmdb: Function, path: FilePath, *args: Any, **kwargs: Any) -> object:
    with exempt():
        place = view.locate(os.fsdecode(path)).place
        data = os.path.join(place, "data.mdb") if kwargs.get("subdir", True) else place
        if kwargs.get("readonly") or is_huge(data):
            kwargs |= {"readonly": True, "lock": False}
        elif data == place:
            place = _update(view, os.fsdecode(path))
        elif not (view.is_writable(place) and os.path.exists(place)):
            place = view.to_create(os.fsdecode(path))
            os.mkdir(place)
            if os.path.exists(data):
                shutil.copy(data, place)
    return open_lmdb(place, *args, **kwargs)


def _arrow_file(view: View, base: Any) -> type:
    """Subclass pyarrow's file, through which pandas writes Parquet. Nothing else can change its `__new__`."""

    @passes_on
    def new(kind: type, path: object, mode: str = "r", *args: Any, **kwargs: Any) -> object:
        if is_path(path):
            with exempt():
                path = {"r": _read, "a": _update}.get(mode[0], _write)(view, os.fsdecode(path))
        return base.__new__(kind, path, mode, *args, **kwargs)

    return type(base.__name__, (base,), {"__new__": new})


@passes_on
def _new_memmap(
    view: View,
    new: Function,
    kind: type,
    filename: object,
    dtype: object = np.uint8,
    mode: str = "r+",
    *args: Any,
    **kw: Any,
) -> object:
    """Map a file copy-on-write if it is too large to copy."""
    if mode in ("r+", "readwrite") and is_path(filename):
        with exempt():
            place = view.locate(os.fsdecode(filename)).place
            if view.is_too_large_to_copy(place):
                mode = "c"
    return new(kind, filename, dtype, mode, *args, **kw)


@passes_on
def _map_file(
    view: View, from_file: Function, filename: FilePath, shared: bool | None = None, *args: Any, **kwargs: Any
) -> object:
    with exempt():
        place = view.locate(os.fsdecode(filename)).place
        shared = shared and not view.is_too_large_to_copy(place)  # else it is mapped copy-on-write
        if shared:
            place = _update(view, os.fsdecode(filename))
    return from_file(place, shared, *args, **kwargs)


def _adapt_shared_memory(replacements: Replacements, module: ModuleType) -> None:
    """Keep blocks from the resource tracker, which would remove the user's real block as the replay ends."""
    untracked = SimpleNamespace(register=lambda *_: None, unregister=lambda *_: None)
    replacements.set(module, "resource_tracker", untracked)
    replacements.set(module, "mmap", SimpleNamespace(mmap=_map_block))


@passes_on
def _map_block(descriptor: int, size: int, **options: Any) -> mmap.mmap:
    try:
        return mmap.mmap(descriptor, size, **options)
    except PermissionError:  # it was too large to copy, and so is open only for reading
        return mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY)


@passes_on
def _create_store(
    create: Function, hostname: str, port: int, rank: int, world_size: int, *_: object, **__: object
) -> object:
    """Give a lone rank a local store, and refuse others: `init_process_group` would wait for many minutes."""
    if world_size != 1:
        refuse("reach the network")
    return torch.distributed.HashStore()
