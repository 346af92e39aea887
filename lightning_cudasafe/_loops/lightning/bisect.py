"""`bisect_epoch`: carry a model and its data to another process, record their epoch there, and search it."""

import os
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..._bundle import revive
from ..._bundle.pickling import take_apart
from ..._diagnose.options import BISECT_DISK_LIMIT, BISECT_TIME_LIMIT, BisectError, BisectOptions
from ..._launch.bisect import RECORDING, scratch_folder, search_recording
from ..._replay import spawn
from ..._replay.trial_error import TrialError
from ..._report.bisection import Bisection
from ..._util import rng
from ..._util.errors import headline
from ..._util.patches import Patches
from .epoch import RecordEpochs
from .rewind import run_one_epoch
from .state import QUIET, lightning_package
from .taps import tap_loaders

_ARGUMENTS = "fit.pickle"
_DATA = "fit.safetensors"
_ERROR = "fit-error.txt"
_USE_A_SCRIPT = "Put the run in a script, and use: cudasafe bisect train.py"


@dataclass(frozen=True)
class _Fit:
    """The arguments of `bisect_epoch` that hold no tensors."""

    lightning: str  # the package's name
    trainer_kwargs: dict[str, Any]
    ckpt_path: str | os.PathLike[str] | None
    epoch: int | None
    seed: int | None
    states: dict[str, Any]  # the caller's random states, for when there is no seed
    working_directory: str
    options: BisectOptions


def bisect_epoch(
    model: nn.Module,
    train_dataloaders: object = None,
    *,
    datamodule: object = None,
    trainer_kwargs: dict[str, Any] | None = None,
    ckpt_path: str | os.PathLike[str] | None = None,
    epoch: int | None = None,
    seed: int | None = None,
    find_all: bool = False,
    val_dataloaders: object = None,
    dirpath: str | os.PathLike[str] | None = None,
    time_limit: float = BISECT_TIME_LIMIT,
    max_trials: int | None = None,
    disk_limit: int = BISECT_DISK_LIMIT,
) -> Bisection:
    """Run one epoch and its validation on a copy of `model`, and find the fewest steps and samples that fail.

    Ctrl-C during the search, like a spent budget, returns the best result so far with `minimal` false.

    If the steps or the dataset draw from torch's global generator, a later epoch gets another order than it had in the
    run. In that case, give the loader its own generator, or bisect the script.

    Args:
        model: A LightningModule. It is not changed, and nor is this process's device.
        train_dataloaders, val_dataloaders, datamodule: As for `Trainer.fit`.
        trainer_kwargs: Arguments for the Trainer. Its device is also that of the trials.
        ckpt_path: A checkpoint to take the weights, the optimizers and the step count from.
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
    pl = import_module(lightning_package(model))
    if not isinstance(model, pl.LightningModule):
        raise TypeError(f"model must be a LightningModule, got {type(model).__name__}")
    if epoch is not None and epoch < 0:
        raise ValueError(f"epoch must not be negative, got {epoch}")
    if "://" in str(dirpath):
        raise ValueError(f"dirpath must be a local folder for a bisect, not a URL: {dirpath}")
    trainer_kwargs = dict(trainer_kwargs or {})
    folder = Path(dirpath or Path(trainer_kwargs.get("default_root_dir") or ".", "cudasafe"))
    options = BisectOptions(str(folder.expanduser().absolute()), find_all, None, time_limit, max_trials, disk_limit)
    states = rng.StateReader(revive.CPU).read()
    fit = _Fit(pl.__name__, trainer_kwargs, ckpt_path, epoch, seed, states, os.getcwd(), options)
    data = {"train_dataloaders": train_dataloaders, "val_dataloaders": val_dataloaders, "datamodule": datamodule}
    with scratch_folder(options) as scratch:
        try:
            (scratch / _ARGUMENTS).write_bytes(cloudpickle.dumps(fit))
            pickled = take_apart(
                (model, data), {}, leave_out=lambda part: isinstance(part, (pl.Trainer, _BaseDataLoaderIter))
            )
            if pickled.lost_modules:
                raise TypeError(f"{pickled.lost_modules[0]} refuses to be pickled")
            pickled.write(scratch / _DATA)
        except Exception as error:  # pickling runs the user's code, and reading a dead device raises
            reason = headline(error)
            raise BisectError(
                f"The arguments cannot be copied to another process ({reason}). {_USE_A_SCRIPT}"
            ) from error
        ending = spawn.run_child(__name__, scratch, spawn.NO_LIMIT, gpus=True)
        trial_error = ending.trial_error
        if (scratch / _ERROR).exists():
            trial_error = (scratch / _ERROR).read_text(encoding="utf-8")
        return search_recording(scratch, trial_error, ending.status, options)


def main() -> None:
    """Record the epoch, in a process that sees the GPUs and may kill one. Any error is left in a file."""
    spawn.take_output_for_progress()
    spawn.end_with_parent()
    spawn.tell("recording the epoch")
    scratch = Path.cwd()
    try:
        fit = cloudpickle.loads((scratch / _ARGUMENTS).read_bytes())
        os.chdir(fit.working_directory)
        _run(scratch, fit)
    except (Exception, SystemExit) as error:
        (scratch / _ERROR).write_text(str(TrialError.of(error)), encoding="utf-8")
        os._exit(1)  # no destructors: they abort on a dead device
    os._exit(0)


def _run(scratch: Path, fit: _Fit) -> None:
    pl = import_module(fit.lightning)
    trainer = _trainer(pl, scratch, fit)
    if trainer.world_size > 1:
        raise BisectError(f"bisect_epoch runs on one device. For several: {_USE_A_SCRIPT}")
    model, data = revive.load(scratch / _DATA, trainer.strategy.root_device)
    with Patches() as patches:
        tap_loaders(trainer, patches, _forget_workers)
        run_one_epoch(trainer, patches, fit.epoch)
        if fit.seed is None:
            rng.set_states(fit.states, revive.CPU)
        else:
            pl.seed_everything(fit.seed, workers=os.environ.get("PL_SEED_WORKERS") == "1", verbose=False)
        trainer.fit(model, **data, ckpt_path=fit.ckpt_path)


def _trainer(pl: ModuleType, scratch: Path, fit: _Fit) -> Any:
    """Make the Trainer that the caller asked for, except that it writes no logs or checkpoints."""
    given = fit.trainer_kwargs.get("callbacks") or []
    muted = (pl.callbacks.Checkpoint, pl.callbacks.ProgressBar, pl.callbacks.ModelSummary)
    callbacks = [each for each in (given if isinstance(given, list) else [given]) if not isinstance(each, muted)]
    defaults = {"devices": 1}
    if fit.ckpt_path is None and "max_steps" not in fit.trainer_kwargs:
        defaults["max_epochs"] = (fit.epoch or 0) + 1
    callbacks.append(RecordEpochs(str(scratch / RECORDING), fit.options.disk_limit, fit.options.find_all))
    fixed = QUIET | {"callbacks": callbacks, "num_sanity_val_steps": 0, "default_root_dir": scratch}
    return pl.Trainer(**defaults | fit.trainer_kwargs | fixed | {"logger": pl.loggers.logger.DummyLogger()})


def _forget_workers(loader: object, in_use: object) -> None:
    """Drop the placeholder for persistent workers, which stayed behind in the caller's process."""
    if isinstance(loader, DataLoader) and isinstance(loader._iterator, revive.Placeholder):
        loader._iterator = None


if __name__ == "__main__":
    main()
