"""One game state has no legal move, so every logit is masked and the softmax gives NaN."""

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_cudasafe import CudaSafeCallback


class Policy(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Linear(12, 9)

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        probabilities = self.net(batch["board"]).masked_fill(~batch["legal"], -torch.inf).softmax(1)
        move = torch.multinomial(probabilities, 1)
        return -probabilities.gather(1, move).log().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    states = [{"board": torch.randn(12), "legal": torch.arange(9) <= i % 9} for i in range(64)]
    states[41]["legal"][:] = False
    trainer = pl.Trainer(
        max_epochs=1, devices=1, logger=False, enable_checkpointing=False, callbacks=[CudaSafeCallback()]
    )
    trainer.fit(Policy(), DataLoader(states, batch_size=8, shuffle=True))
