"""A Triton kernel trusts its indices, and one sample's is far outside the table. Needs a CUDA GPU and Triton."""

import pytorch_lightning as pl
import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.utils.data import DataLoader


@triton.jit
def look_up(table, indices, out):
    position = tl.program_id(0)
    tl.store(out + position, tl.load(table + tl.load(indices + position)))


class Lookup(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("table", torch.rand(100))

    def forward(self, indices: Tensor) -> Tensor:
        out = torch.empty(indices.shape, device=indices.device)
        look_up[(indices.numel(),)](self.table, indices, out)
        return out


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.lookup = Lookup()
        self.head = nn.Linear(4, 1)

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return self.head(self.lookup(batch)).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    # A Triton kernel cannot be pickled by value, so take the model from this file as a module, not from __main__.
    from custom_kernel import Model as ImportableModel

    from lightning_cudasafe import CudaSafeCallback

    indices = torch.randint(100, (64, 4))
    indices[41, 2] = 2**40
    trainer = pl.Trainer(
        max_epochs=1,
        accelerator="cuda",
        devices=1,
        logger=False,
        enable_checkpointing=False,
        callbacks=[CudaSafeCallback()],
    )
    trainer.fit(ImportableModel(), DataLoader(indices, batch_size=8, shuffle=True))
