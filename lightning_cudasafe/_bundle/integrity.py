"""Check that a bundle's files are the ones that were saved. Runs none of its code."""

import mmap
import zlib
from pathlib import Path

from .manifest import MANIFEST, OPTIONAL, BundleError, Manifest
from .migrate import read_collation


def verify(folder: Path, manifest: Manifest, *, contents: bool = True) -> None:
    """Raise BundleError unless the bundle's files are intact. Optional files may be missing or damaged.

    Without `contents` it checks only their sizes, which is quick.
    """
    if not {"python", "torch"} <= manifest.setup.versions.keys():
        raise BundleError(f"{folder / MANIFEST} cannot be read (it lacks the versions). Copy the bundle again.")
    optional = set(manifest.optional_files)
    for name in manifest.data_files:
        if name in optional and name in manifest.files:
            _refuse_link(folder / name)
        else:
            verify_file(folder, manifest, name, contents=contents)
    read_collation(folder)


def lost_files(folder: Path, manifest: Manifest) -> list[str]:
    """Return the optional files that are missing or damaged. None of them may be loaded."""
    lost = []
    for name in manifest.optional_files:
        try:
            if name in manifest.files:  # The epoch that a bisect has just recorded has no checksums.
                _compare(folder, manifest, name, contents=True)
        except BundleError:
            lost.append(name)
    return lost


def verify_file(folder: Path, manifest: Manifest, name: str, *, contents: bool = True) -> None:
    _refuse_link(folder / name)  # the name is made from a serial number, so a manifest cannot choose the path
    _compare(folder, manifest, name, contents=contents)


def _refuse_link(file: Path) -> None:
    if file.is_symlink():
        raise BundleError(f"{file} is a link, and a bundle may not point outside its folder. Copy the file itself.")


def _compare(folder: Path, manifest: Manifest, name: str, *, contents: bool) -> None:
    file = folder / name
    try:
        size, checksum = manifest.files[name]
        if file.stat().st_size != size:
            raise BundleError(f"{file} has {file.stat().st_size} bytes instead of {size}. Copy the bundle again.")
        if contents:
            with _mapped(file) as data:
                if zlib.crc32(data) != checksum:
                    raise BundleError(f"{file} has been altered since the crash. Copy the bundle again.")
    except (KeyError, ValueError):
        raise BundleError(f"The manifest of {folder} has no checksum for {name}. Copy the bundle again.") from None
    except OSError as error:
        raise BundleError(f"{file} cannot be read ({error.strerror}). Copy the whole folder again.") from error


def holds_bytecode(folder: Path, manifest: Manifest) -> bool:
    """Return whether a replay would need bytecode from the bundle.

    Classes from a script or a notebook are saved by value, and their bytecode crashes any other Python.
    """
    for name in [*(step.file for step in manifest.steps), *(snapshot.file for snapshot in manifest.snapshots)]:
        with _mapped(folder / name) as data:
            mark = data.rfind(OPTIONAL.encode())
            needed = mark if mark >= 0 else len(data)
            if data.rfind(b"_make_function", 0, needed) >= 0:
                return True
    return False


def _mapped(file: Path) -> mmap.mmap:
    with file.open("rb") as opened:
        return mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
