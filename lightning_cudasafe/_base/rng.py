"""The states of the random generators that a step can draw from. Reading them does not synchronise."""

import _random
import pickle
import random
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from .memory import MEMORY

_TWISTER_SIZE = 625 * 4  # NumPy's MT19937: its key and its position


class StateReader:
    """Asking Python and NumPy is slow, so they are asked only once their generators' raw memory has changed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._device_module = None if device.type == "cpu" else torch.get_device_module(device)
        self._python_generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
        address = id(self._python_generator)
        self._python_memory = MEMORY[address + object.__basicsize__ : address + _random.Random.__basicsize__]
        self._numpy_generator: Any = None
        self._numpy_memory = memoryview(b"")
        self._python_seen: Any = None
        self._numpy_seen: bytes | None = None
        self._python = b""
        self._numpy: Any = None

    def read(self) -> dict[str, Any]:
        if (memory := (self._python_memory.tobytes(), self._python_generator.gauss_next)) != self._python_seen:
            self._python_seen, self._python = memory, pickle.dumps(random.getstate())
        if get_bit_generator() is not self._numpy_generator or self._numpy_memory.tobytes() != self._numpy_seen:
            self._read_numpy()
        return {
            "python": self._python,
            "numpy": self._numpy,
            "torch": _as_bytes(torch.default_generator.get_state()),
            "device": self._device_module and _as_bytes(self._device_module.get_rng_state(self._device)),
        }

    def _read_numpy(self) -> None:
        self._numpy_generator = generator = get_bit_generator()
        if type(generator) is not np.random.MT19937:  # after set_bit_generator
            self._numpy, self._numpy_memory, self._numpy_seen = pickle.dumps(generator), memoryview(b""), None
            return
        state: Any = np.random.get_state()
        name, key, position, has_gauss, gauss = state
        self._numpy = (name, key.tobytes(), position, has_gauss, gauss)
        self._numpy_memory = MEMORY[generator.ctypes.state_address :][:_TWISTER_SIZE]
        self._numpy_seen = None if has_gauss else self._numpy_memory.tobytes()  # a spare normal is kept elsewhere


def get_states(device: torch.device) -> dict[str, Any]:
    return StateReader(device).read()


def set_states(states: dict[str, Any], device: torch.device) -> None:
    python, numpy = states["python"], states["numpy"]
    random.setstate(pickle.loads(python) if isinstance(python, bytes) else python)  # a tuple in bundle format 1
    if isinstance(numpy, bytes):
        set_bit_generator(pickle.loads(numpy))
    else:
        name, key, position, has_gauss, gauss = numpy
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


def _as_bytes(state: torch.Tensor) -> bytes:
    address = state.data_ptr()
    return MEMORY[address : address + state.nbytes].tobytes()


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
