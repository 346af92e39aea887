"""A module that does much when it is imported, and a model whose step does more. The server's port is in port.txt."""

import logging
import os
import shutil
import socket
import sqlite3
import subprocess
from pathlib import Path

import torch
from support.planted import Classifier

shutil.rmtree("outputs", ignore_errors=True)
os.makedirs("outputs")
log = logging.getLogger("untidy")
log.addHandler(logging.FileHandler("train.log", mode="w"))
CLASSES = int(subprocess.check_output(["echo", "4"]))
tracker = socket.create_connection(("127.0.0.1", int(Path("port.txt").read_text())))
tracker.close()


class Model(Classifier):
    def training_step(self, batch, batch_idx):
        log.error("step %d", batch_idx)
        with open("steps.csv", "a") as file:
            file.write(f"{batch_idx}\n")
        assert Path("steps.csv").read_text().endswith(f"{batch_idx}\n")
        with sqlite3.connect(os.path.abspath("steps.db")) as base:
            base.execute("create table if not exists steps (step)")
            base.execute("insert into steps values (?)", [batch_idx])
        base.close()
        for old in Path("outputs").resolve().glob("*.pt"):
            old.unlink()
        torch.save(self.state_dict(), f"outputs/step-{batch_idx}.pt")
        subprocess.run(["sh", "-c", "echo step >> commands.txt"], check=True)
        return self.loss(batch)


def build():
    Path("built.txt").write_text("a model")
    return Model()
