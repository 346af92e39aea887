"""Pickle a sharded module as the plain one that it was made from, without its weights: gathering them is a collective.

The sharding libraries offer no such view, so this reads their private names.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._bundle import revive
from ..._bundle.wrappers import reduce_wrapper

_LIBRARIES = ("torch.distributed.", "deepspeed.")
_FSDP_CHILD = "_fsdp_wrapped_module"


@dataclass(frozen=True)
class _Omitted:
    """A weight of which only the shape is saved."""

    like: Tensor
    shape: torch.Size

    def __reduce__(self) -> Any:
        like = self.like
        kind = nn.Parameter if isinstance(like, nn.Parameter) else Tensor
        return revive.tensor, (None, like.dtype, tuple(self.shape), None, True, kind, like.requires_grad)


class Unsharder:
    """A pickler's reducer that strips the sharding. It returns None for a value that can be pickled as usual."""

    def __init__(self, wrapped: nn.Module) -> None:
        # FSDP joins parameters into flat ones, which remember where each came from.
        self._flattened: dict[int, dict[str, _Omitted]] = {}
        for part in wrapped.modules():
            flat: Any = getattr(vars(part).get("_handle"), "flat_param", None)
            if flat is None:
                continue
            for info, shape in zip(flat._param_infos, flat._shapes, strict=True):
                self._flattened.setdefault(id(info.module), {})[info.param_name] = _Omitted(flat, shape)
            for info in flat._shared_param_infos:
                tied = self._flattened[id(info.prim_module)][info.prim_param_name]
                self._flattened.setdefault(id(info.module), {})[info.param_name] = tied

    def __call__(self, value: object) -> Any:
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and _is_from_sharding_library(type(value))):
            return _Omitted(value, getattr(value, "ds_shape", value.shape)).__reduce__()  # ZeRO 3 empties its tensors
        return (revive.same, (None,)) if _is_from_sharding_library(type(value)) else None

    def _module(self, module: nn.Module) -> Any:
        if _FSDP_CHILD in module._modules:
            return reduce_wrapper(_FSDP_CHILD, module._modules[_FSDP_CHILD])
        # `fully_shard` swaps a module's class for a subclass of its own.
        bases = type(module).__bases__
        kind = bases[-1] if bases[0].__name__ == "FSDPModule" else type(module)
        restored = self._flattened.get(id(module), {})
        has_own_reduce = (kind.__reduce__, kind.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__)
        if has_own_reduce and kind is type(module) and not restored:
            return None
        state = {name: value for name, value in module.__getstate__().items() if name not in restored}
        state["_parameters"] = {name: p for name, p in module._parameters.items() if name != "_flat_param"} | restored
        for name, hooks in state.items():
            if name.endswith("_hooks") and isinstance(hooks, dict):
                kept = [(key, hook) for key, hook in hooks.items() if not _is_from_sharding_library(hook)]
                state[name] = type(hooks)(kept)
        return revive.blank, (kind,), state


def _is_from_sharding_library(code: object) -> bool:
    inner = getattr(code, "func", code)  # a hook may be a functools.partial
    return str(getattr(inner, "__module__", "")).startswith(_LIBRARIES)
