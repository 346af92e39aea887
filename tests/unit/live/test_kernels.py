"""What a new rule may rely on."""

import torch

from lightning_cudasafe._live.kernels import _first_of


def test_an_op_need_not_take_a_tensor_first():
    std = torch.ones(2)
    assert _first_of({"mean": 0.0, "std": std}) is std
    assert _first_of({"mean": 0.0, "std": 1.0}) is None
