"""Pickle what DDP, a gradient scaler, Fabric and Accelerate put around a model, so that one process can run it."""

from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel

from . import revive

# By name, so that nothing is imported for a run that uses none of them.
_LIBRARIES = ("accelerate.", "lightning.fabric.", "lightning_fabric.")
_AS_STORED = {"_FabricOptimizer", "ConvertOutputsToFp32"}
_SHARING = {"PartialState", "AcceleratorState", "GradientState"}


def reduce_wrapping(value: Any) -> Any:
    """None unless it is one of those."""
    kind = type(value)
    if kind in (DistributedDataParallel, nn.DataParallel):
        return revive.Parallel, (), {"_modules": {"module": value.module}, "training": value.training}
    names = {base.__name__ for base in kind.__mro__ if str(base.__module__).startswith(_LIBRARIES)}
    if isinstance(value, GradScaler) or names & _AS_STORED:  # a scaler's own way waits for the device
        return revive.blank, (kind,), vars(value), None, None, revive.attributes
    if names & _SHARING:
        return revive.sharing, (kind,), dict(vars(value)), None, None, revive.attributes
    if "AcceleratedOptimizer" in names:
        return revive.blank, (kind,), {name: part for name, part in value.__getstate__().items() if name != "step"}
    return (revive.Idle, ()) if "_BackwardSyncControl" in names else None
