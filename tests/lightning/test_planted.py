"""Plant one bad element at random, behind random ops and in random containers."""

import random
import tempfile
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import Computes, crash
from torch import nn
from torch.utils.data import DataLoader

from lightning_cudasafe import replay

ROWS = 1000  # of the table; healthy ids stay below it through any chain, and the planted one above

Pair = namedtuple("Pair", ["decoy", "ids"])


@dataclass(frozen=True)
class Record:
    decoy: object
    ids: object


CONTAINERS = {
    "batch[1]": lambda decoy, ids: (decoy, ids),
    "batch['a'][0]['ids']": lambda decoy, ids: {"decoy": decoy, "a": [{"ids": ids}]},
    "batch.ids": Pair,
    "batch[0].ids": lambda decoy, ids: [Record(decoy, ids)],
    "batch['x'].ids": lambda decoy, ids: {"x": SimpleNamespace(decoy=decoy, ids=ids)},
}

# How the rows are collated, and how the step makes one tensor of them.
LAYOUTS = {
    "stacked": (torch.stack, lambda ids: ids),
    "time first": (lambda rows: torch.stack(rows, 1), lambda ids: ids),
    "list": (list, torch.stack),
}

OPS = [
    lambda x: x + 1,
    lambda x: x.t(),
    lambda x: x.flip(0),
    lambda x: x.roll(1, 0),
    lambda x: x.roll(3),
    lambda x: (x.float() * 1.25).long(),
    lambda x: x.sort(0).values,
    lambda x: x.cumsum(1) // 2,
    lambda x: torch.cat([x[1:], x[:1]]),
    lambda x: x[torch.arange(len(x) - 1, -1, -1)],
    lambda x: torch.where(x > 2, x, 0),
    lambda x: x.clone().mul_(2).sub_(x),
    lambda x: torch.maximum(x, x.flip(1)),
    lambda x: F.pad(x, (1, 0)),
    lambda x: torch.stack([row + 1 for row in x]),
    lambda x: torch.zeros_like(x).index_add(0, torch.arange(len(x), device=x.device), x),
    lambda x: torch.from_numpy(x.cpu().numpy() + 1).to(x.device),
    lambda x: (x.float() @ torch.eye(x.shape[1], device=x.device)).long(),
]


@pytest.mark.parametrize("seed", range(40))
def test_the_planted_sample_is_named_and_no_other(seed, gpu_or_cpu):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    size, width = choose.choice([2, 3, 4, 8]), choose.choice([2, 3, 4, 8])
    ids, bad = torch.randint(0, 5, (4 * size, width)), choose.randrange(4 * size)
    ids[bad, choose.randrange(width)] = 100 * ROWS
    path, wrap = choose.choice(list(CONTAINERS.items()))
    join, unjoin = LAYOUTS[choose.choice(list(LAYOUTS))]
    chain = choose.choices(OPS, k=choose.randint(0, 4))

    def collate(rows):  # the decoy holds the very same value in every sample
        return wrap(torch.full((len(rows),), 100 * ROWS), join(rows))

    def step(self, batch):
        x = unjoin(eval(path))
        for op in chain:
            x = op(x)
        return self.table(x)

    class Model(Computes):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            part = eval(path)
            return wrap(None, [row.to(device) for row in part] if isinstance(part, list) else part.to(device))

    data = DataLoader(list(ids), batch_size=size, shuffle=True, collate_fn=collate)
    with tempfile.TemporaryDirectory() as folder:
        bundle = crash(Path(folder), choose.choice(["cpu", gpu_or_cpu]), Model(step, table=nn.Embedding(ROWS, 2)), data)
        report = replay(bundle)
    assert (report.verdict, report.module, report.op) == ("reproduced", "table", "embedding")
    # A null would be no wrong accusation, but all of these seeds are solved, and should stay so.
    assert report.culprit.dataset_indices == [bad]
    assert report.culprit.inputs[0].startswith(path)
