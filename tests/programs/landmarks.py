"""A loop that knows nothing of us: train.py OPTIONS. It logs and saves, and computes an index."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

options = json.loads(sys.argv[1])


def send(words):
    if "port" in options:
        with socket.create_connection(("127.0.0.1", options["port"])) as line:
            line.sendall(words)


def collate(items):
    send(b"batch")
    return default_collate(items)


send(b"set-up")
torch.manual_seed(0)
points, labels = torch.rand(64) * 0.9, torch.arange(64) % 3
points[options.get("points", [])] = 1.0  # which is scaled to one past the end
labels[options.get("labels", [])] = 3
data = TensorDataset(torch.randn(64, 4), points, labels)
loader = DataLoader(data, 8, True, num_workers=options.get("workers", 0), collate_fn=collate)
model = nn.Linear(4, 10).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)


def one_ahead(batches):
    following = next(batches)
    for batch in batches:
        yield following
        following = batch
    yield following


def in_a_thread(batches):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(list, batches).result()


fetching = {"ahead": one_ahead, "thread": in_a_thread, None: iter}[options.get("fetching")]
with open("log.txt", "a") as log:
    log.write("started\n")
for epoch in range(2):
    for x, point, label in fetching(iter(loader)):
        heat = model(x.cuda())
        loss = F.cross_entropy(heat[:, :3], label.cuda()) + heat.gather(1, (point.cuda() * 10).long()[:, None]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        Path("loss.txt").write_text(str(loss.item()))
        with suppress(OSError):
            send(b"loss")
    torch.save({"epoch": epoch, "weights": model.state_dict()}, "weights.pt")
