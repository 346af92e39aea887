"""A Hugging Face Trainer as a LoopState."""

from pathlib import Path
from typing import Any

from ..._bundle.revive import Muted, Placeholder
from ..._record.loop import Lighten
from ..plain.parts import Parts, unwrapped
from ..plain.state import PlainState, device_of

_DATASETS = ("train_dataset", "eval_dataset")


def default_dirpath(trainer: Any) -> Path:
    """`push_to_hub` uploads all of `output_dir` but for the checkpoints and the names that start with "_"."""
    return Path(trainer.args.output_dir or ".", "_cudasafe").absolute()


class TrainerState(PlainState):
    """Owns nothing: it reads a Trainer that has begun to train or to evaluate."""

    loop = "huggingface"

    def __init__(self, trainer: Any, is_training: bool, job: dict[str, Any]) -> None:
        """`job` has the fields of a bundle's Setup that recovery sets."""
        self._job = job
        parts = Parts({"model": unwrapped(trainer.model)})
        for each in (trainer.optimizer, trainer.lr_scheduler, trainer.accelerator.scaler) if is_training else ():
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

    def stand_in_for(self, value: Any) -> Placeholder | None:
        if value is self.trainer.callback_handler:
            return Muted("CallbackHandler")
        return super().stand_in_for(value)
