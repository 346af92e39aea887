"""A recovered job ends as one that had `skip=` from the start, or else its rescued state is not used."""

import os
import shutil
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities import CombinedLoader
from support import TESTS, trainer
from support.recovery_cases import Counting, Model, Records, counted_records, shuffled
from torch import nn
from torch.utils.data import default_collate

from lightning_cudasafe import CudaSafeCallback
from lightning_cudasafe._data import indices
from lightning_cudasafe._record import recent
from lightning_cudasafe._record.snapshots import schedule

LATE = 45  # in step 5 of 6


class Average:
    def __init__(self, module):
        self.weights = list(module.parameters())
        self.shadow = [each.detach().clone() for each in self.weights]

    def update(self):
        for shadow, weight in zip(self.shadow, self.weights, strict=True):
            shadow.data.lerp_(weight.detach(), 0.1)


class Teacher(pl.Callback):
    def __init__(self):
        self.api_key = "made-up-3f9a7c1e"

    def state_dict(self):
        return {"api_key": self.api_key}

    def load_state_dict(self, state):
        self.api_key = state["api_key"]

    def on_fit_start(self, trainer, module):
        self.first_head = deepcopy(module.head)


class Noisy:
    """A collate object that each batch changes, as the model's hook does too."""

    def __init__(self):
        self.calls, self.strength, self.rng = 0, 1.0, np.random.default_rng(0)

    def __call__(self, items):
        self.calls += 1
        batch = default_collate(items)
        return batch | {"x": batch["x"] + self.strength * self.rng.random() / self.calls}


class Everything(Model):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(6, 4).requires_grad_(False)
        self.average, self.counts, self.temperature = None, np.zeros(4), 1.0
        self.hparams.beta = 1.0

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.hparams.beta + F.cross_entropy(self.backbone(batch["x"]), batch["y"])

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.average = self.average or Average(self)
        self.average.update()
        self.counts += np.bincount(batch["y"].cpu(), minlength=4)
        self.temperature *= np.exp(-0.1)
        self.hparams.beta *= 0.9
        for owner in self.borrowed():
            owner.updates = getattr(owner, "updates", 0) + 1
        if batch_idx == 1:
            os.environ["PHASE"] = "second"
            self.trainer.gradient_clip_val = 0.01
            self.trainer.optimizers[0].add_param_group({"params": self.backbone.requires_grad_().parameters()})

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.trainer.train_dataloader.collate_fn.strength *= 0.5

    def borrowed(self):
        return self.trainer, self.trainer.optimizers[0], self.optimizers(), self.head.weight

    def train_dataloader(self):
        return shuffled(Records(48, bad=[LATE], label=99), shuffle=False, collate_fn=Noisy())

    def val_dataloader(self):
        return shuffled(Records(8), shuffle=False, collate_fn=Noisy())

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", float(self.global_step), batch_size=8)  # so the first is the best

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], lr=0.1)


def results(device, **options):
    pl.seed_everything(0, verbose=False)
    model, teacher, best = Everything(), Teacher(), ModelCheckpoint(monitor="val_loss")
    callbacks = teacher, best, CudaSafeCallback(anchor_every=1, **options)
    run = trainer(device, *callbacks, enable_checkpointing=True, logger=CSVLogger("."), val_check_interval=2)
    os.environ["PHASE"] = "first"
    run.fit(model)
    return {
        "on objects of others": [vars(each)["updates"] for each in model.borrowed()],
        "the environment": os.environ["PHASE"],
        "collated": [each.collate_fn.calls for each in (run.train_dataloader, run.val_dataloaders)],
        "weights": [each.tolist() for each in model.parameters()],
        "average": [each.tolist() for each in model.average.shadow],
        "a copy from the start": teacher.first_head.weight.tolist(),
        "numpy": (model.counts.tolist(), model.temperature),
        "annealed": model.hparams.beta,
        "a secret": teacher.api_key,
        "best": Path(best.best_model_path).name,
    }


def test_a_recovered_job_ends_as_one_that_never_crashed(monkeypatch):
    monkeypatch.setenv("PHASE", "")
    expected = results("cpu", skip={"by_loader": {"train": [LATE]}})
    with pytest.raises(IndexError):
        results("cpu", recover=True)
    assert results("cpu", recover=True) == expected
    assert "resumes from the rescued state at global step 5" in Path("cudasafe/recovery.log").read_text()


@pytest.mark.parametrize(("due_in", "resumed_at"), [("the step before", 3), ("the fetch", 4)])
def test_a_snapshot_that_falls_due_by_the_clock_has_the_states_from_before_its_fetch(monkeypatch, due_in, resumed_at):
    now = [0.0]
    for module in (indices, recent, schedule):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))

    class Draws(Noisy):
        def __call__(self, items):
            now[0] += 1e6 * (due_in == "the fetch" and self.calls == 3)
            batch = super().__call__(items)
            return batch | {"x": batch["x"] + torch.rand(())}

    class Waits(Model):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            now[0] += 1e6 * (due_in == "the step before" and batch_idx == 2)

    def weights(**options):
        pl.seed_everything(0, verbose=False)
        model, data = Waits(), shuffled(Records(48, bad=[LATE], label=99), shuffle=False, collate_fn=Draws())
        trainer("cpu", CudaSafeCallback(**options)).fit(model, data)
        return [each.tolist() for each in model.parameters()]

    expected = weights(skip={"by_loader": {"train": [LATE]}})
    with pytest.raises(IndexError):
        weights(recover=True)
    assert weights(recover=True) == expected
    assert f"resumes from the rescued state at global step {resumed_at}" in Path("cudasafe/recovery.log").read_text()


@pytest.mark.parametrize("mode", ["max_size", "max_size_cycle"])
def test_a_job_is_resumed_after_the_shorter_of_two_loaders_has_run_out(mode):
    class Draws(Model):
        def training_step(self, batch, batch_idx):
            return sum(self.loss(each) for each in batch.values() if each) * torch.rand(())

    def weights(**options):
        pl.seed_everything(0, verbose=False)
        model = Draws()
        loaders = {"long": shuffled(Records(48, bad=[LATE], label=99), shuffle=False), "short": shuffled(Records(16))}
        trainer("cpu", CudaSafeCallback(anchor_every=1, **options)).fit(model, CombinedLoader(loaders, mode))
        return [each.tolist() for each in model.parameters()]

    expected = weights(skip={"by_loader": {"train batch['long']": [LATE]}})
    with pytest.raises(IndexError):
        weights(recover=True)
    assert weights(recover=True) == expected
    assert "resumes from the rescued state at global step 5" in Path("cudasafe/recovery.log").read_text()


class Pairs(Model):
    def training_step(self, batch, batch_idx):
        return self.first(batch["a"]["x"]).mean() + self.loss(batch["b"])

    def validation_step(self, batch, batch_idx):
        pass


def test_a_loader_that_serves_thrice_and_counts_from_the_end_is_recovered(said):
    def fit(**options):
        pl.seed_everything(0, verbose=False)
        data = shuffled(Records(48, bad=[LATE], label=99), shuffle=False, sampler=range(-48, 0))
        run = trainer("cpu", CudaSafeCallback(anchor_every=1, **options), val_check_interval=2, limit_val_batches=1)
        run.fit(model := Pairs(), {"a": data, "b": data}, data)
        return [each.tolist() for each in model.parameters()]

    with pytest.raises(IndexError):
        fit(recover=True)
    assert fit(recover=True) == fit(skip={"train batch['b']": [LATE]})
    assert "Restart 1 resumes from the rescued state at global step 5" in (text := "\n".join(said()))
    assert "other batches" not in text


def test_a_state_that_is_not_whole_is_not_used():
    class Switches(Model):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.activation = torch.relu if batch_idx < 2 else torch.tanh

    def fit():
        pl.seed_everything(0, verbose=False)
        data = shuffled(Records(48, bad=[LATE], label=99), shuffle=False)
        trainer("cpu", CudaSafeCallback(recover=True, anchor_every=1)).fit(Switches(), data)

    with pytest.raises(IndexError):
        fit()
    fit()
    log = Path("cudasafe/recovery.log").read_text()
    assert "the run had changed model.activation, which cannot be saved" in log
    assert "begins at the beginning" in log


class TestTheFirstRelease:
    """Its job has skipped record 21 and resumed once, and has then crashed again at record 45."""

    @pytest.fixture(autouse=True)
    def copy(self):
        shutil.copytree(TESTS / "fixtures" / "recovery-ff24aaf", "cudasafe")

    def fit(self, **options):
        pl.seed_everything(0, verbose=False)
        model = Counting()
        trainer("cpu", CudaSafeCallback(**options)).fit(model, counted_records())
        return model.seen, model.head.weight.tolist()

    def test_its_job_goes_on_only_when_it_is_named(self, said, monkeypatch):
        (name,) = (folder.name for folder in Path("cudasafe/.recovery").iterdir())
        with pytest.raises(IndexError):
            self.fit(recover=True, diagnose=False)
        assert any(f"CUDASAFE_RESUME={name}" in line for line in said())
        monkeypatch.setenv("CUDASAFE_RESUME", name)
        assert self.fit(recover=True)[0] == 6
        log = Path("cudasafe/recovery.log").read_text()
        assert "Restart 2 resumes from the rescued state at global step 5, with 2 records (train: 21, 45)" in log

    def test_its_checkpoint_resumes_with_the_modules_own_state(self):
        (checkpoint,) = Path("cudasafe/.recovery").glob("*/resume.ckpt")
        model = Counting()
        run = trainer("cpu", CudaSafeCallback(), max_steps=3)
        run.fit(model, shuffled(Records(48), shuffle=False), ckpt_path=checkpoint)
        assert (model.seen, model.rest.history) == (3, [0, 1, 2])
