"""Pickle a model without what DDP, Fabric, Accelerate or `torch.compile` put around it.

A replay runs in one process, and must see the ops one by one.
"""

import io
import weakref
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.jit import _serialization  # torch 2.16 no longer exports save and load
from torch.nn.parallel import DistributedDataParallel

from . import revive
from .safe_reduce import Reduction

# By name, so that nothing is imported for a run that uses none of them.
_LIBRARIES = ("accelerate.", "lightning.fabric.", "lightning_fabric.")
_AS_STORED = {"_FabricOptimizer", "ConvertOutputsToFp32"}
_SHARING = {"PartialState", "AcceleratorState", "GradientState"}


_saved_scripts: weakref.WeakKeyDictionary[torch.jit.ScriptModule, bytes] = weakref.WeakKeyDictionary()


def reduce_wrapping(value: Any) -> Reduction | None:
    """Return how to pickle a scaler or an object of DDP, Fabric or Accelerate, or None for any other value."""
    kind = type(value)
    if kind in (DistributedDataParallel, nn.DataParallel):
        return revive.Parallel, (), {"_modules": {"module": value.module}, "training": value.training}
    names = {base.__name__ for base in kind.__mro__ if str(base.__module__).startswith(_LIBRARIES)}
    if isinstance(value, GradScaler) or names & _AS_STORED:  # a scaler's `__getstate__` waits for the device
        return revive.blank, (kind,), vars(value), None, None, revive.attributes
    if names & _SHARING:
        return revive.sharing, (kind,), dict(vars(value)), None, None, revive.attributes
    if "AcceleratedOptimizer" in names:
        return revive.blank, (kind,), {name: part for name, part in value.__getstate__().items() if name != "step"}
    return (revive.Idle, ()) if "_BackwardSyncControl" in names else None


def reduce_function(function: FunctionType) -> Reduction | None:
    """Return how to pickle Dynamo's wrapper as the function inside it, or None for any other function.

    `functools.wraps` copies Dynamo's attribute to other functions, so the wrapper is known by its globals.
    """
    original = getattr(function, "_torchdynamo_orig_callable", None)
    is_wrapper = original is not None and function.__globals__.get("__name__", "").startswith("torch._dynamo.")
    return (revive.same, (original,)) if is_wrapper else None


def reduce_object(value: Any) -> Reduction | None:
    """Return how to pickle an object of TorchScript or Dynamo, or None for any other value."""
    if isinstance(value, torch.jit.ScriptFunction):
        return revive.script, (value.save_to_buffer({}),)
    if isinstance(value, torch.jit.ScriptModule):
        tensors = dict(value.named_parameters(remove_duplicate=False)) | dict(value.named_buffers())
        return revive.script, (_saved(value), tensors, value.training)
    if any(kind.__module__.startswith("torch._dynamo.") for kind in type(value).__mro__):
        if isinstance(value, nn.Module):
            return reduce_wrapper("_orig_mod", value._orig_mod)
        return revive.same, (None,)  # the compiler's context, which Lightning keeps on the module
    return None


def reduce_wrapper(name: str, inner: Any) -> Reduction:
    return revive.Wrapper, (), {"_modules": {name: inner}, "training": inner.training}


def _saved(module: torch.jit.ScriptModule) -> bytes:
    """Serialise a TorchScript module, only once because that reads the device. Its tensors are saved separately."""
    if module not in _saved_scripts:
        buffer = io.BytesIO()
        _serialization.save(module, buffer)
        _saved_scripts[module] = buffer.getvalue()
    return _saved_scripts[module]
