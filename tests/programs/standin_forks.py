"""Forks share the device's 1 GiB, and cannot use it once their parent has started the driver."""

import os

import pytest
import standin
import torch


def works_in_a_fork(action):
    if not os.fork():
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.wait()[1] == 0


def hidden():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert not torch.cuda.is_available()


assert torch.cuda.device_count() == 1 and not standin.driver_is_started()  # through NVML
assert works_in_a_fork(hidden)
held, release = os.pipe(), os.pipe()
if not os.fork():
    hog = torch.empty(600 << 20, dtype=torch.uint8, device="cuda")
    os.write(held[1], b".")
    os.read(release[0], 1)
    os._exit(0)
os.read(held[0], 1)
fitted = works_in_a_fork(torch.cuda.synchronize)
os.write(release[1], b".")
os.wait()
assert not fitted and works_in_a_fork(torch.cuda.synchronize)
assert torch.cuda.is_available() and not works_in_a_fork(torch.cuda.synchronize)
with pytest.raises(torch.OutOfMemoryError):
    torch.empty(1 << 30, device="cuda")
