"""One small job in each kind of loop. `watching` is `watch`, or `unwatched`. Each returns its model."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from .plain import Net, on, training


def unwatched(*parts):
    return nullcontext(SimpleNamespace(batches=lambda loader: loader, step=lambda function, batch: function(batch)))


def plain(device, data, watching):
    model, optimizer, train_step = training(device)
    with watching(model, optimizer) as run:
        for _ in range(2):
            for batch in run.batches(DataLoader(data, 8, shuffle=True, pin_memory=device == "gpu")):
                run.step(train_step, batch)
    return model


def fabric(device, data, watching, **options):
    from lightning_fabric import Fabric

    torch.manual_seed(0)
    fabric = Fabric(accelerator=device, **{"devices": 1, "precision": "16-mixed" if device == "gpu" else 32} | options)
    fabric.launch()
    model = Net()
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    loader = fabric.setup_dataloaders(DataLoader(data, 8, shuffle=True))

    def train_step(batch):
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            fabric.backward(loss := F.cross_entropy(model(batch[0]), batch[1]))
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
        fabric.log("loss", loss)

    with watching(model, optimizer) as run:
        for index, (x, y) in enumerate(run.batches(loader)):  # noqa: B007 (the step reads it)
            run.step(train_step, (x, y))
    return model


def accelerate(device, data, watching):
    from accelerate import Accelerator

    torch.manual_seed(0)
    precision = "fp16" if device == "gpu" else "no"
    accelerator = Accelerator(cpu=device == "cpu", mixed_precision=precision, gradient_accumulation_steps=2)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    parts = model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2), DataLoader(data, 8, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(*parts)

    def train_step(batch):
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(batch[0]), batch[1]))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    with watching(model, optimizer, scheduler) as run:
        for batch in run.batches(loader):
            run.step(train_step, batch)
    return model


def hugging_face_trainer(device, data, evaluated=None, **options):
    """A subclass with a loss of its own."""
    from transformers import Trainer, TrainingArguments

    class Weighted(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            logits = model(inputs["x"])
            loss = F.cross_entropy(logits, labels, self.weights)
            return (loss, {"logits": logits}) if return_outputs else loss

    def records(dataset):
        return dataset and [{"x": x, "labels": y} for x, y in dataset]

    torch.manual_seed(0)
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_nan_inf_filter": False}
    quiet |= {"use_cpu": device == "cpu", "remove_unused_columns": False, "label_names": ["labels"]}
    arguments = TrainingArguments(".", **quiet | {"gradient_accumulation_steps": 2, "num_train_epochs": 2} | options)
    trainer = Weighted(Net(), arguments, train_dataset=records(data), eval_dataset=records(evaluated))
    trainer.weights = torch.ones(4, device=on(device))
    return trainer


def hugging_face(device, data, watching):
    with watching(trainer := hugging_face_trainer(device, data)):
        trainer.train()
    return trainer.model


LOOPS = {"plain": plain, "fabric": fabric, "accelerate": accelerate, "hugging_face": hugging_face}
