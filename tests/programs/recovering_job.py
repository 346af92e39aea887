"""train.py OPTIONS, as JSON: two epochs, and then its weights go to `weights.pt`. It has no callback unless asked."""

import json
import os
import resource
import sys
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from support import QUIET
from support.recovery_cases import SIZE, Model, Poisonable, Records, shuffled

options = json.loads(sys.argv[1])
torch.set_num_threads(1)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


class Aborts(Model):
    """As when NCCL's watchdog meets the dead device first."""

    def loss(self, batch):
        try:
            return super().loss(batch)
        except IndexError:
            if self.trainer.strategy.launcher is None:  # in a replay
                raise
            os.abort()


class Glitch(pl.Callback):
    """Kills the device at one step, in as many starts as asked."""

    def __init__(self, times):
        self.times, self.process = times, os.getpid()

    def on_before_backward(self, trainer, module, loss):
        import standin

        if os.getpid() == self.process and trainer.global_step == 14 and len(list(Path().glob("glitch*"))) < self.times:
            Path(f"glitch{os.getpid()}").touch()
            standin.launch_fatal_kernel(standin.LAUNCH_FAILURE)


class Hurried(pl.Callback):
    """Hours go by in one step, and in another one on each rank."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 20 + 10 * trainer.global_rank:
            monotonic = time.monotonic
            time.monotonic = lambda: monotonic() + 10_000


pl.seed_everything(0, verbose=False)
model = {"plain": Model, "poisonable": Poisonable, "aborts": Aborts}[options.get("kind", "plain")](
    **options.get("model", {})
)
torch.manual_seed(int(os.environ.get("LOCAL_RANK", 0)))  # each rank has dropout of its own
if "classes" in options:
    model.head = torch.nn.Linear(model.hparams.width, options["classes"])
callbacks = [Glitch(options["glitches"])] if "glitches" in options else []
if options.get("hurried"):
    callbacks.append(Hurried())
if "callback" in options:
    from lightning_cudasafe import CudaSafeCallback

    callbacks.append(CudaSafeCallback(**options["callback"]))
settings = QUIET | {"accelerator": "cpu", "devices": 1, "max_epochs": 2} | options.get("trainer", {})
if settings["devices"] > 1:
    settings["strategy"] = pl.strategies.DDPStrategy(process_group_backend="gloo")
trainer = pl.Trainer(**settings, callbacks=callbacks)
if trainer.is_global_zero:
    with open("starts.txt", "a") as file:
        print("start", file=file)
validation = shuffled(Records(48, options.get("bad_validation", ()), seed=1), shuffle=False)
trainer.fit(
    model,
    shuffled(Records(options.get("size", SIZE), bad=options.get("bad", ()), silent=options.get("silent", ()))),
    validation,
)
if trainer.is_global_zero:
    torch.save(model.state_dict(), "weights.pt")
