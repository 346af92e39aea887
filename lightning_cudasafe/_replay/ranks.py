"""Replay one rank of several as that rank. The others are taken to hold what it holds."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._bundle.manifest import Setup
from .._util.bugs import passes_on
from .._util.patches import Patches


def join_group(setup: Setup, rank: int, patches: Patches) -> None:
    """Join a fake process group, for steps that call `torch.distributed`. Its collectives reach no other process."""
    if setup.world_size == 1 or not dist.is_available() or dist.is_initialized():
        return
    with suppress(ImportError, AttributeError):  # torch does not promise it, and most steps can do without
        fake = import_module("torch.testing._internal.distributed.fake_pg")  # importing it registers the backend
        dist.init_process_group("fake", rank=rank, world_size=setup.world_size, store=fake.FakeStore())
        patches.callback(dist.destroy_process_group)
    patches.wrap(dist, "all_reduce", _all_reduce)
    # SyncBatchNorm refuses the CPU in a group. With the same batch on each rank, it equals plain batch norm.
    patches.set(nn.SyncBatchNorm, "forward", nn.modules.batchnorm._BatchNorm.forward)


@passes_on
def _all_reduce(all_reduce: Callable[..., Any], tensor: Tensor, op: object = None, *args: Any, **kwargs: Any) -> Any:
    op = dist.ReduceOp.SUM if op is None else op
    if op == dist.ReduceOp.SUM and tensor.dtype != torch.bool:
        tensor.detach().mul_(dist.get_world_size())
    return all_reduce(tensor, op, *args, **kwargs)
