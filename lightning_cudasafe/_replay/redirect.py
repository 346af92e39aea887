"""Send code that names its device, such as `x.cuda()`, to the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._capture.patches import Patches


@contextmanager
def redirected_to_cpu(device_type: str) -> Iterator[None]:
    with Patches() as patches, _ToCpu({"cuda", device_type} - {"cpu"}):
        for module in (torch.cuda, torch.accelerator):
            patches.set(module, "synchronize", lambda *args, **kwargs: None)
        patches.set(torch.cuda, "current_device", lambda: 0)
        yield


class _ToCpu(TorchFunctionMode):
    def __init__(self, device_types: set[str]) -> None:
        super().__init__()
        self._device_types = device_types

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function in (Tensor.cuda, Tensor.pin_memory):
            return args[0]
        if "device" in kwargs:
            kwargs["device"] = self._on_cpu(kwargs["device"])
        if function is Tensor.to and len(args) > 1:
            args = (args[0], self._on_cpu(args[1]), *args[2:])
        return function(*args, **kwargs)

    def _on_cpu(self, device: Any) -> Any:
        is_named = isinstance(device, (str, torch.device)) and str(device).partition(":")[0] in self._device_types
        return "cpu" if is_named or type(device) is int else device
