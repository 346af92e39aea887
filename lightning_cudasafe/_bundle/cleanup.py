"""Remove what killed processes of ours have left half written. Standard library only.

Each such file has a name that only we give, and its writer is known. It goes once that writer is seen to have ended.
A writer on another machine cannot be seen, so its files go once they have not changed for a long time.
"""

import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from .jobs import AT_WORK, manifests_in
from .manifest import BundleError
from .saving import WRITER, has_ended, holding

_HOUR = 3600  # seconds; far longer than any pause between two writes, and than clocks differ
_WEEK = 7 * 24 * _HOUR  # A bisect may only read its recording for as long as its time limit allows.

_RANDOM = "[a-z0-9_]{8}"  # what `tempfile` adds to a name
_DATA_FILE = r"((step|anchor|outline|items|census|collate)-\d+|frozen)\.safetensors"
_OWN_FILE = rf"{_DATA_FILE}|(manifest|report|bisect|collation|job|skipped-[0-9a-f]{{6}})\.json"
_RECOVERY = ".recovery"

# The names of temporary files and folders, with the time for which those of an unseen writer are kept.
_TEMPORARY = {
    rf"\.partial-(?P<writer>{WRITER})-.+": _HOUR,
    rf"\.partial-[0-9a-f]{{32}}-((?P<writer>{WRITER})-)?{_RANDOM}": _HOUR,
    rf"\.partial-\d+-({_OWN_FILE})": _HOUR,  # as earlier releases named them
    r"\.claim-[0-9a-f]{8}": _HOUR,
    rf"\.cudasafe-(?P<writer>{WRITER})-{_RANDOM}": _HOUR,
    rf"\.bisect-(?P<writer>{WRITER})-{_RANDOM}": _WEEK,
}


def remove_partial_files(dirpath: Path) -> None:
    """Remove abandoned files from a folder, its bundles and its recovery state.

    It creates nothing, follows no link and never raises.
    """
    _remove_temporary(dirpath)
    if not os.path.islink(dirpath / _RECOVERY):
        for folder, _, _ in os.walk(dirpath / _RECOVERY):
            _remove_temporary(Path(folder))
    with suppress(OSError):
        for bundle, _ in manifests_in(dirpath):
            if not bundle.is_symlink():
                _remove_unlisted(bundle)  # This comes first, because any removal counts as a change of the folder.
                _remove_temporary(bundle)


def _remove_temporary(folder: Path) -> None:
    with suppress(OSError):
        for path in list(folder.glob(".*")):
            with suppress(OSError):
                if _is_abandoned_temporary(path):
                    _remove(path)


def _is_abandoned_temporary(path: Path) -> bool:
    if re.fullmatch(rf"\.cudasafe-{_RANDOM}", path.name):  # Only its contents show that a rescue made it.
        return (path / "rescue.pickle").exists() and _is_abandoned(path, None, _HOUR)
    for pattern, max_age in _TEMPORARY.items():
        if match := re.fullmatch(pattern, path.name):
            writer = match.groupdict().get("writer")
            if path.name.startswith(".claim-"):  # All ranks must use one name, so the writer's is inside.
                writer = next(iter(os.listdir(path)), None)
            return _is_abandoned(path, writer, max_age)
    return False


def _remove_unlisted(bundle: Path) -> None:
    """Remove the data files that an abandoned bundle's manifest does not list.

    A file is written before the manifest that lists it. The lock keeps us from coming between the two.
    """
    with suppress(OSError, BundleError), holding(bundle, wait=False) as manifest:
        listed = set(manifest.data_files)
        unlisted = [name for name in os.listdir(bundle) if re.fullmatch(_DATA_FILE, name) and name not in listed]
        if _is_abandoned(bundle, manifest.writer, _HOUR):
            for name in [*unlisted, AT_WORK]:
                _remove(bundle / name)


def _is_abandoned(path: Path, writer: str | None, max_age: float) -> bool:
    is_gone = has_ended(writer)
    if is_gone is not None:
        return is_gone
    last_change = max(each.lstat().st_mtime for each in [path, *path.rglob("*")])
    return time.time() - last_change > max_age


def _remove(path: Path) -> None:
    if path.is_symlink():
        return
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
