"""A Hugging Face job with three bad records: train.py [OPTIONS OF WATCH]."""

import json
import sys
from contextlib import nullcontext

import torch
from support.frameworks import hugging_face_trainer
from support.planted import labelled

from lightning_cudasafe import watch

torch.manual_seed(0)
data = labelled(64)
data.tensors[1][[5, 22, 47]] = torch.tensor([-1, 7, 9])
trainer = hugging_face_trainer("cpu", data)
options = json.loads(sys.argv[1]) if sys.argv[1:] else None
with watch(trainer, **options) if options else nullcontext():
    trainer.train()
torch.save(trainer.model.state_dict(), "weights.pt")
