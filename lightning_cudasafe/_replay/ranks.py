"""Replay one rank of several as that rank. The others are taken to hold what it holds."""

from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._bundle.manifest import Setup
from .._capture.patches import Patches


def join_group(setup: Setup, rank: int, patches: Patches) -> None:
    """For steps that call `torch.distributed` themselves. Its collectives reach no other process."""
    if setup.world_size == 1 or not dist.is_available() or dist.is_initialized():
        return
    fake = import_module("torch.testing._internal.distributed.fake_pg")  # importing it registers the backend
    dist.init_process_group("fake", rank=rank, world_size=setup.world_size, store=fake.FakeStore())
    patches.callback(dist.destroy_process_group)
    # In a group it refuses the CPU, and over copies of one batch it gives that batch's own statistics.
    patches.set(nn.SyncBatchNorm, "forward", nn.modules.batchnorm._BatchNorm.forward)


def trainer_of_rank(pl: Any, setup: Setup, rank: int, device: torch.device, **arguments: Any) -> Any:
    class OneRank(pl.strategies.SingleDeviceStrategy):
        @property
        def is_global_zero(self) -> bool:
            return rank == 0

        def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
            with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
                return torch.stack([tensor] * setup.world_size)

    class Trainer(pl.Trainer):
        num_devices = setup.ranks.get("num_devices", setup.world_size)

    if setup.world_size == 1:
        return pl.Trainer(strategy=pl.strategies.SingleDeviceStrategy(device), **arguments)
    trainer: Any = Trainer(strategy=OneRank(device), **arguments)
    trainer.strategy.__dict__.update({"local_rank": rank} | setup.ranks, global_rank=rank, world_size=setup.world_size)
    pl.utilities.rank_zero_only.rank = rank
    return trainer
