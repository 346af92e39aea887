"""Lay tensors and a pickle out as a safetensors file.

The library's writer copies every byte twice and cannot write to the ring buffer, so only its reader is used.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .byte_ranges import encode_header
from .manifest import STRUCTURE, BundleError

TensorSpecs = tuple[tuple[str, torch.dtype, torch.Size], ...]  # each tensor's name, dtype and shape

DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def file_order(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Sort tensors with the widest elements first, which keeps every tensor aligned without padding."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))


def header(tensors: Mapping[str, Tensor], structure: bytes) -> bytes:
    """Return the header of a file that holds these tensors, which must be in `file_order`, and then the pickle."""
    specs = tuple((name, tensor.dtype, tensor.shape) for name, tensor in tensors.items())
    encoded, _ = arrange(specs, len(structure))
    return encoded


@lru_cache(256)
def arrange(specs: TensorSpecs, structure_size: int) -> tuple[bytes, list[int]]:
    """Return a file's header, and the indices of `specs` in `file_order`. Most steps of a run have the same specs."""
    widths = [dtype.itemsize for _, dtype, _ in specs]
    order = sorted(range(len(specs)), key=lambda place: -widths[place])
    entries = {}
    offset = 0
    for name, dtype, shape in (*map(specs.__getitem__, order), (STRUCTURE, torch.uint8, [structure_size])):
        size = math.prod(shape) * dtype.itemsize
        kind = DTYPES.get(dtype, "U8")  # a dtype that the format lacks is stored as bytes
        stored_shape = shape if dtype in DTYPES else [size]
        entries[name] = {"dtype": kind, "shape": stored_shape, "data_offsets": (offset, offset + size)}
        offset += size
    return encode_header(entries), order


def read(path: Path) -> tuple[dict[str, Tensor], bytes]:
    """Return a file's tensors and its pickle, without running the pickle."""
    try:
        with safe_open(path, framework="pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        return tensors, tensors.pop(STRUCTURE).numpy().tobytes()
    except (OSError, SafetensorError, KeyError) as error:
        raise BundleError(f"{path} cannot be read ({error}). Copy the bundle again.") from error
