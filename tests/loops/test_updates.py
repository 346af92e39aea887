"""`watch` sees each update of the weights, and gives no checkpoint from between two of them."""

import json

import pytest
import torch
import torch.nn.functional as F
from support.frameworks import hugging_face_trainer
from support.plain import Net, crashes, only_bundle
from support.planted import labelled, loader
from torch import nn
from torch.utils.data import DataLoader

from lightning_cudasafe import watch
from lightning_cudasafe._bundle.manifest import read_manifest
from lightning_cudasafe._bundle.resume import check_resumable

EVERY_STEP = {"anchor_every": 1, "diagnose": False}


def backward(model, batch):
    F.cross_entropy(model(batch[0]), batch[1]).backward()


def resumable():
    """The batches that a checkpoint could begin with."""
    return [snapshot.step.batch_idx for snapshot in check_resumable(only_bundle(), read_manifest(only_bundle()))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["fused", "not given", "one batch", "inside", "compiled inside"])
def test_an_update_outside_the_step_is_warned_of_once(form, said):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), fused=form == "fused")
    update = torch.compile(optimizer.step, backend="eager") if form == "compiled inside" else optimizer.step

    def step(batch):
        backward(model, batch)
        if "inside" in form:
            update()

    with watch(model, None if form == "not given" else optimizer) as run:
        for batch in run.batches(loader(8 if form == "one batch" else 48)):
            run.step(step, batch)
            if "inside" not in form:
                update()
    assert ["optimizer steps outside" in line for line in said()] == ([] if "inside" in form else [True])


class Renormed(nn.Module):
    """Its forward pass writes to a weight."""

    def __init__(self):
        super().__init__()
        self.table, self.net = nn.Embedding(1, 6, max_norm=0.1), Net()

    def forward(self, x):
        return self.net(x + self.table(torch.zeros(1, dtype=torch.long)))


@pytest.mark.parametrize("crash_at", [2, 6])
@pytest.mark.parametrize("form", ["plain", "fused", "zeroed", "outside", "new function", "by hand", "norm"])
def test_a_checkpoint_begins_a_window_of_accumulation(form, crash_at, said):
    model = Renormed() if form == "norm" else Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=form == "fused")

    def update():
        if form == "by hand":
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= weight.grad
        else:
            optimizer.step()
        optimizer.zero_grad(set_to_none=form != "zeroed")

    def step(batch):
        backward(model, batch)
        if number % 4 == 3 and form != "outside":
            update()

    with crashes(), watch(model, optimizer, **EVERY_STEP) as run:
        for number, batch in enumerate(run.batches(loader(64, bad=[crash_at * 8]))):
            is_other = form == "new function" and number == crash_at - 1
            run.step((lambda batch: backward(model, batch)) if is_other else step, batch)
            if number % 4 == 3 and form == "outside":
                update()
    assert resumable()[-1] == crash_at // 4 * 4
    assert {number % 4 for number in resumable()} == {0}


def test_a_checkpoint_begins_a_batch_that_has_two_updates():
    generator, critic = nn.Linear(6, 6), Net()
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (critic, generator)]

    def train_critic(batch):
        optimizers[0].zero_grad()
        critic(batch[0]).sum().backward()
        optimizers[0].step()

    def train_generator(batch):
        optimizers[1].zero_grad()
        backward(critic, (generator(batch[0]), batch[1]))
        optimizers[1].step()

    with crashes(), watch(generator, critic, optimizers, **EVERY_STEP) as run:
        for batch in run.batches(loader(bad=[21])):
            run.step(train_critic, batch)
            run.step(train_generator, batch)
    snapshots = json.loads((only_bundle() / "manifest.json").read_text())["anchors"]
    assert {snapshot["serial"] % 2 for snapshot in snapshots if not snapshot.get("mid_update")} == {0}
    assert resumable()[-1] == 2


@pytest.mark.parametrize("crash_at", [2, 6])
def test_with_accelerates_accumulate(crash_at):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=4), Net()
    parts = model, torch.optim.AdamW(model.parameters(), fused=True), DataLoader(labelled(64, bad=[crash_at * 8]), 8)
    model, optimizer, data = accelerator.prepare(*parts)

    def step(batch):
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(batch[0]), batch[1]))
            optimizer.step()
            optimizer.zero_grad()

    with crashes(), watch(model, optimizer, **EVERY_STEP) as run:
        for batch in run.batches(data):
            run.step(step, batch)
    assert resumable()[-1] == crash_at // 4 * 4


def test_a_trainer_that_evaluates_within_a_window():
    from transformers import TrainerCallback

    class Evaluates(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            trainer.evaluate()
            if state.global_step == 1:
                trainer.weights = torch.ones(3)  # so that the window's second step fails

    trainer = hugging_face_trainer("cpu", labelled(64), labelled(8))
    trainer.add_callback(Evaluates())
    with crashes(), watch(trainer, **EVERY_STEP):
        trainer.train()
    manifest = read_manifest(only_bundle())
    training = [step.serial for step in manifest.steps if step.step.stage == "train"]
    assert check_resumable(only_bundle(), manifest)[-1].serial == training[-2]
