"""Send code that names its device, such as `x.cuda()`, to the CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.types import Device

from .._bundle.manifest import Setup
from .._bundle.revive import Idle
from .._util.bugs import passes_on
from .._util.patches import Patches
from .autocast import autocast_as_on
from .queries import answer_queries

_TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


@contextmanager
def redirected_to_cpu(setup: Setup) -> Iterator[None]:
    with Patches() as patches, _ToCpu({"cuda", setup.device_type} - {"cpu"}) as mode:

        @passes_on
        def in_backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with mode:
                return run(*args, **kwargs)

        # A mode is off while it handles `backward`, and so in every hook and custom function, unless it is re-entered.
        patches.wrap(torch.autograd, "_engine_run_backward", in_backward)
        for name in _TENSOR_TYPES:
            patches.set(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
        patches.set(torch, "Generator", _generator_class(mode.on_cpu))
        patches.set(Tensor, "record_stream", Idle)  # it checks its argument before any mode is asked
        answer_queries(setup, patches)
        if setup.device_type != "cpu":
            autocast_as_on(setup.device_type, patches)
        yield


def _generator_class(on_cpu: Callable[[Device], Device]) -> type:
    """Make a stand-in for `torch.Generator`, whose constructor does not pass through function modes.

    It stays a class, for isinstance and annotations.
    """
    real = torch.Generator

    class Redirecting(type):
        """Makes real generators, on the CPU."""

        def __call__(cls, device: Device = "cpu") -> torch.Generator:
            return real(on_cpu(device))

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real)

    return Redirecting("Generator", (), {})


class _ToCpu(TorchFunctionMode):
    """Rewrites the devices that calls name."""

    def __init__(self, device_types: set[str]) -> None:
        super().__init__()
        self._device_types = device_types

    @passes_on
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function in (Tensor.cuda, Tensor.pin_memory):
            return args[0]
        if "device" in kwargs:
            kwargs["device"] = self.on_cpu(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if function is Tensor.to and len(args) > 1:
            args = (args[0], self.on_cpu(args[1]), *args[2:])
        if function is Tensor.type and len(args) > 1 and "torch.cuda." in str(args[1]):  # a name, or a saved class
            type_name = getattr(args[1], "__name__", args[1]).rpartition(".")[2]
            args = (args[0], f"torch.{type_name}", *args[2:])
        return function(*args, **kwargs)

    def on_cpu(self, device: Device) -> Device:
        is_named = isinstance(device, (str, torch.device)) and str(device).partition(":")[0] in self._device_types
        return "cpu" if is_named or type(device) is int else device
