"""`recover=True` for a Hugging Face Trainer: as `train` begins, deal with the last crash and choose a checkpoint."""

import itertools
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from ..._bundle.containers import stored_attributes
from ..._recover import restart
from ..._recover.digest import short
from ..._recover.experiment import Experiment, numbers_of
from ..._recover.identity import Identity, Launch, launches
from ..._recover.matching import Matching
from ..._recover.readings import save_readings
from ..._util.code import users_bases
from ..._util.patches import Patches
from .state import evaluation_datasets

if TYPE_CHECKING:
    from transformers import Trainer

_MACHINE_SETTINGS = ("local_rank", "dataloader_num_workers", "dataloader_prefetch_factor")
_MACHINERY = {"Trainer", "Accelerator", "PartialState"}

_runs = itertools.count()


class HuggingFaceRecovery:
    """Recovers the job in one call of `train`."""

    def __init__(self, trainer: "Trainer", dirpath: Path, launch: Launch | None, max_skipped: int | None) -> None:
        self._trainer: Any = trainer  # its own annotations allow None for what `train` requires
        self._dirpath = dirpath
        self._launch = launch
        self._max_skipped = launch.max_skipped if launch and launch.max_skipped is not None else max_skipped
        self._resumed: str | None = None  # our checkpoint, until its random states have been set

    def start(self, given: str | bool | None, patches: Patches) -> str | bool | None:
        """Find the job, and return the checkpoint to use in place of `given`, the script's `resume_from_checkpoint`."""
        own = self._checkpoint(given)
        loaders = self._loaders()
        path = own and os.path.realpath(own.path)
        experiment = _experiment_of(self._trainer)
        script = experiment.script(path, own.global_step if own else 0)
        identity = Identity(script, launches(self._launch), next(_runs), experiment.data({"train": loaders["train"]}))
        homes = map(Path, self._launch.homes.values()) if self._launch else ()
        job = Matching(self._dirpath, homes, identity, path).choose(loaders, identity.data)
        self.job = job
        job.take_over(identity, self._max_skipped)
        job.state.cannot_rescue = _why_not_whole(self._trainer)
        instead = restart.go_on(job, own, is_supervised=self._launch is not None)
        self._resumed = instead if instead == str(job.checkpoint) else None
        patches.wrap_own(self._trainer, "_save_checkpoint", self._save_checkpoint)
        patches.wrap_own(self._trainer, "training_step", self._training_step)
        return instead or given

    def describe_job(self) -> dict[str, Any]:
        """Return the fields that recovery sets in a bundle's Setup."""
        return {"experiment": self.job.name, "max_skipped": self._max_skipped}

    def after_crash(self, bundle: Path) -> None:
        with suppress(OSError):
            save_readings(bundle, self._loaders())

    def finish(self) -> None:
        restart.finish(self.job, is_supervised=self._launch is not None)

    def _training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Set the rescued random states before the first step.

        At the start of an epoch the Trainer sets them before its loader has drawn, and ours are from after that.
        """
        if self._resumed:
            self._trainer._load_rng_state(self._resumed)
            self._resumed = None
        return step(*args, **kwargs)

    def _save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        save(*args, **kwargs)
        arguments = self._trainer.args
        step = self._trainer.state.global_step
        if not arguments.save_only_model:
            restart.note_checkpoint(self.job, os.path.join(arguments.output_dir, f"checkpoint-{step}"), step)

    def _checkpoint(self, given: str | bool | None) -> restart.Checkpoint | None:
        from transformers.trainer_utils import get_last_checkpoint

        with suppress(OSError, TypeError, ValueError, KeyError):  # there is none, or the Trainer will say what is wrong
            path = get_last_checkpoint(self._trainer.args.output_dir) if given is True else given
            state = json.loads(Path(str(path), "trainer_state.json").read_bytes())
            return restart.Checkpoint(str(path), state["global_step"])
        return None

    def _loaders(self) -> dict[str, DataLoader]:
        """Make loaders over the datasets as given. Asking the Trainer for its own would prepare each a second time."""
        trainer = self._trainer
        datasets = {"train": trainer.train_dataset} | evaluation_datasets(trainer)
        return {name: DataLoader(each, collate_fn=trainer.data_collator) for name, each in datasets.items()}


def _experiment_of(trainer: Any) -> Experiment:
    experiment = Experiment(lambda value: any(kind.__name__ in _MACHINERY for kind in type(value).__mro__))
    experiment.add_model(trainer.model)
    arguments = {name: each for name, each in trainer.args.to_dict().items() if name not in _MACHINE_SETTINGS}
    experiment.facts.fixed["the training arguments"] = short(numbers_of(arguments))
    experiment.add_attributes("the Trainer", trainer, {"args": arguments, "loss": trainer.compute_loss_func})
    for callback in _users_callbacks(trainer):
        experiment.add_attributes(f"the callback {type(callback).__name__}", callback, stored_attributes(callback))
    return experiment


def _users_callbacks(trainer: "Trainer") -> list[object]:
    return [each for each in trainer.callback_handler.callbacks if users_bases(type(each))]


def _why_not_whole(trainer: "Trainer") -> str | None:
    """Return why a rescued state would not be whole, or None.

    A snapshot has none of the callbacks, and one of the user's may keep an average of the weights or a schedule.
    """
    stateful = [type(each).__name__ for each in _users_callbacks(trainer) if stored_attributes(each)]
    return f"the callback {stateful[0]} has a state, which a bundle does not hold" if stateful else None
