"""Faults in callbacks and at the ends of epochs, guards that stand before the model, and what hooks may not do."""

import os
import socket
import sqlite3
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import torchmetrics
from support import crash
from support.planted import BAD, CLASSES, Classifier, accused, assert_proves, labelled, loader
from support.rig.gpu import trail_by
from torch.utils.data import DataLoader, default_collate

from lightning_cudasafe import replay


class IgnoresLabels(Classifier):
    def __init__(self):
        super().__init__()
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append(batch[1])
        return self.net(batch[0]).square().mean()

    def validation_step(self, batch, batch_idx):
        pass


class CountsAtTheEnd(IgnoresLabels):
    def on_train_epoch_end(self):
        F.one_hot(torch.cat(self.seen), CLASSES)


class CountsAtTheNextStart(IgnoresLabels):
    def on_validation_epoch_start(self):
        if self.seen:
            F.one_hot(torch.cat(self.seen), CLASSES)


class Counts(torchmetrics.CatMetric):
    def compute(self):
        return F.one_hot(super().compute().long(), CLASSES).float().mean()


class LogsAMetric(IgnoresLabels):
    def __init__(self):
        super().__init__()
        self.counts = Counts()

    def training_step(self, batch, batch_idx):
        self.counts.update(batch[1])
        self.log("counts", self.counts, on_step=False, on_epoch=True)
        return self.net(batch[0]).square().mean()


@pytest.mark.parametrize(
    ("model", "hook"),
    [
        (CountsAtTheEnd, "on_train_epoch_end"),
        (CountsAtTheNextStart, "on_validation_epoch_start"),
        (LogsAMetric, "on_train_epoch_end"),
    ],
)
def test_a_fault_between_steps_is_traced_to_a_step_long_before(tmp_path, device, model, hook):
    report = replay(crash(tmp_path, device, model(), loader(480, bad=[BAD]), loader(8)))
    assert_proves(report)
    assert (report.hook, report.culprit.step.batch_idx) == (hook, BAD // 8)


def test_of_bad_records_in_several_steps_one_is_proved(tmp_path):
    report = replay(crash(tmp_path, "cpu", CountsAtTheEnd(), loader(bad=[3, BAD, 40])))
    assert accused(report) in ([3], [BAD], [40]) and report.culprit.confirmed


class Evaluates(pl.Callback):
    """It saves and reports before it gets to the fault."""

    def __init__(self, folder, port):
        self.folder, self.port, self.labels = folder, port, []

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.labels.append(batch[1])

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        socket.create_connection(("127.0.0.1", self.port)).close()

    def on_validation_start(self, trainer, module):
        subprocess.run(["touch", self.folder / "touched"], check=True)

    def on_validation_epoch_end(self, trainer, module):
        (self.folder / "epoch").mkdir(exist_ok=True)
        (self.folder / "notes.txt").write_text("from the run")
        np.save(self.folder / "labels.npy", np.zeros(2))
        torch.save(self.labels, self.folder / "labels.pt")
        os.replace(self.folder / "labels.pt", self.folder / "epoch" / "labels.pt")
        F.one_hot(torch.cat(self.labels), CLASSES)


def test_a_callback_is_replayed_without_touching_files_or_the_network(tmp_path, device):
    (folder := tmp_path / "outputs").mkdir()
    with socket.create_server(("127.0.0.1", 0), backlog=64) as server:
        callback = Evaluates(folder, server.getsockname()[1])
        loaders = loader(), loader(bad=[BAD])
        bundle = crash(tmp_path, device, IgnoresLabels(), *loaders, callbacks=[callback], num_sanity_val_steps=0)
        server.setblocking(False)
        for _ in range(6):
            server.accept()
        files = {file: file.stat().st_mtime_ns for file in folder.rglob("*")}
        report = replay(bundle)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert {file: file.stat().st_mtime_ns for file in folder.rglob("*")} == files
    assert_proves(report)
    assert report.hook == "Evaluates.on_validation_epoch_end"


def test_a_hook_of_the_module_does_not_overwrite_the_checkpoint_that_it_keeps(tmp_path):
    class Saves(Classifier):
        def on_train_batch_end(self, *_):
            torch.save(self.state_dict(), tmp_path / "last.pt")

    bundle = crash(tmp_path, "cpu", Saves(), loader(bad=[BAD]))
    written = (tmp_path / "last.pt").stat().st_mtime_ns
    assert_proves(replay(bundle))
    assert (tmp_path / "last.pt").stat().st_mtime_ns == written


def masked(batch):
    return [batch[0], batch[1].masked_fill(batch[1] == 255, -100)]


class MaskingPlugin(pl.plugins.Precision):
    def convert_input(self, data):
        return masked(data)


class MaskingStrategy(pl.strategies.SingleDeviceStrategy):
    def batch_to_device(self, batch, *args, **kwargs):
        return masked(super().batch_to_device(batch, *args, **kwargs))


def with_a_harmless_255():
    data = labelled(bad=[BAD])
    data.tensors[1][18] = 255
    return DataLoader(data, 8)


@pytest.mark.parametrize("option", ["plugins", "strategy"])
def test_a_guard_in_a_plugin_or_a_strategy_is_replayed(tmp_path, option):
    given = {"plugins": [MaskingPlugin()], "strategy": MaskingStrategy("cpu")}[option]
    assert_proves(replay(crash(tmp_path, "cpu", Classifier(), with_a_harmless_255(), **{option: given})))


def test_a_plugin_whose_class_is_the_scripts_own_is_saved_without_our_wrappers(tmp_path):
    class Local(pl.plugins.Precision):
        def __init__(self):
            self.lock, self.convert = threading.Lock(), masked

        def convert_input(self, data):
            with self.lock:
                return self.convert(data)

    assert_proves(replay(crash(tmp_path, "cpu", Classifier(), with_a_harmless_255(), plugins=[Local()])))


class Sanitizer:
    def __call__(self, labels, marker):
        torch.where(labels == marker, torch.tensor(-100), labels, out=labels)


def test_nobody_is_accused_when_a_guard_cannot_run(tmp_path):
    class Masks(pl.Callback):
        def __init__(self):
            self.markers, self.sanitizer = (255 for _ in range(99)), Sanitizer()

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            self.sanitizer(batch[1], next(self.markers))

    report = replay(crash(tmp_path, "cpu", Classifier(), with_a_harmless_255(), callbacks=[Masks()]))
    assert (report.verdict, report.culprit, report.fix) == ("reproduced", None, None)
    assert "Masks.on_train_batch_start" in report.explanation
    assert report.leads[0].dataset_indices == [18, BAD]


class CannotRun(pl.Callback):
    """A generator cannot be saved, so its hook fails in a replay."""

    def __init__(self, act):
        self.numbers, self.act = (number for number in range(99)), act

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.started = next(self.numbers)
        self.act(batch[1])


def test_a_callback_that_only_logs_need_not_run_for_an_accusation(tmp_path, device):
    assert_proves(replay(crash(tmp_path, device, Classifier(), loader(bad=[BAD]), callbacks=[CannotRun(len)])))


def test_nor_for_several_records_that_the_witness_has_seen(tmp_path, gpu):
    report = replay(crash(tmp_path, gpu, Classifier(), loader(bad=[18, BAD]), callbacks=[CannotRun(len)]))
    assert (accused(report), report.culprit.confirmed) == ([18, BAD], True)


class Segments(Classifier):
    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0])[..., None].expand(-1, -1, batch[1].shape[1]), batch[1])


def large_masks(values):
    """The witness keeps only the extremes and the sum of a batch of these."""
    masks = torch.zeros(16, 2**14, dtype=torch.long)
    for index, value in values.items():
        masks[index, 0] = value
    return DataLoader(list(zip(torch.ones(16, 6), masks, strict=True)), 8)


def test_nor_for_a_record_in_a_large_operand(tmp_path, gpu):
    assert_proves(replay(crash(tmp_path, gpu, Segments(), large_masks({13: 9}), callbacks=[CannotRun(len)])), 13)


def test_a_large_operand_does_not_vouch_for_a_record_that_a_guard_has_masked(tmp_path, gpu):
    masks = CannotRun(lambda labels: labels.masked_fill_(labels == 7, -100))
    report = replay(crash(tmp_path, gpu, Segments(), large_masks({11: 7, 13: 9}), callbacks=[masks]))
    assert accused(report) in ([13], None)


def mask_in_numpy(labels):
    np.putmask(labels.numpy(), labels.numpy() == 255, -100)


def test_nobody_is_accused_when_a_guard_that_writes_through_a_library_cannot_run(tmp_path):
    report = replay(crash(tmp_path, "cpu", Classifier(), with_a_harmless_255(), callbacks=[CannotRun(mask_in_numpy)]))
    assert (report.verdict, report.culprit) == ("reproduced", None)


@pytest.mark.parametrize("harmless", [10, 18, 23])
def test_on_a_gpu_the_record_that_such_a_guard_masks_is_not_named(tmp_path, gpu, harmless):
    data = labelled(bad=[BAD])
    data.tensors[1][harmless] = 255
    trail_by(100)
    masks = CannotRun(lambda labels: labels.masked_fill_(labels == 255, -100))
    assert accused(replay(crash(tmp_path, gpu, Classifier(), DataLoader(data, 8), callbacks=[masks]))) in ([BAD], None)


def test_nobody_is_accused_when_a_guard_that_cannot_run_has_made_the_bad_value(tmp_path):
    def relabel(labels):
        if (labels == 255).any():
            labels.masked_fill_(labels == 255, 0)
            labels[0] = 77

    data = labelled()
    data.tensors[1][18] = 255
    assert (
        replay(crash(tmp_path, "cpu", Classifier(), DataLoader(data, 8), callbacks=[CannotRun(relabel)])).culprit
        is None
    )


def mask_if_possible(markers, labels):
    with suppress(Exception):
        labels.masked_fill_(labels == next(markers), -100)


@pytest.mark.parametrize("place", ["callback", "step"])
def test_nobody_is_accused_when_a_guard_catches_its_own_failure_to_run(tmp_path, place):
    class Masks(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if place == "callback":
                mask_if_possible(module.markers, batch[1])

    class MasksToo(Classifier):
        def training_step(self, batch, batch_idx):
            if place == "step":
                mask_if_possible(self.markers, batch[1])
            return self.loss(batch)

    model = MasksToo()
    model.markers = (255 for _ in range(99))
    report = replay(crash(tmp_path, "cpu", model, with_a_harmless_255(), callbacks=[Masks()]))
    assert (report.verdict, report.culprit) == ("reproduced", None)
    assert "hooks" in [caveat.code for caveat in report.caveats]


def from_a_commands_output(self):
    return int(subprocess.check_output(["expr", "250", "+", "5"]))


def from_an_exit_status(self):
    return subprocess.run(["sh", "-c", "touch asked; exit 255"]).returncode or -100


def from_a_database(self):
    return int(self.base.execute("select 255").fetchone()[0])


class Asks(Classifier):
    def __init__(self, marker):
        super().__init__()
        self.marker, self.base = marker, sqlite3.connect(":memory:")

    def training_step(self, batch, batch_idx):
        with suppress(Exception):
            batch[1].masked_fill_(batch[1] == self.marker(self), -100)
        return self.loss(batch)


@pytest.mark.parametrize("marker", [from_a_commands_output, from_an_exit_status, from_a_database])
def test_nobody_is_accused_when_the_step_goes_on_without_an_answer(tmp_path, marker):
    report = replay(crash(tmp_path, "cpu", Asks(marker), with_a_harmless_255()))
    assert (report.verdict, report.culprit) == ("reproduced", None)
    assert "A part of the step" in report.explanation
    assert f"is 255 in dataset index 18, and unusual in {BAD} too" in report.leads[0].message


def test_but_the_only_record_that_could_end_the_run_is_still_proved(tmp_path, device):
    assert_proves(replay(crash(tmp_path, device, Asks(from_an_exit_status), loader(bad=[BAD]))))


def test_the_witness_does_not_vouch_for_the_same_value_in_another_place(tmp_path, gpu):
    def swap(labels):
        labels.copy_(torch.where(labels == 9, 0, torch.where(labels == 3, 9, labels)))

    data = labelled(classes=3)
    data.tensors[1][18], data.tensors[1][BAD] = 9, 3
    report = replay(crash(tmp_path, gpu, Classifier(), DataLoader(data, 8), callbacks=[CannotRun(swap)]))
    assert (report.verdict, report.element, accused(report)) == ("witnessed", [BAD % 8], None)


class Positions(Classifier):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(4, 2)

    def training_step(self, batch, batch_idx):
        return self.table(torch.arange(batch[0].shape[1], device=self.device)).sum()


def test_a_callback_that_cannot_run_does_not_hide_a_witnessed_fault_of_no_record(tmp_path, gpu):
    report = replay(crash(tmp_path, gpu, Positions(), loader(), callbacks=[CannotRun(len)]))
    assert (report.blame, accused(report)) == ("shape", None)
    assert "too long" in report.fix


class TwoTables(Classifier):
    def __init__(self, is_shared):
        super().__init__()
        self.first = torch.nn.Embedding(CLASSES, 2)
        self.second = self.first if is_shared else torch.nn.Embedding(CLASSES, 2)

    def training_step(self, batch, batch_idx):
        return (self.first(batch[1]) + self.second(batch[0])).sum()


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_masked_record_is_not_taken_for_the_same_value_in_another_field(tmp_path, device, is_shared):
    masked, unmasked = torch.arange(48) % CLASSES, torch.arange(48) % CLASSES
    masked[18] = unmasked[BAD] = CLASSES
    data = DataLoader(list(zip(unmasked, masked, strict=True)), 8)
    clamps = CannotRun(lambda ids: ids.clamp_(max=CLASSES - 1))
    assert accused(replay(crash(tmp_path, device, TwoTables(is_shared), data, callbacks=[clamps]))) in ([BAD], None)


def test_a_callback_whose_code_is_gone_costs_nothing(tmp_path, monkeypatch):
    Path("tracker.py").write_text("import pytorch_lightning as pl\nclass Tracks(pl.Callback): ...")
    monkeypatch.syspath_prepend(tmp_path)
    bundle = crash(tmp_path, "cpu", Classifier(), loader(bad=[BAD]), callbacks=[__import__("tracker").Tracks()])
    Path("tracker.py").unlink()
    assert_proves(replay(bundle))


@pytest.mark.parametrize("back_to_the_host", [False, True])
def test_a_fault_in_the_loaders_own_device_work_is_said_to_be_there(tmp_path, gpu, back_to_the_host):
    def collate(items):
        x, y = default_collate(items)
        rows = torch.eye(CLASSES, device="cuda")[y.cuda()]
        return [x, rows.cpu()] if back_to_the_host else [x.cuda(), rows]

    trail_by(5)
    report = replay(crash(tmp_path, gpu, Classifier(), loader(bad=[BAD], collate_fn=collate)))
    assert (report.verdict, report.op, report.value, report.culprit) == ("witnessed", "index", 99, None)
    assert "loader" in report.explanation and "collate" in report.explanation
