"""A script that knows nothing of us: train.py WAY [ENDING]. Each way dies on the GPU."""

import os
import sys

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset

way, ending = (*sys.argv[1:], "raise")[:2]
torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(20, 2), nn.Embedding(8, 2)

    def forward(self, ids):
        positions = torch.arange(ids.shape[1], device=ids.device)
        return self.words(ids) + self.positions(positions)


def train(texts, padding=0):
    def collate(items):
        return pad_sequence(sorted(items, key=len), batch_first=True, padding_value=padding)

    batches = iter(DataLoader(Subset(texts, range(2, 18)), 4, collate_fn=collate))
    ahead = next(batches)
    for following in batches:  # it fetches one batch ahead
        model(ahead.cuda()).sum().item()
        ahead = following


def train_in_a_for_loop(texts, padding=0):
    def collate(items):
        return torch.stack([nn.functional.pad(item, (0, 4 - len(item)), value=padding) for item in items[::-1]])

    for batch in DataLoader([text[:4] for text in texts], 4, collate_fn=collate):
        model(batch.cuda()).sum().item()


def clamped():
    """Only the later records have padding, so the operand is the field itself when it fails."""
    ids = torch.ones(60, 3, dtype=torch.long)
    ids[40:, 2] = -1
    ids[[20, 50], 0] = 25
    for batch in DataLoader(ids, 8):
        model.words(batch.cuda().clamp(min=0)).sum().item()


def spans():
    """The label is a position in the text, and the later texts are longer."""
    records = [(torch.ones(6 if at < 24 else 8, dtype=torch.long), 7 if at in (10, 30, 31) else 2) for at in range(40)]
    for ids, starts in DataLoader(records, 8):
        nn.functional.cross_entropy(model(ids.cuda())[..., 0], starts.cuda()).item()


def triples(first_bad=30):
    """The first and the last column index one table, and the middle one a larger table."""
    rows = torch.stack([torch.arange(60) % 8, torch.arange(60) % 20, torch.arange(60) % 7], 1)
    rows[[first_bad, 50], 0] = 8
    rows[55, 2] = 9
    for batch in DataLoader(rows, 8):
        head, relation, tail = batch.cuda().unbind(1)
        (model.positions(head) + model.words(relation) - model.positions(tail)).sum().item()


def coincide():
    """The table is indexed by a counter. At 8 it equals the record's own number, as earlier ones exceeded it."""
    for step, number in enumerate(DataLoader([torch.tensor(16 - step) for step in range(12)])):
        (model.positions(torch.tensor([step], device="cuda")) * number.cuda()).sum().item()


def compiled_epoch():
    @torch.compile(backend="eager")
    def epoch(loader):
        return sum([batch.sum() for batch in loader])

    print(epoch(DataLoader(torch.arange(8.0), 4)).item())


def generate():
    ids = torch.zeros(2, 3, dtype=torch.long, device="cuda")
    while True:
        ids = torch.cat([ids, model(ids)[:, -1].argmax(-1, keepdim=True)], 1)


def custom_kernel():
    import standin

    model(torch.zeros(1, 1, dtype=torch.long, device="cuda"))
    standin.launch_fatal_kernel(standin.DEVICE_ASSERT)
    torch.cuda.synchronize()


model = Model().cuda()
texts = [torch.randint(1, 20, (4 if number < 8 else 2 + number % 4,)) for number in range(18)]
try:
    if way == "record":
        texts[11][0] = 25
        train(texts)
    elif way == "for":
        texts[11][0] = 25
        train_in_a_for_loop(texts)
    elif way == "fixed padding":
        train_in_a_for_loop(texts, padding=20)
    elif way == "padding":
        train(texts, padding=-1)
    elif way == "length":
        texts[11] = torch.full((9,), 8)  # its ids are the bad position too
        train(texts)
    elif way in ("clamped", "spans"):
        {"clamped": clamped, "spans": spans}[way]()
    elif way.startswith("triples"):
        triples(2 if way == "triples at once" else 30)
    else:
        {"generate": generate, "kernel": custom_kernel, "coincide": coincide, "compiled": compiled_epoch}[way]()
except RuntimeError:
    if ending == "abort":
        os.abort()
    raise
