"""The three ways into a bisect: a model with its data, a script, or a bundle. The search runs in a fresh process."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ... import _attach
from ..._bundle.manifest import COLLATION, MANIFEST, read_manifest
from ..._bundle.seal import add_file
from ..._replay.process import NO_LIMIT, describe_exit, import_path, run_child
from ..._report.announce import say
from ..._report.bisection import Bisection, healthy
from ..._report.loading import from_plain
from ..launch import open_for_replay
from .progress import progress_bar
from .request import (
    DEFAULT_DISK_LIMIT,
    DEFAULT_TIME_LIMIT,
    FIT_ERROR,
    RECORDING,
    REFUSAL,
    REQUEST,
    RESULT,
    BisectError,
    Options,
    Request,
)


def bisect_epoch(
    model: Any,
    train_dataloaders: Any = None,
    *,
    datamodule: Any = None,
    trainer_kwargs: dict[str, Any] | None = None,
    ckpt_path: str | os.PathLike[str] | None = None,
    epoch: int | None = None,
    seed: int | None = None,
    find_all: bool = False,
    val_dataloaders: Any = None,
    dirpath: str | os.PathLike[str] | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
    max_trials: int | None = None,
    disk_limit: int = DEFAULT_DISK_LIMIT,
) -> Bisection:
    """Run one epoch and its validation on a copy of `model`, and find the fewest steps and samples that fail.

    Ctrl-C during the search, like a spent budget, returns the best result so far with `minimal` false.

    Args:
        model: A LightningModule. It is not changed, and nor is this process's device.
        train_dataloaders, val_dataloaders, datamodule: As for `Trainer.fit`.
        trainer_kwargs: Arguments for the Trainer. Its device is also that of the trials.
        ckpt_path: A checkpoint to take the weights and the optimizers from.
        epoch: The epoch whose order to use. The default is the checkpoint's next, or else 0.
        seed: For `seed_everything`, just before `fit`. The default is this process's present random state.
        find_all: Go on past each fault, and list every bad sample.
        dirpath: Where the epoch is kept meanwhile and the reduced bundle goes. The default is as for the callback.
        time_limit: Seconds for the search, once the epoch is recorded.
        max_trials: The most trials to run.
        disk_limit: Bytes that the recorded epoch may take.

    Raises:
        BisectError: If the epoch cannot be recorded or run again.
    """
    from . import fit
    from .store import collect

    if epoch is not None and epoch < 0:
        raise ValueError(f"epoch must not be negative, got {epoch}")
    trainer_kwargs = dict(trainer_kwargs or {})
    folder = Path(dirpath or Path(trainer_kwargs.get("default_root_dir") or ".", "cudasafe"))
    options = Options(str(folder.expanduser().absolute()), find_all, None, time_limit, max_trials, disk_limit)
    with _scratch(options) as scratch:
        fit.pack(
            scratch,
            model,
            {"train_dataloaders": train_dataloaders, "val_dataloaders": val_dataloaders, "datamodule": datamodule},
            trainer_kwargs=trainer_kwargs,
            ckpt_path=None if ckpt_path is None else os.fspath(ckpt_path),
            epoch=epoch,
            seed=seed,
            options=options,
        )
        say("recording the epoch...")
        ending = run_child(fit.__name__, scratch, NO_LIMIT, lambda line: None, gpus=True)
        error = (scratch / FIT_ERROR).read_text(encoding="utf-8") if (scratch / FIT_ERROR).exists() else ending.trouble
        return _search(scratch, collect(scratch / RECORDING, error, ending.status), options, is_fresh=True)


def bisect_script(command: Sequence[str], options: Options) -> Bisection:
    from .store import collect

    with _scratch(options) as scratch:
        attached = _attach.environment(
            f"{__package__}.recorder:RecordEpochs",
            folder=str(scratch / RECORDING),
            disk_limit=options.disk_limit,
            find_all=options.find_all,
        )
        # What the script prints must not mix with the result.
        status = subprocess.run([sys.executable, *command], env=os.environ | attached, stdout=2).returncode
        folder = collect(scratch / RECORDING, f"the script {describe_exit(status)}" if status else None, status)
        return _search(scratch, folder, options, is_fresh=True)


def bisect_bundle(bundle: Path, options: Options) -> Bisection:
    manifest, obstacle = open_for_replay(bundle, has_model=False)
    if obstacle is not None:
        raise BisectError(f"{bundle} cannot be searched: {obstacle}.")
    with _scratch(options) as scratch:
        folder = scratch / RECORDING  # the search adds files, and the bundle must stay as it is
        folder.mkdir()
        for name in (MANIFEST, COLLATION, *manifest.data_files):
            (folder / name).symlink_to(bundle / name)
        return _search(scratch, folder, options, is_fresh=False)


@contextmanager
def _scratch(options: Options) -> Iterator[Path]:
    """Beside the bundles, because the temporary folder is often in memory."""
    if sys.platform != "linux":
        raise BisectError("Bisecting needs Linux, where trials can be isolated by forking.")
    dirpath = Path(options.dirpath)
    is_new = not dirpath.exists()
    try:
        dirpath.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".bisect-", dir=dirpath, ignore_cleanup_errors=True)
    except OSError as error:
        raise BisectError(f"{dirpath} cannot be written to ({error}). Choose another dirpath (--dirpath).") from error
    try:
        with scratch as name:
            yield Path(name)
    finally:
        if is_new:
            with suppress(OSError):  # a healthy epoch leaves nothing behind
                dirpath.rmdir()


def _search(scratch: Path, folder: Path | None, options: Options, *, is_fresh: bool) -> Bisection:
    """`folder` is in a bundle's format, or None if the epoch was healthy."""
    if folder is None:
        return healthy()
    request = Request(options, import_path(read_manifest(folder).setup), os.getcwd(), str(folder), is_fresh)
    (scratch / REQUEST).write_text(json.dumps(asdict(request)))
    with _forwarded_interrupt() as forward_to, progress_bar(forward_to) as show:
        trouble = run_child(f"{__package__}.child", scratch, NO_LIMIT, show).trouble  # it keeps its own time
    if (scratch / REFUSAL).exists():
        raise BisectError((scratch / REFUSAL).read_text(encoding="utf-8"))
    if trouble is not None:
        raise BisectError(f"The search failed for its own reasons: {trouble}.")
    result = from_plain(Bisection, json.loads((scratch / RESULT).read_bytes()))
    if result.bundle is not None:
        add_file(Path(result.bundle), RESULT, result.to_json())
    return result


@contextmanager
def _forwarded_interrupt() -> Iterator[Callable[[int], None]]:
    """Once given the searching process's id, the first Ctrl-C asks it for its result. A second one is as usual."""
    before = signal.getsignal(signal.SIGINT)
    can_handle = threading.current_thread() is threading.main_thread() and before is not None

    def forward_to(pid: int) -> None:
        def forward(*arguments: object) -> None:
            signal.signal(signal.SIGINT, before)
            say("Stopping with the best result so far. Press Ctrl-C again to give it up.")
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGINT)

        if can_handle:
            signal.signal(signal.SIGINT, forward)

    try:
        yield forward_to
    finally:
        if can_handle:
            signal.signal(signal.SIGINT, before)
