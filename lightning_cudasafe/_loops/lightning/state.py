"""A Trainer as a LoopState."""

import multiprocessing
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ..._bundle.revive import Muted, Placeholder, optional_from_here
from ..._record.loop import Lighten
from ..._util.code import functions_in, users_bases
from ..._util.patches import Patches
from ..._util.signals import terminate_soon
from .altering_hooks import altering_hooks_of
from .hooks import RecordingCallback
from .loop_position import LoopPositions, has_state

if TYPE_CHECKING:
    from .annotations import Trainer

QUIET: dict[str, Any] = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)

_TRAINER_ARGUMENTS = ("max_epochs", "max_steps", "gradient_clip_val", "gradient_clip_algorithm")
_RANKS = ("local_rank", "node_rank", "num_nodes", "num_devices")
_SHARDING = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}
_SCALER_STATE = ("_scale", "_growth_tracker", "_init_scale", "_growth_factor", "_backoff_factor", "_growth_interval")


def lightning_package(instance: object) -> str:
    unified = any(base.__module__.startswith("lightning.pytorch") for base in type(instance).__mro__)
    return "lightning.pytorch" if unified else "pytorch_lightning"


def spawns_ranks(trainer: "Trainer") -> bool:
    """Return whether the user's process only waits for the ranks, as under `ddp_spawn` and in a notebook."""
    return hasattr(trainer.strategy.launcher, "_start_method")


class TrainerState:
    """Reads the state of a Trainer, in training and in a replay alike."""

    homes = ()
    loop_positions: LoopPositions | None = None  # in a run that could be resumed
    job: Callable[[], dict[str, Any]] | None = None  # under `recover`, it describes the job

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer
        self._pl = sys.modules[lightning_package(trainer)]
        self.device = trainer.strategy.root_device
        self.rank = trainer.global_rank
        root = trainer.default_root_dir
        self.default_dirpath = Path("." if "://" in root else root, "cudasafe").absolute()  # a replay needs it local

    @property
    def module(self) -> Any:
        return self.trainer.lightning_module

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self.trainer.optimizers)

    @property
    def sharded(self) -> nn.Module | None:
        strategy = self.trainer.strategy
        return strategy.model if any(kind.__name__ in _SHARDING for kind in type(strategy).__mro__) else None

    def describe(self) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "loop": "lightning",
            "versions": {"lightning": self._pl.__version__},
            "lightning": self._pl.__name__,
            "entry": trainer.state.fn.value,
            "precision": str(trainer.precision),
            "world_size": trainer.world_size,
            "ranks": {name: getattr(trainer, name) for name in _RANKS},
            "trainer_arguments": {name: getattr(trainer, name) for name in _TRAINER_ARGUMENTS},
            "has_logger": bool(trainer.loggers),
            "launcher": getattr(multiprocessing.parent_process(), "pid", None) if spawns_ranks(trainer) else None,
            "resumable": self.loop_positions is not None,
            **(self.job() if self.job else {}),
        }

    def snapshot_contents(self, lighten: Lighten, *, is_full: bool) -> dict[str, Any]:
        trainer = self.trainer
        module = self.module
        is_whole = self.sharded is None
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # Under manual optimization, gradients may be carried past an optimizer step.
        keeps_gradients = is_full and not module.automatic_optimization
        plugins = [each for each in (trainer.precision_plugin, trainer.strategy) if any(altering_hooks_of(each))]
        return {
            "optimizers": self.optimizers if is_whole else None,
            "schedulers": list(trainer.lr_scheduler_configs) if is_whole else None,
            # Its state_dict() would synchronise to read the scale.
            "scaler": scaler and {name: getattr(scaler, name, None) for name in _SCALER_STATE},
            "gradients": [(p, p.grad) for p in module.parameters() if keeps_gradients and p.grad is not None],
            "datamodule": None if trainer.datamodule is None else lighten(trainer.datamodule),
            "loaders": [_loaders(each) for each in (trainer.train_dataloader, trainer.val_dataloaders)],
            "guards": {name: kind for each in (*trainer.callbacks, *plugins) for name, kind in altering_hooks_of(each)},
            "bookmark": self.loop_positions.take() if self.loop_positions and is_full else None,
            "optional": optional_from_here,
            "plugins": [(type(each), _settings(each)) for each in plugins],
            "callbacks": [self._callback(each, lighten) for each in trainer.callbacks],
        }

    def _callback(self, callback: object, lighten: Lighten) -> object:
        """Return what a snapshot holds of a callback. Ours and a progress bar keep only their places in the list."""
        if isinstance(callback, (RecordingCallback, self._pl.callbacks.ProgressBar)):
            return self._pl.Callback()
        is_needed_whole = self.job is not None and has_state(callback)  # as an average of the weights is
        return callback if is_needed_whole else lighten(callback)

    def stand_in_for(self, value: object) -> Placeholder | None:
        if isinstance(value, self._pl.Trainer):
            return Placeholder("Trainer")
        return Muted(type(value).__name__) if isinstance(value, (self._pl.loggers.Logger, RecordingCallback)) else None

    def close_progress_bar(self) -> None:
        """Close the bar, or it draws itself over our messages and again at exit.

        Lightning closes it only when a stage ends well.
        """
        bar: Any = self.trainer.progress_bar_callback
        if hasattr(bar, "_stop_progress"):
            bar._stop_progress()
        for stage in ("val", "train", "test", "predict"):
            if (line := getattr(bar, f"_{stage}_progress_bar", None)) is not None:
                line.close()

    def pass_on_sigterm(self) -> None:
        """Pass SIGTERM on to the ranks and the user's handler, but not to Lightning's, which makes a collective."""
        launcher = self.trainer.strategy.launcher
        if launcher is not None and not spawns_ranks(self.trainer):
            launcher.kill(signal.SIGTERM)
        users: object = self.trainer._signal_connector._original_handlers.get(signal.SIGTERM)
        if callable(users):
            users(signal.SIGTERM, None)
        else:
            terminate_soon()

    def protect_teardown(self) -> None:
        """Silence errors in Lightning's teardown.

        On a dead device each part may raise, which would replace the user's exception and skip the rest.
        """
        trainer = self.trainer
        patches = Patches()

        def quietly(method: Callable[..., object], *args: Any, **kwargs: Any) -> None:
            with suppress(Exception):
                method(*args, **kwargs)

        def finally_undo(teardown: Callable[[], None]) -> None:
            with patches:
                teardown()

        hooked = [*trainer.callbacks, trainer.datamodule, trainer.strategy]
        torn_down = [trainer.strategy, trainer._active_loop, trainer._logger_connector]
        for owners, name in ((hooked, "on_exception"), (trainer.loggers, "finalize"), (torn_down, "teardown")):
            for owner in owners:
                if owner is not None:
                    patches.wrap(owner, name, quietly)
        patches.wrap(trainer, "_teardown", finally_undo)


def _loaders(given: Any) -> Any:
    """Return DataLoaders, which are saved as placeholders with a length, or None for what may be the corpus itself."""
    if type(given) in (list, tuple) and all(isinstance(each, DataLoader) for each in given):
        return given
    return given if isinstance(given, DataLoader) else None


def _settings(plugin: object) -> dict[str, object]:
    """Return a plugin's plain values and what the user's methods name. A replay has its own scaler and devices."""
    members = [member for base in users_bases(type(plugin)) for member in vars(base).values()]
    named = {name for member in members for each in functions_in(member) for name in each.__code__.co_names}
    return {
        name: value
        for name, value in vars(plugin).items()
        if isinstance(value, (bool, int, float, str, type(None))) or (name in named and name != "scaler")
    }
