"""What a replay on the CPU cannot see for itself: which tensors were on the device, and which code asked."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from .._capture.faults import owner_of
from .ops import tensors_in
from .tape import is_dense


class Placement:
    """Follows the weights and what is sent to a device through the ops. A tensor that it misses counts as the host's.

    That errs on the safe side: an error on the host's tensors still counts, unless the step catches it.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._storages: set[StorageWeakRef] = set()
        self.asked_for_cuda = False  # so the step may have taken another branch than in the run

    def begin_step(self) -> None:
        self._storages = {storage for storage in self._storages if not storage.expired()}
        self._mark([*self._module.parameters(), *self._module.buffers()])

    def are_on_device(self, tensors: Iterable[Tensor]) -> bool:
        """Scalars mix with any device."""
        return all(self._is_marked(tensor) for tensor in tensors if tensor.dim())

    def follow_op(self, given: list[Tensor], result: Any) -> None:
        if any(map(self._is_marked, given)):
            self._mark(result)

    def follow_call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Above the dispatcher, where moves to and from the device still show."""
        self.asked_for_cuda = self.asked_for_cuda or _asks_for_cuda(function)
        result = function(*args, **kwargs)
        target = kwargs.get("device", args[1] if function is Tensor.to and len(args) > 1 else None)
        if function is Tensor.cpu or (isinstance(target, str) and target == "cpu"):
            if isinstance(result, Tensor) and self._is_marked(result):
                result = result.clone()
                self._storages.discard(StorageWeakRef(result.untyped_storage()))
        elif function is Tensor.cuda or isinstance(target, (str, int, torch.device)):
            self._mark(result)
        return result

    def _mark(self, value: Any) -> None:
        self._storages.update(
            StorageWeakRef(each.untyped_storage()) for each in tensors_in(value) if _has_storage(each)
        )

    def _is_marked(self, tensor: Tensor) -> bool:
        return _has_storage(tensor) and StorageWeakRef(tensor.untyped_storage()) in self._storages


def _has_storage(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and is_dense(tensor) and torch._C._has_storage(tensor)  # not under vmap


def _asks_for_cuda(function: Any) -> bool:
    attribute = getattr(getattr(function, "__self__", None), "__name__", None)
    if attribute not in ("is_cuda", "device"):
        return False
    frame = sys._getframe(3)  # above this, `follow_call` and the mode
    if attribute == "is_cuda":
        return owner_of(frame) != "framework"
    return owner_of(frame) == "user" and "cuda" in frame.f_code.co_consts and "type" in frame.f_code.co_names
