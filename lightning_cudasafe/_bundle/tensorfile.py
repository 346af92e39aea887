"""Lay tensors and a pickle out as a safetensors file.

The library's writer copies every byte twice and cannot write to the spool, so only its reader is used.
"""

import json
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .manifest import BundleError

STRUCTURE = "__structure__"

Buffer = bytes | memoryview

_DTYPES = {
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


def flat_bytes(tensor: Tensor) -> Tensor:
    """The elements in row-major order, as uint8. A view where the tensor is contiguous."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def host_bytes(tensor: Tensor) -> memoryview:
    return flat_bytes(tensor).cpu().numpy().data


def file_order(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Widest elements first, which keeps every tensor aligned without padding."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))


def header(tensors: Mapping[str, Tensor], structure: bytes) -> bytes:
    """What precedes the tensors' bytes, given in `file_order`, and then the structure's."""
    entries, offset = {}, 0
    for name, tensor in tensors.items():
        size = tensor.numel() * tensor.element_size()
        shape: Sequence[int] = tensor.shape if tensor.dtype in _DTYPES else [size]
        dtype = _DTYPES.get(tensor.dtype, "U8")
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (offset, offset + size)}
        offset += size
    entries[STRUCTURE] = {"dtype": "U8", "shape": [len(structure)], "data_offsets": (offset, offset + len(structure))}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 16 + 8)
    return struct.pack("<Q", len(text)) + text


def read(path: Path) -> tuple[dict[str, Tensor], bytes]:
    """The tensors and the pickle, which is not run."""
    try:
        with safe_open(path, framework="pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        return tensors, tensors.pop(STRUCTURE).numpy().tobytes()
    except (OSError, SafetensorError, KeyError) as error:
        raise BundleError(f"{path} cannot be read ({error}). Copy the bundle again.") from error
