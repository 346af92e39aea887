"""A job with made-up secrets in many places. None is read by its step. `ENDING` says how it dies."""

import argparse
import os
import socket

import pytorch_lightning as pl
import torch
from omegaconf import OmegaConf
from support import trainer
from support.planted import BAD, Classifier, labelled

from lightning_cudasafe import CudaSafeCallback

SERVICE_TOKEN = "made-up-1f1f1f1f"
os.environ["GITHUB_PAT"] = "made-up-2f2f2f2f"
ENVIRONMENT = os.environ.copy()
SERVER = socket.create_server(("127.0.0.1", 0))
PORT = SERVER.getsockname()[1]


class Remote(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = labelled(bad=[BAD])
        self.files = [f"https://me:{'made-up-' + 4 * '3f'}@store.invalid/{index}.png" for index in range(48)]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return *self.rows[index], self.files[index]


class Model(Classifier):
    def __init__(self, hub_token, arguments):
        super().__init__()
        self.save_hyperparameters()
        self.config = OmegaConf.create({"scale": 2, "db": {"password": "hunter"}})
        self.headers = {"X-Session": f"id {hub_token}"}

    def training_step(self, batch, batch_idx):
        if batch_idx == 2 and os.environ["ENDING"] == "abort":
            os.abort()
        self.log("step", float(batch_idx))
        return self.loss(batch) * self.config.scale * bool(self.hparams.hub_token)

    def on_train_end(self):
        print(SERVICE_TOKEN, ENVIRONMENT)


class Notify(pl.Callback):
    def __init__(self):
        self.webhook_url = "https://chat.invalid/made-up-4f4f4f4f"

    def on_train_batch_end(self, *arguments):
        """A replay refuses the connection, so this hook is left out, and its read does not count."""
        message = self.webhook_url.encode()
        with socket.create_connection(("127.0.0.1", PORT)) as connection:
            connection.sendall(message)


parser = argparse.ArgumentParser()
parser.add_argument("--api-key")
model = Model("made-up-5f5f5f5f", parser.parse_args())
callback = CudaSafeCallback(describe=lambda dataset, index: {"owner": f"see {SERVICE_TOKEN}"})
try:
    trainer("cpu", Notify(), callback, logger=pl.loggers.CSVLogger("logs")).fit(
        model, torch.utils.data.DataLoader(Remote(), 8)
    )
finally:
    assert model.hparams.hub_token == "made-up-" + 4 * "5f"
    print("The live model is unchanged.")
