"""Classes from this file, from a notebook's cell, and from vendor/layers.py on an edited path."""

import linecache
import sys

sys.path.append("vendor")
import torch.nn.functional as F  # noqa: F401
from layers import Net
from support import Classifier, loader, torchscript, trainer
from torch import nn  # noqa: F401 (the cell uses it)

from lightning_cudasafe import CudaSafeCallback

CELL = "class Loss(nn.Module):\n    def forward(self, x, y):\n        return F.cross_entropy(x, y)\n"
linecache.cache["<cell 3>"] = (len(CELL), None, CELL.splitlines(True), "<cell 3>")  # as IPython does
exec(compile(CELL, "<cell 3>", "exec"))


@torchscript
def squash(x):
    return x.tanh()


class Model(Classifier):
    def loss(self, batch):
        return self.criterion(squash(self.net(batch[0])), batch[1])


model = Model()
model.net, model.criterion = Net(6, 4), globals()["Loss"]()
trainer("cpu", CudaSafeCallback(diagnose=False)).fit(model, loader(bad=[43]))
