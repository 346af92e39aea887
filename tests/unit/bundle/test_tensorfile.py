"""What we lay out, the safetensors library reads."""

import gc
import json

import pytest
import torch

from lightning_cudasafe import BundleError
from lightning_cudasafe._bundle.tensorfile import DTYPES, arrange, file_order, header, read
from lightning_cudasafe._util.memory import host_bytes

GRID = torch.arange(12.0).view(3, 4)
MIXED = {"bytes": torch.ones(3, dtype=torch.uint8), "long": torch.arange(3), "half": torch.ones(3).half()}


def written(folder, tensors, structure=b"pickle"):
    ordered, file = file_order(tensors), folder / "step.safetensors"
    file.write_bytes(b"".join([header(ordered, structure), *map(host_bytes, ordered.values()), structure]))
    return file


def test_every_dtype_and_any_strides_come_back(tmp_path):
    tensors = {str(dtype): torch.arange(3).to(dtype) for dtype in DTYPES}
    tensors |= {"transposed": GRID.T, "sliced": GRID[1:, ::2], "expanded": GRID[0].expand(2, 4), "scalar": GRID[1, 1]}
    tensors |= {"empty": GRID[:0], "batch['ü\"']": GRID.clone().requires_grad_()}
    loaded, structure = read(written(tmp_path, tensors))
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    assert structure == b"pickle"


def test_a_dtype_that_the_format_lacks_is_kept_as_bytes(tmp_path):
    loaded, _ = read(written(tmp_path, {"z": torch.tensor([1 + 2j]).conj()}))
    assert loaded["z"].dtype == torch.uint8
    assert loaded["z"].view(torch.complex64).tolist() == [1 - 2j]


def test_every_tensor_is_aligned_in_the_file():
    start = header(file_order(MIXED), b"")
    entries = json.loads(start[8:])
    assert len(start) % 16 == 0
    assert {name: entries[name]["data_offsets"][0] for name in MIXED} == {"long": 0, "half": 24, "bytes": 30}


def test_the_cached_arrangement_is_the_same():
    layout = tuple((name, tensor.dtype, tensor.shape) for name, tensor in MIXED.items())
    assert arrange(layout, 3) == (header(file_order(MIXED), b"abc"), [1, 2, 0])


def test_the_bytes_outlive_their_tensor():
    view = host_bytes(torch.full((2**16,), 7, dtype=torch.uint8))
    gc.collect()
    torch.zeros(2**16, dtype=torch.uint8)  # would take the same memory
    assert bytes(view) == b"\7" * 2**16


@pytest.mark.parametrize("length", [0, 20, -1])
def test_a_short_file_is_refused_by_name(length, tmp_path):
    file = written(tmp_path, MIXED)
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(BundleError, match=r"step\.safetensors cannot be read"):
        read(file)
