"""Shape-only tensors on systems other than Linux."""

import mmap
import sys

import pytest
import torch

from lightning_cudasafe._util import shape_only_tensors


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_zeros_are_mapped_without_linuxs_flags(platform, monkeypatch):
    def without_flags(descriptor, length, *, access):
        return real(descriptor, length, access=access)

    real = mmap.mmap
    with shape_only_tensors.in_use(), monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(mmap, "mmap", without_flags)
        patch.delattr(mmap, "MAP_PRIVATE")
        zeros = shape_only_tensors.with_zeros(shape_only_tensors.shape_only_tensor((3, 5), None, torch.float32))
    assert torch.equal(zeros, torch.zeros(3, 5))
