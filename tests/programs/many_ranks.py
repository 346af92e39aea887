"""many_ranks.py JOB [ACCELERATOR]: two ranks with a model large enough for one to keep the weights of both."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from support import QUIET, loader
from support.distributed_cases import BAD
from torch import nn
from torch.distributed import fsdp

from lightning_cudasafe import CudaSafeCallback

torch.set_num_threads(1)
JOB = sys.argv[1]


class Witness:
    """Notes the steps at which a snapshot pickles it, and is slow on one rank."""

    step, seen = 0, []

    def __reduce__(self):
        Witness.seen.append(Witness.step)
        time.sleep(0.05 * int(os.environ.get("LOCAL_RANK", 0)))
        return dict, ()


class Wide(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 4))
        self.frozen = nn.Embedding(1024, 1024).requires_grad_(False)
        self.witness, self.own = Witness(), torch.zeros(2**15)

    def setup(self, stage):
        self.own += self.global_rank

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), lr=1e-4)


class Observer(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_rank == 1 and JOB != "healthy" and os.getpid() == self.home:
            torch.save(module.state_dict() | {"own": module.own}, f"weights-{trainer.global_step}.pt")

    def on_train_batch_end(self, trainer, *_):
        Witness.step = trainer.global_step

    def on_train_end(self, trainer, module):
        held = {}
        for file in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                if "memfd:cudasafe" in os.readlink(file):
                    held[file.stat().st_ino] = file.stat().st_blocks * 512
        Path(f"rank{trainer.global_rank}.json").write_text(json.dumps({"anchors": Witness.seen, "files": held}))

    def setup(self, trainer, module, stage):
        self.home, advance = os.getpid(), trainer.fit_loop.epoch_loop.advance

        def aborting(fetcher):
            try:
                advance(fetcher)
            except (RuntimeError, IndexError):
                os.abort()

        if JOB == "aborts":
            trainer.fit_loop.epoch_loop.advance = aborting


class Llama(pl.LightningModule):
    def __init__(self):
        import transformers

        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
        self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4, use_cache=False, **sizes))

    def training_step(self, batch, batch_idx):
        return self.model((batch[0] > 0).long(), labels=batch[1][:, None].repeat(1, 6)).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class FSDPOnCpu(pl.strategies.FSDPStrategy):
    def _setup_model(self, model):
        policy = fsdp.wrap.ModuleWrapPolicy({type(model.model.model.layers[0])})
        return fsdp.FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), auto_wrap_policy=policy, use_orig_params=True
        )


if __name__ == "__main__":
    pl.seed_everything(0)
    options = QUIET | {"accelerator": [*sys.argv, "cpu"][2], "devices": 2, "max_epochs": 1}
    if JOB == "fsdp":
        trainer = pl.Trainer(**options, strategy=FSDPOnCpu(), callbacks=[CudaSafeCallback("bundles")])
        trainer.fit(Llama(), loader(bad=BAD[1:], batch_size=4))
    ddp = pl.strategies.DDPStrategy(process_group_backend="gloo")
    if JOB == "healthy":
        options |= {"max_epochs": -1, "max_steps": 300, "callbacks": [Observer(), CudaSafeCallback("bundles")]}
        pl.Trainer(**options, strategy=ddp).fit(Wide(), loader(batch_size=4))
    else:
        callbacks = [Observer(), CudaSafeCallback("bundles", anchor_every=3, diagnose=False)]
        pl.Trainer(**options, strategy=ddp, callbacks=callbacks).fit(Wide(), loader(bad=BAD[1:], batch_size=4))
