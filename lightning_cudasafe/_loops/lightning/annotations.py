"""Lightning's types, to be imported only under `TYPE_CHECKING`. At run time they may be `lightning.pytorch`'s."""

from typing import Any

import pytorch_lightning as pl
from pytorch_lightning import loops
from pytorch_lightning.trainer import states
from pytorch_lightning.utilities import CombinedLoader


class State(states.TrainerState):
    """The state of a Trainer that is running."""

    fn: states.TrainerFn
    stage: Any  # a RunningStage, except between stages


class FitLoop(loops._FitLoop):
    """The loop of a `fit` whose data has been set up."""

    _combined_loader: CombinedLoader
    _data_fetcher: loops.fetchers._DataFetcher
    epoch_progress: Any  # Lightning's annotation lacks the counters `started` and `processed`


class Trainer(pl.Trainer):
    """A Trainer, with the attributes that its connectors set on it from outside."""

    state: State
    fit_loop: FitLoop
    callbacks: list[pl.Callback]
    datamodule: pl.LightningDataModule | None
    fast_dev_run: int
    check_val_every_n_epoch: int | None
    val_check_batch: float
    _user_hooks: Any  # a replay adds it
