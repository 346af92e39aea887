"""Read and set the states of the random generators that a step can draw from. Reading does not wait for the device.

The public calls for Python's and NumPy's states are slow, so their answers are remembered until the bytes of the
generator object change. Those bytes are only compared. NumPy's key changes with every draw, so it is copied from the
address that `BitGenerator.ctypes` documents.
"""

import pickle
import random
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from .memory import MEMORY

_KEY = 624 * 4  # bytes in the key of NumPy's Mersenne Twister. Its position comes next, as an int


def _fields_of(generator: object) -> memoryview:
    """Return a view of an object's memory, without the header that holds its reference count."""
    return MEMORY[id(generator) :][object.__basicsize__ : type(generator).__basicsize__]


def _shows_draws(draw: Any) -> bool:
    """Return whether calling this method of a generator changes the object's own bytes."""
    fields = _fields_of(draw.__self__)
    before = fields.tobytes()
    draw()
    return fields != before


class _Remembered:
    """The answer of a call, which is made again only when the memory that it depends on has changed."""

    def __init__(self, memory: memoryview, ask: Callable[[], Any]) -> None:
        self._memory = memory
        self._ask = ask
        self._latest: tuple[bytes, object, Any] = b"", None, None  # one attribute, so that threads need no lock

    def read(self, extra: object = None) -> Any:
        """`extra` is anything else that the answer depends on."""
        seen, seen_extra, answer = self._latest
        is_unchanged = seen.startswith(self._memory) and extra == seen_extra  # unlike `==`, it compares in one go
        if not (is_unchanged and _STATES_ARE_INLINE):
            seen = self._memory.tobytes()
            answer = self._ask()
            self._latest = seen, extra, answer
        return answer


_STATES_ARE_INLINE = _shows_draws(random.Random(0).random) and _shows_draws(np.random.RandomState(0).normal)
_PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random.get_state.__self__  # type: ignore[attr-defined]
_python_state = _Remembered(_fields_of(_PYTHON), lambda: pickle.dumps(random.getstate()))
# NumPy draws normals in pairs. It keeps the spare one outside the bit generator, so using it does not change that.
_spare_normal = _Remembered(_fields_of(_NUMPY), lambda: _NUMPY.get_state()[3:])


@lru_cache(1)  # it also keeps the generator's memory alive
def _twister_state(generator: np.random.MT19937) -> _Remembered:
    memory = MEMORY[generator.ctypes.state_address :][: _KEY + 4]
    return _Remembered(memory, lambda: ("MT19937", bytes(memory[:_KEY]), int.from_bytes(memory[_KEY:], sys.byteorder)))


class StateReader:
    """Reads the states of Python's, NumPy's and torch's global generators, and that of one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = None if device.type == "cpu" else torch.get_device_module(device)

    def read(self) -> dict[str, Any]:
        generator = get_bit_generator()
        is_twister = type(generator) is np.random.MT19937
        return {
            "python": _python_state.read(_PYTHON.gauss_next),
            "numpy": _twister_state(generator).read() + _spare_normal.read() if is_twister else pickle.dumps(generator),
            "torch": _as_bytes(torch.default_generator.get_state()),
            "device": self._module and _as_bytes(self._module.get_rng_state(self._device)),
        }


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
