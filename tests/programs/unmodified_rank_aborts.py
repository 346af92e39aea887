"""Two ranks without the callback. Rank 1 aborts at its bad label."""

import os

from support import Classifier, loader, trainer


class Aborts(Classifier):
    def loss(self, batch):
        try:
            return super().loss(batch)
        except IndexError:
            os.abort()


trainer("cpu", devices=2, strategy="ddp", use_distributed_sampler=False).fit(
    Aborts(), loader(bad=[43] if os.environ.get("LOCAL_RANK") == "1" else [])
)
