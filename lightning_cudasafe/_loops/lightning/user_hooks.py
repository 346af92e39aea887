"""Run the user's callbacks and hooks in a replay. One that cannot run there is left out, and that is noted."""

import re
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..._replay.runner import HookLog
from ..._util.bugs import passes_on
from ..._util.denials import noting_denials
from ..._util.errors import headline
from ..._util.patches import Patches
from ..._util.shape_only_tensors import Unknown
from .altering_hooks import is_users_hook

if TYPE_CHECKING:
    from .annotations import Trainer

_BETWEEN_STEPS = re.compile(r"on_(train|validation|test|predict)_((epoch_)?(start|end)|model_(eval|train))")
_TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class UserHooks:
    """Runs and logs one Trainer's hooks. Lightning's own callbacks only log and save, so they are not run."""

    def __init__(self, trainer: "Trainer", lightning: str, log: HookLog) -> None:
        self.log = log
        trainer._user_hooks = self
        _take_over(lightning)

    @passes_on
    def call_callbacks(
        self, trainer: "Trainer", name: str, *args: Any, monitoring_callbacks: object = None, **kwargs: Any
    ) -> None:
        module = trainer.lightning_module
        before = module._current_fx_name
        module._current_fx_name = name  # `self.log` asks where it is
        runs_callbacks = self.log.runs_callbacks and not monitoring_callbacks
        for callback in trainer.callbacks:
            if runs_callbacks and is_users_hook(callback, name):
                hook = partial(getattr(callback, name), trainer, module, *args, **kwargs)
                self.run_if_it_can(f"{type(callback).__name__}.{name}", hook)
        module._current_fx_name = before

    @passes_on
    def call_module(self, name: str, hook: Callable[[], object]) -> object:
        if _BETWEEN_STEPS.fullmatch(name):
            return self.run_if_it_can(name, hook)
        return self.named(name, hook) if name.startswith("on_") or name in _TRANSFER else hook()

    @passes_on
    def named(self, name: str, hook: Callable[[], object]) -> object:
        """Run a hook with its name in the log. After an exception the name stays, so that the report can give it."""
        before = self.log.running
        self.log.running = name
        result = hook()
        self.log.running = before
        return result

    @passes_on
    def run_if_it_can(self, name: str, hook: Callable[[], object]) -> None:
        before = self.log.running
        try:
            with noting_denials() as denials:
                self.named(name, hook)
        except (Exception, SystemExit, KeyboardInterrupt, Unknown) as error:
            if self.log.is_the_runs(error):
                raise
            self.log.running = before
            self.log.skipped.setdefault(name, headline(error))
            if isinstance(error, Unknown):
                self.log.unknown = self.log.unknown or f"in {name}, {error}"
        if denials:  # a hook that has caught the error has not done its work either
            self.log.skipped.setdefault(name, denials[0])


@cache
def _take_over(lightning: str) -> None:
    """Route Lightning's hook calls through UserHooks, for the life of this process, which only replays."""
    call = import_module(f"{lightning}.trainer.call")
    patches = Patches()

    @passes_on
    def callbacks(original: Callable[..., object], trainer: "Trainer", *args: Any, **kwargs: Any) -> None:
        hooks = getattr(trainer, "_user_hooks", None)
        call_hooks = hooks.call_callbacks if hooks else original
        call_hooks(trainer, *args, **kwargs)

    @passes_on
    def module(original: Callable[..., object], trainer: "Trainer", name: str, *args: Any, **kwargs: Any) -> object:
        hook = partial(original, trainer, name, *args, **kwargs)
        hooks = getattr(trainer, "_user_hooks", None)
        return hooks.call_module(name, hook) if hooks else hook()

    patches.wrap(call, "_call_callback_hooks", callbacks)
    patches.wrap(call, "_call_lightning_module_hook", module)
    patches.wrap(call, "_call_lightning_datamodule_hook", module)
