"""A Trainer on one device that acts as one rank of several."""

from typing import Any

import torch
from torch import Tensor

from ..._bundle.manifest import Setup
from ..._util.patches import Patches


def trainer_of_rank(pl: Any, setup: Setup, rank: int, device: torch.device, **arguments: Any) -> Any:
    class OneRank(pl.strategies.SingleDeviceStrategy):
        """Acts as if the other ranks held what this one holds."""

        @property
        def is_global_zero(self) -> bool:
            return rank == 0

        def all_gather(self, tensor: Tensor, group: object = None, sync_grads: bool = False) -> Tensor:
            with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
                return torch.stack([tensor] * setup.world_size)

    class Trainer(pl.Trainer):
        """Reports the run's number of devices, where its own would be 1."""

        num_devices = setup.ranks.get("num_devices", setup.world_size)

    with Patches() as patches:
        # A trial has the run's own callbacks. Searching the installed packages for more takes as long as a small step.
        patches.set(pl.trainer.connectors.callback_connector, "_load_external_callbacks", lambda group: [])
        if setup.world_size == 1:
            return pl.Trainer(strategy=pl.strategies.SingleDeviceStrategy(device), **arguments)
        trainer: Any = Trainer(strategy=OneRank(device), **arguments)
    trainer.strategy.__dict__.update({"local_rank": rank} | setup.ranks, global_rank=rank, world_size=setup.world_size)
    pl.utilities.rank_zero_only.rank = rank
    return trainer
