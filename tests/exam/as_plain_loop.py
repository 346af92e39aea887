"""Run a case's module, data and options as a loop of one's own would, under `watch`. No Trainer is made."""

import re
from itertools import chain, islice, repeat
from types import SimpleNamespace

import torch
from lightning_fabric.utilities import move_data_to_device

from lightning_cudasafe import watch

_NEEDS_LIGHTNING = re.compile(r'def on_|"callbacks"|automatic_optimization|"sanity_check"')


def needs_lightning(case):
    return bool(_NEEDS_LIGHTNING.search(case.read_text()))


def _side_by_side(loaders):
    """The shorter ones start again."""
    endless = {name: chain.from_iterable(repeat(each)) for name, each in loaders.items()}
    for _ in range(max(map(len, loaders.values()))):
        yield {name: next(each) for name, each in endless.items()}


def train(model, fit, options, device, **capture):
    device = torch.device("cuda" if device == "gpu" else "cpu")
    model.to(device).log = lambda *args, **kwargs: None
    place = SimpleNamespace(current_epoch=0, global_step=0)
    if data := fit.get("datamodule"):
        data.trainer = place
        data.setup("fit")
    optimizer, schedulers = model.configure_optimizers(), []
    if isinstance(optimizer, tuple):
        (optimizer,), schedulers = optimizer[0], [each["scheduler"] for each in optimizer[1]]
    window, is_mixed = options.get("accumulate_grad_batches", 1), options.get("precision") == "16-mixed"
    scaler = torch.amp.GradScaler(device.type, enabled=is_mixed and device.type == "cuda")

    def call(step, batch, *more):
        model.trainer = SimpleNamespace(current_epoch=place.current_epoch, global_step=place.global_step)
        return step(move_data_to_device(batch, device), *more)

    def train_step(batch):
        with torch.autocast(device.type, enabled=is_mixed):
            loss = call(model.training_step, batch, index)
        scaler.scale((loss["loss"] if isinstance(loss, dict) else loss) / window).backward()
        if (index + 1) % window == 0 or index + 1 == length:
            if limit := options.get("gradient_clip_val"):
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            for scheduler in schedulers:
                scheduler.step()
            place.global_step += 1

    def validate():
        checked = data.val_dataloader() if data else fit["val_dataloaders"]
        model.eval()
        for number, each in enumerate(checked if isinstance(checked, list) else [checked]):
            more = [number] * isinstance(checked, list)
            for at, batch in enumerate(run.batches(each, stage="validate")):
                with torch.no_grad():
                    run.step(lambda batch, at=at, more=more: call(model.validation_step, batch, at, *more), batch)
        model.train()

    validates = "val_dataloaders" in fit or "val_dataloader" in vars(type(data))
    with watch(model, optimizer, schedulers, scaler, **capture) as run:
        for place.current_epoch in range(options["max_epochs"]):
            if not place.current_epoch or options.get("reload_dataloaders_every_n_epochs"):
                loader = data.train_dataloader() if data else fit["train_dataloaders"]
            length = len(loader) if hasattr(getattr(loader, "dataset", None), "__len__") else None
            # As Lightning does, stop at the length: an exhausted sampler draws once more, and shuffles otherwise.
            batches = _side_by_side(loader) if isinstance(loader, dict) else islice(loader, length)
            for index, batch in enumerate(run.batches(batches)):
                run.step(train_step, batch)
                if validates and (index + 1) % options.get("val_check_interval", length) == 0:
                    validate()
