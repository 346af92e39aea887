"""`recover=True`: what the next start of a job does. On the CPU, one process can play every start."""

import itertools
import logging
import os
import shutil
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from support import trainer
from support.recovery_cases import Model, Poisonable, Records, same_weights, shuffled
from torch.utils.data import Dataset

from lightning_cudasafe import CudaSafeCallback
from lightning_cudasafe._loops.lightning import recovery

LATE = 8 * 18 + 3  # in step 18 of a loader that does not shuffle


STARTS = []  # the global step at which each start began to train, or None


class Witness(pl.Callback):
    """Notes where a start begins, and is preempted at the step that the file `preempt` names."""

    def on_train_start(self, trainer, module):
        STARTS[-1] = trainer.global_step

    def on_train_batch_start(self, trainer, *_):
        if Path("preempt").exists() and trainer.global_step == int(Path("preempt").read_text()):
            Path("preempt").unlink()
            raise OSError


def start(*callbacks, model=Model, data=None, seed=0, ckpt_path=None, capture=None, sampler=None, **options):
    """The global step at which it began, and its weights."""
    pl.seed_everything(seed, verbose=False)
    STARTS.append(None)
    module = model()
    ours = CudaSafeCallback(**{"recover": True, "anchor_every": 10} | (capture or {}))
    run = trainer("cpu", ours, Witness(), *callbacks, **options)
    run.fit(module, shuffled(Records(**data or {"bad": [LATE]}), shuffle=False, sampler=sampler), ckpt_path=ckpt_path)
    return STARTS[-1], module.state_dict()


def is_preempted(*callbacks, at, **options):
    Path("preempt").write_text(str(at))
    with pytest.raises(OSError):
        start(*callbacks, **options)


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
    others = {
        "the model's hparams.lr": {"model": lambda: Model(lr=0.02)},
        "the model's layers": {"model": lambda: Model(32)},
        "the initial weights": {"seed": 1},
        "the Trainer's max_epochs": {"max_epochs": 2},
        "the train loader or its data": {"data": {"bad": [LATE], "seed": 5}},
    }
    for number, (difference, other) in enumerate(others.items()):
        shutil.copytree("cudasafe", folder := f"copy{number}")
        assert isinstance(crashes(capture={"diagnose": False, "dirpath": folder}, **other), IndexError)
        assert STARTS[-1] == 0
        assert difference in next(line for line in said() if "starts anew" in line)
    sys.argv[2] = "b.ckpt"
    assert isinstance(crashes(capture={"diagnose": False}), IndexError)
    assert STARTS[-1] == 0
    sys.argv[2] = "a.ckpt"
    for readings in Path("cudasafe").glob("*/readings.json"):  # An abort leaves none, and data in memory needs none.
        readings.unlink()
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
    log = Path("cudasafe/recovery.log").read_text()
    assert "could not be rescued" in log
    assert "with 18 steps repeated" in log


def test_a_job_that_is_preempted_after_its_recovery_goes_on_from_its_own_checkpoint():
    def saving():
        return ModelCheckpoint("mine", "{step}", every_n_train_steps=20)

    crashes(saving(), enable_checkpointing=True)
    is_preempted(saving(), at=22, enable_checkpointing=True)
    assert start(saving(), enable_checkpointing=True)[0] == 20
    assert "with at least 8 steps repeated" in Path("cudasafe/recovery.log").read_text()


def test_an_earlier_checkpoint_loses_and_so_does_one_from_after_the_culprit():
    def options(path=None):
        return {"model": Poisonable, "data": {"silent": [8 * 11]}, "enable_checkpointing": True, "ckpt_path": path}

    def saving():
        return ModelCheckpoint("mine", "{step}", every_n_train_steps=1, save_top_k=-1)

    crashes(saving(), **options())
    is_preempted(at=11, **options("mine/step=4.ckpt"))
    assert STARTS[-1] == 10
    step, weights = start(saving(), **options("mine/step=13.ckpt"))
    assert step == 10
    assert all(each.isfinite().all() for each in weights.values())


def test_a_fault_that_is_no_records_stops_each_later_start_with_the_report():
    class Outgrows(Model):
        def loss(self, batch):
            return super().loss(batch) + torch.zeros(8)[batch["index"].new_tensor([self.global_step])].sum()

    crashes(model=Outgrows, data={"bad": []})
    for _ in range(2):
        error = crashes(model=Outgrows, data={"bad": []})
        assert ("does not go on after its crash" in str(error), STARTS[-1]) == (True, None)
        assert "index out of range" in error.__notes__[0]
    assert "Skipping" not in Path("cudasafe/recovery.log").read_text()


def test_a_record_that_is_accused_but_not_confirmed_is_not_skipped():
    crashes()
    (file,) = Path("cudasafe").glob("*/report.json")
    file.write_text(file.read_text().replace('"confirmed": true', '"confirmed": null'))
    assert "the accusation is not confirmed" in str(crashes())


def test_a_job_stops_at_its_limit_of_skipped_records_and_goes_on_when_that_is_raised():
    data = {"size": 48, "bad": [9, 41], "label": 99}
    crashes(data=data, capture={"max_skipped": 1})
    error = crashes(data=data, capture={"max_skipped": 1})
    assert ("max_skipped" in str(error), STARTS[-1]) == (True, None)
    assert not list(Path("cudasafe").glob("skipped-*.json"))
    assert isinstance(crashes(data=data, capture={"max_skipped": 2}), IndexError)
    start(data=data, capture={"max_skipped": 2})
    assert "2 records (train: 9, 41) skipped" in Path("cudasafe/recovery.log").read_text()


def test_a_healthy_job_leaves_the_folder_that_the_user_made():
    Path("run").mkdir()
    start(data={"size": 16}, capture={"dirpath": "run"})
    assert list(Path("run").iterdir()) == []


def test_a_checkpoint_of_another_run_is_not_passed_over_for_this_jobs_state():
    def saving(folder):
        return [ModelCheckpoint(folder, "{step}", every_n_train_steps=4)]

    for seed, folder in enumerate("ab"):
        start(*saving(folder), seed=seed, enable_checkpointing=True, max_steps=4, capture={"recover": False})
    crashes(ckpt_path="a/step=4.ckpt", capture={"diagnose": False})
    crashes(ckpt_path="b/step=4.ckpt", capture={"diagnose": False})
    assert STARTS[-1] == 4


class Named(Model):
    """As many do, it has a name and a time that are others at each start."""

    def __init__(self):
        super().__init__()
        self.run_name, self.began = uuid.uuid4().hex, time.time()
        self.config = {"weight": float(os.environ.get("WEIGHT", 1)), "seed": len(STARTS)}


@pytest.mark.parametrize(
    ("first", "second", "step"),
    [
        ({"SLURM_JOB_ID": "7"}, {"SLURM_RESTART_COUNT": "1"}, 10),
        ({"SLURM_JOB_ID": "7"}, {"SLURM_RESTART_COUNT": "1", "WEIGHT": "2"}, 0),  # the first run of a requeued sweep
        ({"SLURM_JOB_ID": "7"}, {}, 0),  # the next run of a batch script's sweep
        ({"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "8", "SLURM_RESTART_COUNT": "1"}, 0),
    ],
)
def test_only_a_launchers_restart_goes_on_with_settings_that_differ(first, second, step, monkeypatch):
    for variables in (first, second):
        monkeypatch.setattr(recovery, "_fits", itertools.count())  # each start has a process of its own
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with suppress(IndexError):
            start(model=Named, seed=len(STARTS), capture={"diagnose": False})
    assert STARTS[-1] == step


class Files(Dataset):
    """It holds only its folder's name, so nothing in it shows that a record has been corrected."""

    def __init__(self, folder):
        self.folder, self.rng = folder, np.random.default_rng(0)

    def __len__(self):
        return 48

    def __getitem__(self, index):
        noise = torch.randn(6) + self.rng.random()
        return {"x": noise, "y": int(Path(self.folder, str(index)).read_text())}


class Loads(Model):
    def train_dataloader(self):
        return shuffled(Files(Path("data.txt").read_text()), shuffle=False)


def test_data_that_a_hook_loads_from_files_is_compared_too(said):
    def fit(folder):
        Path("data.txt").write_text(folder)
        pl.seed_everything(0, verbose=False)
        STARTS.append(None)
        with suppress(IndexError):
            trainer("cpu", CudaSafeCallback(recover=True, anchor_every=1), Witness()).fit(Loads())
        return STARTS[-1], "\n".join(said())

    for folder in ("ours", "theirs"):
        Path(folder).mkdir()
        for index in range(48):
            Path(folder, str(index)).write_text("99" if (folder, index) == ("ours", 29) else str(index % 4))
    fit("ours")
    step, text = fit("theirs")
    assert (step, "the data of train" in text) == (0, True)
    Path("ours/29").write_text("1")
    step, text = fit("ours")
    assert (step, "it differs in dataset index 29 of train." in text) == (0, True)
    Path("ours/29").write_text("99")
    (readings,) = Path("cudasafe").glob("*/readings.json")
    saved = readings.read_bytes()
    readings.unlink()  # as after an abort
    Path("ours/29").write_text("1")
    step, text = fit("ours")
    assert (step, "cannot be compared: the records of train may come from files, and were not read" in text) == (
        0,
        True,
    )
    readings.write_bytes(saved)
    Path("ours/29").write_text("99")
    Path("ours/0").unlink()
    with pytest.raises(FileNotFoundError):
        fit("ours")
    assert (STARTS[-1], any("cannot be read now" in line for line in said())) == (0, True)
    Path("ours/0").write_text("0")
    assert fit("ours")[0] == 3
