"""Read and set the state of a generator object of the user's, as plain data that `torch.load` accepts."""

import random
from typing import Any

import numpy as np
import torch

GeneratorState = tuple[str, Any]  # the kind of generator, and its state


def read_generator(value: object) -> GeneratorState | None:
    if type(value) is torch.Generator:
        return "torch", value.get_state().numpy().tobytes()
    if type(value) is random.Random:
        return "python", value.getstate()
    if type(value) is np.random.Generator:
        return "numpy", _without_arrays(value.bit_generator.state)
    if type(value) is np.random.RandomState:
        return "legacy numpy", _without_arrays(value.get_state(legacy=False))
    return None


def new_generator(saved: GeneratorState) -> Any:
    """Return a generator to which `set_generator` can give this state. Making it draws from no other."""
    kind, state = saved
    if kind == "numpy":
        return np.random.Generator(getattr(np.random, state["bit_generator"])(0))
    if kind == "torch":
        return torch.Generator()
    return random.Random(0) if kind == "python" else np.random.RandomState(0)


def set_generator(value: Any, saved: GeneratorState) -> None:
    """Give a generator its saved state, unless the script has another kind of object in its place."""
    kind, state = saved
    present = read_generator(value)
    if present is None or present[0] != kind:
        return
    if kind == "torch":
        value.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif kind == "numpy":
        value.bit_generator.state = state
    elif kind == "python":
        value.setstate(state)
    else:
        value.set_state(state)


def _without_arrays(state: Any) -> Any:
    """Turn arrays into lists, because `torch.load` refuses arrays by default."""
    if isinstance(state, dict):
        return {name: _without_arrays(part) for name, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
