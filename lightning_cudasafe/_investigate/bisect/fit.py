"""Carry the arguments of `bisect_epoch` to another process, and record their epoch there."""

import os
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..._bundle import revive
from ..._bundle.pickling import take_apart
from ..._capture import rng, taps
from ..._capture.patches import Patches
from ..._replay import process
from .recorder import RecordEpochs
from .request import FIT_ARGUMENTS, FIT_DATA, FIT_ERROR, RECORDING, BisectError, Options
from .rewind import run_one_epoch

_USE_A_SCRIPT = "Put the run in a script, and use: cudasafe bisect train.py"


@dataclass(frozen=True)
class Fit:
    lightning: str
    trainer_kwargs: dict[str, Any]
    ckpt_path: str | None
    epoch: int | None
    seed: int | None
    states: dict[str, Any]  # the caller's random states, for when there is no seed
    working_directory: str
    options: Options


def pack(scratch: Path, model: Any, data: dict[str, Any], **fit: Any) -> None:
    package = taps.lightning_package(model)
    pl = import_module(package)
    if not isinstance(model, pl.LightningModule):
        raise TypeError(f"model must be a LightningModule, got {type(model).__name__}")
    arguments = Fit(lightning=package, states=rng.get_states(revive.CPU), working_directory=os.getcwd(), **fit)
    try:
        (scratch / FIT_ARGUMENTS).write_bytes(cloudpickle.dumps(arguments))
        pickled = take_apart(
            (model, data), {}, leave_out=lambda part: isinstance(part, (pl.Trainer, _BaseDataLoaderIter))
        )
        if pickled.lost_modules:
            raise TypeError(f"{pickled.lost_modules[0]} refuses to be pickled")
        pickled.write(scratch / FIT_DATA)
    except Exception as error:  # pickling runs the user's code, and reading a dead device raises
        reason = f"{type(error).__name__}: {error}"
        raise BisectError(f"The arguments cannot be copied to another process ({reason}). {_USE_A_SCRIPT}") from error


def main() -> None:
    """In a process of its own, which sees the GPUs and may kill one. Leaves the error that ended the run."""
    process.take_output_for_progress()
    scratch = Path.cwd()
    try:
        fit = cloudpickle.loads((scratch / FIT_ARGUMENTS).read_bytes())
        os.chdir(fit.working_directory)
        _run(scratch, fit)
    except (Exception, SystemExit) as error:
        (scratch / FIT_ERROR).write_text(f"{type(error).__name__}: {error}", encoding="utf-8")
        os._exit(1)  # no destructors: they abort on a dead device
    os._exit(0)


def _run(scratch: Path, fit: Fit) -> None:
    pl = import_module(fit.lightning)
    trainer = _trainer(pl, scratch, fit)
    if trainer.world_size > 1:
        raise BisectError(f"bisect_epoch runs on one device. For several: {_USE_A_SCRIPT}")
    model, data = revive.load(scratch / FIT_DATA, trainer.strategy.root_device)
    with Patches() as patches:
        taps.tap_loaders(trainer, patches, _forget_workers)
        run_one_epoch(trainer, patches, fit.epoch)
        if fit.seed is None:
            rng.set_states(fit.states, revive.CPU)
        else:
            pl.seed_everything(fit.seed, workers=os.environ.get("PL_SEED_WORKERS") == "1", verbose=False)
        trainer.fit(model, **data, ckpt_path=fit.ckpt_path)


def _trainer(pl: Any, scratch: Path, fit: Fit) -> Any:
    """As the caller asked, but it writes no logs or checkpoints."""
    given = fit.trainer_kwargs.get("callbacks") or []
    muted = (pl.callbacks.Checkpoint, pl.callbacks.ProgressBar, pl.callbacks.ModelSummary)
    callbacks = [each for each in (given if isinstance(given, list) else [given]) if not isinstance(each, muted)]
    defaults: dict[str, Any] = {"devices": 1}
    if fit.ckpt_path is None and "max_steps" not in fit.trainer_kwargs:
        defaults["max_epochs"] = (fit.epoch or 0) + 1
    fixed = {
        "callbacks": [*callbacks, RecordEpochs(str(scratch / RECORDING), fit.options.disk_limit, fit.options.find_all)],
        "logger": pl.loggers.logger.DummyLogger(),
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "default_root_dir": scratch,
    }
    return pl.Trainer(**defaults | fit.trainer_kwargs | fixed)


def _forget_workers(loader: Any, in_use: list[Any]) -> None:
    """Persistent workers from the caller's own run stayed behind."""
    if isinstance(loader, DataLoader) and isinstance(loader._iterator, revive.Placeholder):
        loader._iterator = None


if __name__ == "__main__":
    main()
