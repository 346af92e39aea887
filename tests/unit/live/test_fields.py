"""An operand counts as a field of the batch only if the whole of it matches."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from lightning_cudasafe._live.fault import WitnessedFault
from lightning_cudasafe._live.fields import offending_in
from lightning_cudasafe._ops.reduction import reduced
from lightning_cudasafe._ops.rules.checks import first_violation

FIELD = torch.randint(0, 50, (6, 5, 4), generator=torch.Generator().manual_seed(0))
FIELD[3, 2, 1] = 99


def finding(operand):
    arguments = {"self": torch.zeros(1, 50), "target": operand, "ignore_index": -100}
    return replace(
        WitnessedFault.of("nll_loss", first_violation("nll_loss", arguments), None, None, None), ignored=-100
    )


WAYS = {
    "itself": lambda x: x,
    "reshaped": lambda x: x.reshape(-1),
    "transposed": lambda x: x.permute(2, 0, 1).reshape(-1),
    "a column": lambda x: x[:, :, 1],
    "a column of a column": lambda x: x[:, 2, 1],
    "some rows": lambda x: x[2:4],
    "shifted": lambda x: x[:, 1:].transpose(0, 1),
    "shifted and padded": lambda x: F.pad(x, (0, 1), value=-100)[..., 1:].reshape(-1),
    "expanded": lambda x: x[..., None].expand(6, 5, 4, 7),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_the_element_is_found(way, dtype):
    assert offending_in(FIELD.to(dtype), finding(WAYS[way](FIELD))).nonzero().tolist() == [[3, 2, 1]]


@pytest.mark.parametrize("way", ["itself", "transposed", "shifted", "shifted and padded"])
def test_it_is_found_from_a_reduction(way):
    operand = WAYS[way](FIELD)
    numbers = reduced(operand, -100, by_row=False)
    large = replace(finding(numbers[:2]), reduction=numbers, size=operand.numel())
    assert offending_in(FIELD, large).nonzero().tolist() == [[3, 2, 1]]
    assert offending_in(FIELD.where(FIELD != 7, 8), large) is None


@pytest.mark.parametrize(
    "operand",
    [torch.arange(100), torch.tensor([99]), torch.full((8,), 99), FIELD.where(FIELD != 7, 8), FIELD.flip(0)],
    ids=["positions", "one position", "a constant", "another tensor", "another order"],
)
def test_the_same_number_in_the_batch_is_not_enough(operand):
    assert offending_in(FIELD, finding(operand)) is None
