"""Save and restore torch's process-wide settings, which a script sets and a fresh process lacks."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch

Flag = tuple[Callable[[], object], Callable[[Any], object]]  # its getter and its setter

_BACKEND_FLAGS = """cudnn.enabled cudnn.benchmark cudnn.deterministic cudnn.allow_tf32 cudnn.conv.fp32_precision
cudnn.rnn.fp32_precision cuda.matmul.fp32_precision cuda.matmul.allow_fp16_reduced_precision_reduction
cuda.matmul.allow_bf16_reduced_precision_reduction cuda.matmul.allow_fp16_accumulation"""


def _backend(path: str) -> Flag:
    owner, _, name = path.rpartition(".")

    def write(value: object) -> None:
        setattr(attrgetter(owner)(torch.backends), name, value)

    return partial(attrgetter(path), torch.backends), write


def _attention(kind: str) -> Flag:
    backend = torch.backends.cuda
    return getattr(backend, f"{kind}_sdp_enabled"), getattr(backend, f"enable_{kind}_sdp")


def _deterministic() -> list[bool]:
    return [torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()]


def _set_deterministic(setting: list[bool]) -> None:
    is_enabled, warn_only = setting
    torch._C._set_deterministic_algorithms(is_enabled, warn_only=warn_only)  # the public setter imports Inductor


_ON_ANY_DEVICE: dict[str, Flag] = {
    "default_dtype": (
        lambda: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "deterministic": (_deterministic, _set_deterministic),
}
# On another kind of device these would mean something else: the CPU's "medium" is not CUDA's.
_KERNEL_CHOICES: dict[str, Flag] = {
    "float32_matmul_precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{path: _backend(path) for path in _BACKEND_FLAGS.split()},
    **{f"{kind}_attention": _attention(kind) for kind in ("flash", "mem_efficient", "math", "cudnn")},
}
if torch.__version__.startswith("2.9."):  # there, reading these warns
    del _KERNEL_CHOICES["float32_matmul_precision"], _KERNEL_CHOICES["cudnn.allow_tf32"]
# Not every torch has each one, and the older TF32 flags refuse to be read once the newer ones have been set.
_unless_missing = partial(suppress, AttributeError, RuntimeError)


def read_flags() -> dict[str, object]:
    flags = {}
    for name, (read, _) in (_ON_ANY_DEVICE | _KERNEL_CHOICES).items():
        with _unless_missing():
            flags[name] = read()
    return flags


def apply_flags(flags: Mapping[str, object], *, is_runs_device: bool) -> None:
    for name, (read, write) in (_ON_ANY_DEVICE | (_KERNEL_CHOICES if is_runs_device else {})).items():
        with _unless_missing():
            if name in flags and flags[name] != read():
                write(flags[name])
