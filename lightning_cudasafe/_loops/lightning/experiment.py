"""Collect the facts that identify a `fit`, for recovery."""

from typing import TYPE_CHECKING

from ..._bundle.containers import stored_attributes
from ..._recover.digest import short
from ..._recover.experiment import Experiment, numbers_of
from .parts import bookkeeping_of, is_machinery, training_callbacks

if TYPE_CHECKING:
    from .annotations import Trainer

_TRAINER_SETTINGS = (
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "accumulate_grad_batches", "precision", "world_size"),
    *("gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches", "limit_val_batches", "overfit_batches"),
    *("val_check_interval", "check_val_every_n_epoch", "reload_dataloaders_every_n_epochs"),
)


def experiment_of(trainer: "Trainer") -> Experiment:
    """Describe a `fit`. Call this before any checkpoint is loaded, and before the strategy is set up."""
    experiment = Experiment(is_machinery)
    digester = experiment.digester
    facts = experiment.facts
    experiment.add_model(trainer.lightning_module, bookkeeping_of(trainer.lightning_module))
    for name in _TRAINER_SETTINGS:
        facts.fixed[f"the Trainer's {name}"] = short(getattr(trainer, name))
    if trainer.datamodule is not None:
        experiment.add_attributes("the datamodule", trainer.datamodule, _users_attributes(trainer.datamodule))
    for name, callback in training_callbacks(trainer).items():
        digester.pass_over(callback)
        facts.settings[f"the callback {name}"] = short(digester.of(_users_attributes(callback)))
    for stage, loop in (("train", trainer.fit_loop), ("validate", trainer.fit_loop.epoch_loop.val_loop)):
        facts.settings[f"the {stage} loader or its data"] = short(digester.of(loop._data_source.instance))
    experiment.add_code(facts)
    return experiment


def add_optimizers(experiment: Experiment, trainer: "Trainer") -> None:
    """Add the optimizers and schedulers, once they have been made and before their state is loaded."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    kinds = [type(each).__name__ for each in (*trainer.optimizers, *schedulers)]
    numbers = [numbers_of(dict(each)) for each in (*groups, *map(vars, schedulers))]
    experiment.facts.fixed["the optimizers"] = short(kinds, numbers)
    functions = [value for each in schedulers for name, value in vars(each).items() if name != "optimizer"]
    experiment.facts.settings["the schedulers"] = short(experiment.digester.of(functions))


def _users_attributes(owner: object) -> dict[str, object]:
    return {name: value for name, value in stored_attributes(owner).items() if name not in bookkeeping_of(owner)}
