"""Bisect a script or a bundle, from the caller's process."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from .._bundle.manifest import BISECT, COLLATION, MANIFEST
from .._bundle.saving import add_file, this_writer
from .._diagnose.options import BisectError, BisectOptions
from .._replay.spawn import describe_exit
from .._report.bisection import Bisection
from .._util.bugs import PACKAGE
from .._util.signals import unwinding
from .replay import investigate, open_for_replay

RECORDING = "recording"


def bisect_script(command: Sequence[str], options: BisectOptions) -> Bisection:
    """Bisect a script.

    A Lightning Trainer's epoch is recorded and replayed, and any other loop is fed trial batches.
    """
    from .._diagnose.bisect.record_result import result_of
    from .._diagnose.bisect.records import RecordSearch
    from .feeding import ScriptSearch

    with scratch_folder(options) as scratch, tempfile.TemporaryDirectory(prefix="cudasafe-") as links:
        short = Path(links, "s")  # A loader's workers have sockets in it, whose paths may have 107 bytes.
        short.symlink_to(scratch.absolute())
        arguments = {"folder": str(scratch / RECORDING), "disk_limit": options.disk_limit, "find_all": options.find_all}
        lightning = {"callback": f"{PACKAGE}._loops.lightning.epoch:RecordEpochs", "arguments": arguments}
        state = RecordSearch(options.find_all, most_trials=options.max_trials)
        search = ScriptSearch(command, short, state, options.time_limit, **lightning)
        try:
            search.start()
            if (scratch / RECORDING).exists() or not search.state.has_seen_a_loop:
                status = search.status or 0
                error = f"the script {describe_exit(status)}" if status else None
                return search_recording(scratch, error, status, options)
            stopped = search.finish()
        except subprocess.TimeoutExpired:
            stopped = "the time limit was reached"
        except KeyboardInterrupt:
            if not search.state.failures:
                raise
            stopped = "it was interrupted"
    return result_of(search.state, stopped)


def bisect_bundle(bundle: Path, options: BisectOptions) -> Bisection:
    manifest, obstacle = open_for_replay(bundle, has_model=False)
    if obstacle is not None:
        raise BisectError(f"{bundle} cannot be searched: {obstacle}.")
    with scratch_folder(options) as scratch:
        folder = scratch / RECORDING  # the search adds files, and the bundle must stay as it is
        folder.mkdir()
        for name in (MANIFEST, COLLATION, *manifest.data_files):
            (folder / name).symlink_to(bundle / name)
        return _search(scratch, folder, options, is_fresh=False)


def search_recording(scratch: Path, error: str | None, status: int, options: BisectOptions) -> Bisection:
    """Search the epoch that was recorded in `scratch`. `error` and `status` say how the recorded run ended."""
    from .epoch_store import collect

    folder = collect(scratch / RECORDING, error, status)
    if folder is None:
        return Bisection("not_reproduced", "No step failed.")
    return _search(scratch, folder, options, is_fresh=True)


@contextmanager
def scratch_folder(options: BisectOptions) -> Iterator[Path]:
    """Make a scratch folder beside the bundles, because the temporary folder is often in memory."""
    if sys.platform != "linux":
        raise BisectError("Bisecting needs Linux, where trials can be isolated by forking.")
    dirpath = Path(options.dirpath)
    is_new = not dirpath.exists()
    try:
        dirpath.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(
            prefix=f".bisect-{this_writer()}-", dir=dirpath, ignore_cleanup_errors=True
        )
    except OSError as error:
        raise BisectError(f"{dirpath} cannot be written to ({error}). Choose another dirpath (--dirpath).") from error
    try:
        with unwinding(), scratch as name:
            yield Path(name)
    finally:
        if is_new:
            with suppress(OSError):  # a healthy epoch leaves nothing behind
                dirpath.rmdir()


def _search(scratch: Path, folder: Path, options: BisectOptions, is_fresh: bool) -> Bisection:
    result, ending = investigate(scratch, folder, options.device or "cpu", options.time_limit, options, is_fresh)
    if not isinstance(result, Bisection):
        raise BisectError(f"The search failed for its own reasons: {ending.trial_error}.")
    if result.bundle is not None:
        add_file(Path(result.bundle), BISECT, result.to_json())
    return result
