"""`recover=True`: what the next start of a job does. On the CPU, one process can play every start."""

import logging
import shutil
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from support import trainer
from support.recovery_cases import Model, Poisonable, Records, same_weights, shuffled

from lightning_cudasafe import CudaSafeCallback

LATE = 8 * 18 + 3  # in step 18 of a loader that does not shuffle


class First(pl.Callback):
    step = None

    def on_train_batch_start(self, trainer, *_):
        self.step = trainer.global_step if self.step is None else self.step


def start(*callbacks, model=Model, data=None, seed=0, ckpt_path=None, capture=None, sampler=None, **options):
    """The global step at which it began, and its weights."""
    pl.seed_everything(seed, verbose=False)
    module, first = model(), First()
    ours = CudaSafeCallback(**{"recover": True, "anchor_every": 10} | (capture or {}))
    run = trainer("cpu", ours, first, *callbacks, **options)
    run.fit(module, shuffled(Records(**data or {"bad": [LATE]}), shuffle=False, sampler=sampler), ckpt_path=ckpt_path)
    return first.step, module.state_dict()


def crashes(*callbacks, **options):
    with pytest.raises((IndexError, RuntimeError)) as caught:
        start(*callbacks, **options)
    return caught.value


def test_the_next_start_resumes_and_says_so_everywhere_and_the_one_after_the_end_does_not(said, caplog):
    crashes()
    said()
    with caplog.at_level(logging.WARNING, "lightning_cudasafe"):
        step, weights = start(logger=CSVLogger("logs"))
    assert step == 10
    (logged,) = Path("logs").rglob("cudasafe_recovery.txt")
    for text in ("\n".join(said()), caplog.text, Path("cudasafe/recovery.log").read_text(), logged.read_text()):
        assert f"Skipping dataset index {LATE} of train" in text
        assert "Restart 1 resumes from the rescued state at global step 10" in text
    assert "Summary: the job has finished after 1 restart, with 8 steps repeated" in caplog.text

    (listing,) = Path("cudasafe").glob("skipped-*.json")
    assert str(listing) in caplog.text
    for _ in range(2):
        step, again = start(capture={"skip": listing})
        assert step == 0
        assert same_weights(weights, again)
        shutil.rmtree("cudasafe/.recovery", ignore_errors=True)


def test_another_experiment_is_not_resumed(said):
    sys.argv = ["train.py", "--pretrained", "a.ckpt"]
    crashes(capture={"diagnose": False})
    others = [{"model": lambda: Model(lr=0.02)}, {"model": lambda: Model(32)}, {"seed": 1}, {"max_epochs": 2}]
    for other in [*others, {"data": {"bad": [LATE], "seed": 5}}, {"data": {"bad": [LATE], "size": 200}}]:
        assert isinstance(crashes(first := First(), capture={"diagnose": False}, **other), IndexError)
        assert first.step == 0
    assert any("of other experiments" in line for line in said())
    sys.argv[2] = "b.ckpt"
    assert isinstance(crashes(first := First(), capture={"diagnose": False}), IndexError)
    assert first.step == 0
    sys.argv[2:] = ["a.ckpt", "--resume", "last.ckpt"]
    assert start()[0] == 10


def test_a_later_checkpoint_of_the_users_wins_and_none_is_touched():
    def saving():
        return ModelCheckpoint("mine", "{step}", every_n_train_steps=5, save_top_k=-1)

    crashes(saving(), enable_checkpointing=True)
    before = {file: file.read_bytes() for file in Path("mine").iterdir()}
    assert start(saving(), enable_checkpointing=True, ckpt_path="mine/step=15.ckpt")[0] == 15
    assert {file: file.read_bytes() for file in before} == before


def test_the_checkpoint_that_the_script_resumes_from_is_not_deleted():
    def options():
        saving = ModelCheckpoint("mine", "{step}", every_n_train_steps=4)
        return [saving], {"enable_checkpointing": True}

    start(*options()[0], **options()[1], max_steps=4, capture={"recover": False})
    crashes(*options()[0], **options()[1], ckpt_path="mine/step=4.ckpt")
    assert start(*options()[0], **options()[1], ckpt_path="mine/step=4.ckpt")[0] > 4
    assert Path("mine/step=4.ckpt").exists()


def test_a_strategy_that_loads_after_its_setup_has_the_same_choice():
    class LoadsLate(pl.strategies.SingleDeviceStrategy):
        restore_checkpoint_after_setup = True

    def options():
        return {"enable_checkpointing": True, "strategy": LoadsLate()}

    crashes(ModelCheckpoint("mine", "{step}", every_n_train_steps=5, save_top_k=-1), **options())
    shutil.copytree("cudasafe", "again")
    assert start(**options(), ckpt_path="mine/step=15.ckpt")[0] == 15
    assert start(**options(), ckpt_path="mine/step=5.ckpt", capture={"dirpath": "again"})[0] == 10


def test_one_fold_is_not_resumed_from_anothers_crash():
    crashes(sampler=range(32, 192))
    assert start(sampler=[*range(32), *range(160, 192)])[0] == 0
    assert start(sampler=range(32, 192))[0] == 10


def test_a_job_whose_data_changes_each_epoch_finishes(said):
    class Reloads(Model):
        def train_dataloader(self):
            return shuffled(Records(bad=[LATE]) if self.current_epoch == 0 else Records(160, seed=1), shuffle=False)

    def fit():
        pl.seed_everything(0, verbose=False)
        run = trainer("cpu", CudaSafeCallback(recover=True), max_epochs=2, reload_dataloaders_every_n_epochs=1)
        run.fit(Reloads())
        return run.global_step

    with pytest.raises(IndexError):
        fit()
    assert fit() == 24 + 20
    assert any("cannot be skipped" in line for line in said())


def test_with_no_state_to_rescue_the_record_is_skipped_from_the_beginning():
    with pytest.warns(UserWarning, match="weights"):
        crashes(model=lambda: Model(2**16), capture={"memory_budget": 2**21})
    with pytest.warns(UserWarning, match="weights"):
        assert start(model=lambda: Model(2**16), capture={"memory_budget": 2**21})[0] == 0
    assert "could not be rescued" in Path("cudasafe/recovery.log").read_text()


def test_a_job_that_is_preempted_after_its_recovery_goes_on_from_its_own_checkpoint():
    class Preempted(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 22:
                raise OSError

    def saving():
        return ModelCheckpoint("mine", "{step}", every_n_train_steps=20)

    crashes(saving(), enable_checkpointing=True)
    with pytest.raises(OSError):
        start(saving(), Preempted(), enable_checkpointing=True)
    assert start(saving(), enable_checkpointing=True)[0] == 20


def test_an_earlier_checkpoint_loses_and_so_does_one_from_after_the_culprit():
    def options(path=None):
        return {"model": Poisonable, "data": {"silent": [8 * 11]}, "enable_checkpointing": True, "ckpt_path": path}

    def saving():
        return ModelCheckpoint("mine", "{step}", every_n_train_steps=1, save_top_k=-1)

    class Preempted(pl.Callback):
        def on_train_batch_end(self, *_):
            raise OSError

    crashes(saving(), **options())
    with pytest.raises(OSError):
        start(first := First(), Preempted(), **options("mine/step=4.ckpt"))
    assert first.step == 10
    step, weights = start(saving(), **options("mine/step=13.ckpt"))
    assert step == 10
    assert all(each.isfinite().all() for each in weights.values())


def test_a_fault_that_is_no_records_stops_each_later_start_with_the_report():
    class Outgrows(Model):
        def loss(self, batch):
            return super().loss(batch) + torch.zeros(8)[batch["index"].new_tensor([self.global_step])].sum()

    crashes(model=Outgrows, data={"bad": []})
    for _ in range(2):
        error = crashes(first := First(), model=Outgrows, data={"bad": []})
        assert ("does not go on after its crash" in str(error), first.step) == (True, None)
        assert "index out of range" in error.__notes__[0]
    assert "Skipping" not in Path("cudasafe/recovery.log").read_text()


def test_a_record_that_is_accused_but_not_confirmed_is_not_skipped():
    crashes()
    (file,) = Path("cudasafe").glob("*/report.json")
    file.write_text(file.read_text().replace('"confirmed": true', '"confirmed": null'))
    assert "the accusation is not confirmed" in str(crashes())


def test_no_more_than_a_quarter_of_a_dataset_is_skipped():
    data = {"size": 24, "bad": [8, 10, 12, 16, 18, 20, 22], "label": 99}  # so many 4s would be a class
    errors = [crashes(data=data) for _ in range(3)]
    assert "the limit of one skipped record in 4" in str(errors[-1])
