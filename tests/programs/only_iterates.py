"""A script that knows nothing of us: train.py DEVICE ENDING. Record 356 has a label past the classes."""

import multiprocessing
import os
import sys
import weakref

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

device, ending = sys.argv[1:]
torch.manual_seed(0)
records = [{"x": torch.randn(6), "y": 40 if index == 356 and ending != "well" else index % 4} for index in range(400)]
model = torch.nn.Linear(6, 4).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
persistent = {"num_workers": 1, "persistent_workers": True}
if ending == "well":
    next(iter(DataLoader(records, **persistent)))
    print(len(multiprocessing.active_children()), "workers are left")
try:
    freed = weakref.ref(
        loader := DataLoader(records, 8, shuffle=ending == "well", **persistent if ending == "exit" else {})
    )
    for batch in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(batch["x"].to(device)), batch["y"].to(device)).backward()
        optimizer.step()
    del loader
    print(model.weight.tolist(), torch.rand(1))
except (RuntimeError, IndexError):
    if ending == "abort":
        os.abort()
    if ending == "exit":
        sys.exit(3)
    raise
print(
    freed() is None, sorted({"lightning", "pytorch_lightning"} & sys.modules.keys()), getattr(sys, "customized", False)
)
