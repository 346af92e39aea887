"""Node degrees are counted from the edge list and embedded, and one graph has a hub with more
neighbours than the table has rows. Graphs are joined into one, so only the owner vector says whose
node it is. Every edge is legal."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

EXPECT = {
    "stage": "train",
    "epoch": 0,
    "batch_idx": 4,
    "module": "centrality.table",
    "op": ["embedding", "index_select"],
    "input": "batch['edge_index']",
    "samples": [2],
    "dataset_indices": [26],
    "value": 8,
    "origin_module": None,
    "origin_batch_idx": None,
    "also_fair": {"samples": [None], "dataset_indices": [None]},
}
BAD = 26  # dataset index of the planted fault
DEGREES = 6


def collate(graphs):
    sizes = torch.tensor([len(x) for x, _, _ in graphs])
    starts = sizes.cumsum(0) - sizes
    return {
        "x": torch.cat([x for x, _, _ in graphs]),
        "edge_index": torch.cat([edges + start for (_, edges, _), start in zip(graphs, starts)], dim=1),
        "owner": torch.arange(len(graphs)).repeat_interleave(sizes),
        "y": torch.stack([y for _, _, y in graphs]),
    }


class Centrality(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(DEGREES, 4)

    def forward(self, x, edge_index):
        target = edge_index[1]
        degree = target.new_zeros(len(x)).scatter_add(0, target, torch.ones_like(target))
        return x + self.table(degree)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.centrality = Centrality()
        self.head = nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        nodes = self.centrality(batch["x"], batch["edge_index"])
        graphs = nodes.new_zeros(len(batch["y"]), 4).index_add(0, batch["owner"], nodes)
        return F.l1_loss(self.head(graphs), batch["y"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def graph(nodes, star):
    source = torch.arange(1, nodes)
    edges = torch.stack([source, torch.zeros_like(source) if star else source - 1])
    return torch.randn(nodes, 4), torch.cat([edges, edges.flip(0)], dim=1), torch.randn(1)


def build():
    torch.manual_seed(0)
    data = [graph(4 + i % 7, star=i == BAD) for i in range(48)]
    loader = DataLoader(data, batch_size=6, collate_fn=collate)
    return Model(), {"train_dataloaders": loader}, {"max_epochs": 1}
