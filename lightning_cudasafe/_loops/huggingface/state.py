"""A Hugging Face Trainer as a LoopState."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..._bundle.containers import ROOT
from ..._bundle.manifest import loader_name
from ..._bundle.revive import Muted, Placeholder
from ..._record.loop import Lighten
from ..plain.parts import Parts, unwrapped
from ..plain.state import PlainState, device_of

if TYPE_CHECKING:
    from transformers import Trainer

_DATASETS = ("train_dataset", "eval_dataset")


def default_dirpath(trainer: "Trainer") -> Path:
    """Return the bundles' folder. Its name starts with "_", which keeps `push_to_hub` from uploading it."""
    return Path(trainer.args.output_dir or ".", "_cudasafe").absolute()


def evaluation_datasets(trainer: "Trainer") -> dict[str, Any]:
    """Return the Trainer's evaluation datasets, by the names that skip lists give their loaders."""
    given = trainer.eval_dataset
    if given is None:
        return {}
    datasets = given.values() if isinstance(given, dict) else [given]
    return {loader_name("validate", number, ROOT): each for number, each in enumerate(datasets)}


class HuggingFaceState(PlainState):
    """Reads the state of a Trainer that has begun to train or to evaluate."""

    loop = "huggingface"

    def __init__(self, trainer: "Trainer", is_training: bool, job: dict[str, Any]) -> None:
        """`job` has the fields of a bundle's Setup that recovery sets."""
        self._job = job
        parts = Parts({"model": unwrapped(trainer.model)})
        if is_training:
            for each in (trainer.optimizer, trainer.lr_scheduler, trainer.accelerator.scaler):
                parts.adopt(each)
        super().__init__(parts, {}, device_of(parts.models["model"]))
        self.trainer = trainer
        self.default_dirpath = default_dirpath(trainer)
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            self.sharded = trainer.model_wrapped

    @property
    def homes(self) -> set[str]:
        return {kind.__module__ for kind in type(self.trainer).__mro__}

    def describe(self) -> dict[str, Any]:
        return super().describe() | self._job

    def snapshot_contents(self, lighten: Lighten, *, is_full: bool) -> dict[str, Any]:
        trainer = self.trainer
        data = {name: part for name, part in vars(trainer).items() if not hasattr(part, "state_dict")}
        altering_hooks = [
            f"{type(each).__name__}.on_pre_optimizer_step"
            for each in trainer.callback_handler.callbacks
            if not each.on_pre_optimizer_step.__module__.startswith("transformers.")
        ]
        own = {"trainer": lighten(trainer, data, _DATASETS), "guards": dict.fromkeys(altering_hooks, "gradients")}
        return super().snapshot_contents(lighten, is_full=is_full) | own

    def stand_in_for(self, value: object) -> Placeholder | None:
        if value is self.trainer.callback_handler:
            return Muted("CallbackHandler")
        return super().stand_in_for(value)
