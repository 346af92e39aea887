"""Shape-only tensors on systems other than Linux."""

import mmap
import sys

import pytest
import torch

from lightning_cudasafe._base import hollow


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_zeros_are_mapped_without_linuxs_flags(platform, monkeypatch):
    def without_flags(descriptor, length, *, access):
        return real(descriptor, length, access=access)

    real = mmap.mmap
    with hollow.in_use(), monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(mmap, "mmap", without_flags)
        patch.delattr(mmap, "MAP_PRIVATE")
        zeros = hollow.with_zeros(hollow.hollow((3, 5), None, torch.float32))
    assert torch.equal(zeros, torch.zeros(3, 5))
