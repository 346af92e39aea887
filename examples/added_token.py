"""Fine-tune distilgpt2 after adding a token to its tokenizer but not to its embedding. Needs `transformers`."""

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_cudasafe import CudaSafeCallback

NAME = "distilbert/distilgpt2"


class FineTuner(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.lm = AutoModelForCausalLM.from_pretrained(NAME).train()

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return self.lm(**batch, labels=labels).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def main(**trainer_options: Any) -> None:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.add_tokens(["<|tool|>"])  # and no lm.resize_token_embeddings(len(tokenizer))
    texts = [f"Order {number} has shipped." for number in range(12)]
    texts[9] = "Ask <|tool|> where order 9 is."
    loader = DataLoader(texts, batch_size=4, collate_fn=lambda rows: tokenizer(rows, padding=True, return_tensors="pt"))
    options = {"max_epochs": 1, "devices": 1, "logger": False, "enable_checkpointing": False} | trainer_options
    pl.Trainer(**options, callbacks=[CudaSafeCallback()]).fit(FineTuner(), loader)


if __name__ == "__main__":
    main()
