"""distributed_jobs.py JOB: train on two ranks. With --forks JOB..., run several, each in a folder of its own."""

import json
import os
import sys
import traceback
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from support import QUIET, Classifier, loader
from support.distributed_cases import BAD

from lightning_cudasafe import CudaSafeCallback

torch.set_num_threads(1)


class Watchdog(pl.Callback):
    """As NCCL's does, it aborts a rank whose collective has failed."""

    def setup(self, trainer, module, stage):
        step = trainer.fit_loop.epoch_loop.advance

        def advance(fetcher):
            try:
                step(fetcher)
            except (RuntimeError, IndexError):
                os.abort()

        trainer.fit_loop.epoch_loop.advance = advance


class Synced(Classifier):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, sync_dist=True)
        return loss


class Contrastive(Classifier):
    """Each rank's labels point at its own rows of what all ranks hold. A bad one points past them all."""

    def __init__(self):
        super().__init__()
        self.norm, self.home = torch.nn.SyncBatchNorm(4, affine=False), os.getpid()

    def setup(self, stage):
        self.group = dist.new_group()

    def loss(self, batch):
        own = self.net(batch[0])
        own = own if os.getpid() == self.home else self.norm(own)  # the stand-in lacks its kernels
        ranks = (self.global_rank, dist.get_rank(), int(os.environ["LOCAL_RANK"]))
        parts = [torch.empty_like(own) for _ in range(self.trainer.num_devices)]
        dist.all_gather(parts, own.detach())
        everyones = self.all_gather(own, sync_grads=True).flatten(0, 1) + torch.cat(parts)
        dist.all_reduce(count := torch.ones((), device=self.device))
        assert count == dist.get_world_size(self.group) == 2
        labels = torch.arange(4, device=self.device) + min(ranks) * 4 + batch[1] // 4 * 4
        return self.criterion(own @ everyones.t(), labels)


class Roots(Classifier):
    """A bad label gives it a NaN gradient, on which NCCL's check would assert."""

    def loss(self, batch):
        return (self.net(batch[0]).square().sum(1) * (batch[1] != 4)).sqrt().mean()


class NanCheck(pl.Callback):
    def on_after_backward(self, trainer, module):
        if trainer.global_rank == 1 and module.net.weight.grad.isnan().any():
            os.abort()


class Sharded(Classifier):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.LayerNorm(9), torch.nn.Linear(9, 4))


class Fused(Sharded):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), fused=True)


class FullyShard(Sharded):
    def configure_model(self):
        for part in (self.net[0], self.net):
            torch.distributed.fsdp.fully_shard(part, mesh=self.device_mesh["data_parallel"])


class FSDPOnCpu(pl.strategies.FSDPStrategy):
    def _setup_model(self, model):
        policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy({torch.nn.Linear})
        return torch.distributed.fsdp.FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), auto_wrap_policy=policy, use_orig_params=True
        )


class DatasetSample(pl.Callback):
    def on_train_end(self, trainer, module):
        facts = {
            "collectives": dist.group.WORLD._get_sequence_number_for_group(),
            "variables": {name: value for name, value in os.environ.items() if "NCCL" in name},
            "weights": module.net.weight.tolist(),
        }
        Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(facts))


def fit(strategy, *callbacks, model=Synced, bad=BAD[1:], capture=True, diagnose=False, kind="cpu", **options):
    pl.seed_everything(0)
    callbacks = [*callbacks, *[CudaSafeCallback("bundles", diagnose=diagnose)] * capture]
    options |= QUIET | {"devices": 2, "max_epochs": 1}
    trainer = pl.Trainer(accelerator=kind, strategy=strategy, callbacks=callbacks, **options)
    trainer.fit(model(), loader(bad=bad, batch_size=4))


def gloo():
    return pl.strategies.DDPStrategy(process_group_backend="gloo")


JOBS = {
    "ddp": lambda: fit("ddp", diagnose=True),
    "ddp_spawn": lambda: fit("ddp_spawn", bad=BAD[:1], diagnose=True),
    "aborts": lambda: fit("ddp", Watchdog()),
    "gpus": lambda: fit(gloo(), Watchdog(), model=Classifier, kind="gpu"),
    "contrastive": lambda: fit(gloo(), Watchdog(), model=Contrastive, kind="gpu"),
    "nan_check": lambda: fit("ddp", NanCheck(), model=Roots),
    "fused": lambda: fit(FSDPOnCpu(), model=Fused),
    "ddp_fork": lambda: fit("ddp_fork"),
    "fork_aborts": lambda: fit("ddp_fork", Watchdog()),
    "with": lambda: fit("ddp_fork", DatasetSample(), bad=()),
    "without": lambda: fit("ddp_fork", DatasetSample(), bad=(), capture=False),
    "fsdp": lambda: fit(FSDPOnCpu(), model=Sharded),
    "fully_shard": lambda: fit(pl.strategies.ModelParallelStrategy(2, 1), model=FullyShard),
}
if __name__ == "__main__":
    if sys.argv[1] != "--forks":
        sys.exit(JOBS[sys.argv[1]]())
    for name in sys.argv[2:]:
        os.mkdir(name)
        os.chdir(name)
        try:
            JOBS[name]()
        except Exception:
            Path("error").write_text(traceback.format_exc())
        os.environ.pop("MASTER_PORT")
        os.chdir("..")
