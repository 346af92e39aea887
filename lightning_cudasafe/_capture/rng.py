"""The states of the random generators that a step can draw from. Reading them does not synchronise."""

import random
from typing import Any

import numpy as np
import torch


def get_states(device: torch.device) -> dict[str, Any]:
    on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    numpy_state: Any = np.random.get_state()
    name, key, *rest = numpy_state
    return {
        "python": random.getstate(),
        "numpy": (name, key.tobytes(), *rest),
        "torch": torch.get_rng_state().numpy().tobytes(),
        "device": None if on_device is None else on_device.numpy().tobytes(),
    }


def set_states(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    name, key, position, has_gauss, gauss = states["numpy"]
    np.random.set_state((name, np.frombuffer(key, np.uint32), position, has_gauss, gauss))
    torch.set_rng_state(_as_tensor(states["torch"]))
    if device.type != "cpu" and states["device"] is not None:
        torch.get_device_module(device).set_rng_state(_as_tensor(states["device"]), device)


def reseed(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
