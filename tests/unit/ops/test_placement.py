"""Which of the user's functions may take another branch on the CPU than they took on the device."""

import pytest
import torch
from torch import nn

from lightning_cudasafe._ops.placement import Placement

CPU = torch.device("cpu")


def has_asked(step):
    placement = Placement(nn.Identity())
    with placement.following():
        step(torch.ones(2))
    return placement.has_asked


ASKS = {
    "a new device": lambda x: x.device == torch.device("cpu"),
    "a constant": lambda x: x.device != CPU,
    "a list": lambda x: x.device in [CPU],
    "a constant's type": lambda x: x.device.type == CPU.type,
    "a variable": lambda x, device=CPU: device == CPU,
}
ONLY_USES = {
    "a new tensor": lambda x: torch.zeros(2, device=x.device),
    "a mask": lambda x: (x == 0).to(x.device),
    "positions": lambda x: torch.arange(2, device=x.device) < x,
    "a move": lambda x: x.to(x.device).to("cpu"),
}


@pytest.mark.parametrize("name", ASKS)
def test_comparing_a_device_counts_as_asking(name):
    assert has_asked(ASKS[name])


@pytest.mark.parametrize("name", ONLY_USES)
def test_passing_a_device_on_does_not(name):
    assert not has_asked(ONLY_USES[name])
