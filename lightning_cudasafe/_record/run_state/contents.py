"""Tell whether an array or an object still holds what it held, without calling the user's code."""

import io
import math
import os
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._bundle.handles import reduce_handle
from ..._util.memory import host_bytes

OF_ANY_MODULE = set(vars(nn.Module())) - {"_modules", "_parameters", "_buffers", "training"}

_REPORTERS = (
    *("logging", "tqdm", "rich", "tensorboardX", "wandb", "mlflow", "comet_ml", "neptune", "clearml"),
    *("multiprocessing", "concurrent", "asyncio"),
)


def is_resource(value: object) -> bool:
    """Whether it belongs to this process, as a file, a lock or a tracker does. Each start makes its own."""
    module = str(type(value).__module__)
    if module.partition(".")[0] in _REPORTERS:
        return "config" not in type(value).__name__.lower()  # wandb.config holds settings
    if module.startswith(
        ("torch.utils.tensorboard", "torch.utils.hooks", "torch.cuda.streams", "torch._C._distributed")
    ):
        return True
    return value is os.environ or issubclass(type(value), io.IOBase) or reduce_handle(value) is not None


def checksum_of(array: Any, most_bytes: int) -> int:
    """Return a checksum of a dense tensor or a numeric NumPy array.

    One of more than `most_bytes` is sampled at evenly spaced rows or elements.
    """
    if array.nbytes > most_bytes:
        step = math.ceil(array.nbytes / most_bytes)
        array = array[::step] if len(array) >= step else array.reshape(-1)[::step]
    if issubclass(type(array), Tensor):
        with torch._C.DisableTorchFunction():  # a subclass's own code must not run
            return zlib.crc32(host_bytes(array))
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
