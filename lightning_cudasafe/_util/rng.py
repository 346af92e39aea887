"""The states of the random generators that a step can draw from. Reading them does not synchronise."""

import pickle
import random
import struct
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from .memory import MEMORY, Call

_KEY = 624 * 4  # bytes in a Mersenne Twister's key. Python keeps its position before it, and NumPy after it
_NORMAL = struct.Struct("i4xd")  # whether NumPy holds a spare normal, and that number


class StateReader:
    """Owns views of Python's and NumPy's generators. Asking those for their states takes ten times as long."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = None if device.type == "cpu" else torch.get_device_module(device)
        self._python: Any = random.getstate.__self__  # type: ignore[attr-defined]
        self._python_memory = MEMORY[id(self._python) + object.__basicsize__ :][: 4 + _KEY]
        (probe := np.random.RandomState(0)).set_state(("MT19937", np.ones(624, np.uint32), 0, 1, 0.123))
        offset = MEMORY[id(probe) :][: type(probe).__basicsize__].tobytes().find(struct.pack("d", 0.123)) - 8
        self._normal = MEMORY[id(np.random.get_state.__self__) + offset :]  # type: ignore[attr-defined]
        self._numpy: Any = None
        self._seen: Any = None
        self._is_raw = offset > 0  # and on the next line: the states lie where we expect
        self._is_raw = self._is_raw and pickle.loads(self._read_python()) == random.getstate()

    def read(self) -> dict[str, Any]:
        if (generator := get_bit_generator()) is not self._numpy:  # set_bit_generator may have given it any kind
            is_twister = self._is_raw and type(generator) is np.random.MT19937
            self._numpy = generator
            self._key = MEMORY[generator.ctypes.state_address :] if is_twister else None
        numpy = pickle.dumps(generator) if self._key is None else self._read_twister(self._key)
        on_host = _as_bytes(torch.default_generator.get_state())
        on_device = self._module and _as_bytes(self._module.get_rng_state(self._device))
        return {"python": self._read_python(), "numpy": numpy, "torch": on_host, "device": on_device}

    def _read_twister(self, key: memoryview) -> tuple[Any, ...]:
        return "MT19937", bytes(key[:_KEY]), *struct.unpack_from("i", key, _KEY), *_NORMAL.unpack_from(self._normal)

    def _read_python(self) -> bytes:
        if (seen := (self._python_memory.tobytes(), self._python.gauss_next)) != self._seen or not self._is_raw:
            state = random.Random.VERSION, Call(struct.unpack, ("625I", seen[0][4:] + seen[0][:4])), seen[1]
            self._seen, self._pickled = seen, pickle.dumps(state if self._is_raw else random.getstate())
        return self._pickled


def set_states(states: dict[str, Any], device: torch.device) -> None:
    if "seed" in states:  # of a step that the run never reached
        return reseed(states["seed"], device)
    python = states["python"]
    numpy = states["numpy"]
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
