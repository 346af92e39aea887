"""A script that changes its Hugging Face Trainers after making them. The last evaluation meets a bad label."""

import copy
import weakref

from support.frameworks import hugging_face_trainer
from support.planted import labelled
from torch.utils.data import DataLoader
from transformers import Trainer


def weight(model):
    return next(model.parameters()).flatten()[0].item()


def trainer(**options):
    return hugging_face_trainer("cpu", labelled(16), num_train_epochs=1, **options)


patched = trainer()
Trainer.get_train_dataloader = lambda self: DataLoader(self.train_dataset, 2)
patched.train()

original = trainer()
other = copy.copy(original)
other.model = other.model_wrapped = copy.deepcopy(original.model)
other.train()
print("result:", weight(patched.model), weight(original.model), weight(other.model))

freed = weakref.ref(patched)
del patched
print("result:", freed() is None, sorted(name for name in vars(original) if hasattr(Trainer, name)))

own = trainer(evaluated=labelled(16, bad=[11]))
own.evaluation_loop(own.get_eval_dataloader(), description="Evaluation")
