"""A crash that can be explained is explained, and one that cannot be saved is announced."""

import os
import queue
import re
import shutil
import tempfile
import threading
import time
from pathlib import Path

import fsspec
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from support import JOBS, crash, run, trainer
from support.markers import marker_for_trials
from support.planted import BAD, BAD_LABEL, CLASSES, Classifier, accused, assert_proves, bundles, labelled, loader
from support.rig.gpu import trail_by
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_cudasafe import BundleError, CudaSafeCallback, load_bundle, replay


class LogsAMetric(Classifier):
    def __init__(self):
        super().__init__()
        self.train_loss, self.val_loss = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()

    def step(self, batch, name):
        loss, metric = self.loss(batch), getattr(self, name)
        metric(loss)
        self.log(name, metric, on_step=False, on_epoch=True)
        return loss

    def training_step(self, batch, batch_idx):
        return self.step(batch, "train_loss")

    def validation_step(self, batch, batch_idx):
        return self.step(batch, "val_loss")


def test_a_module_that_logs_a_metric_object_is_diagnosed(tmp_path, device):
    assert_proves(replay(crash(tmp_path, device, LogsAMetric(), loader(bad=[BAD]), loader(16))))


class LogsACollection(Classifier):
    def __init__(self):
        super().__init__()
        self.metrics = torchmetrics.MetricCollection({"acc": torchmetrics.Accuracy("multiclass", num_classes=CLASSES)})

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.metrics(self.net(batch[0]), batch[1])
        self.log_dict(self.metrics)
        return loss


def test_a_module_that_logs_a_metric_collection_is_diagnosed(tmp_path, device):
    """The run is long enough for the model to be saved again, after it has logged."""
    bundle = crash(tmp_path, device, LogsACollection(), loader(800, bad=[781]), capture={"anchor_every": 10})
    assert_proves(replay(bundle), 781)


class KeepsItsOptimizer(Classifier):
    def on_train_start(self):
        self.optimizer = self.optimizers()


class Holds(Classifier):
    def __init__(self, unused):
        super().__init__()
        self.unused = unused


class UsesFlexAttention(Classifier):
    def training_step(self, batch, batch_idx):
        from torch.nn.attention.flex_attention import flex_attention

        x = batch[0][:, None, None]
        return self.loss([flex_attention(x, x, x)[:, 0, 0], batch[1]])


MODULES = {
    "keeps_its_optimizer": KeepsItsOptimizer,
    "holds_a_queue": lambda: Holds(queue.Queue()),
    "holds_an_event": lambda: Holds(threading.Event()),
    "uses_flex_attention": UsesFlexAttention,
}


@pytest.mark.parametrize("case", MODULES)
def test_a_bad_label_is_diagnosed_whatever_else_the_module_does(tmp_path, case):
    assert_proves(replay(crash(tmp_path, "cpu", MODULES[case](), loader(bad=[BAD]))))


class KeepsAStream(Classifier):
    def __init__(self):
        super().__init__()
        self.side = torch.Stream("cuda")

    def training_step(self, batch, batch_idx):
        self.side.synchronize()
        return self.loss(batch)


def test_a_module_that_keeps_a_stream_is_diagnosed(tmp_path, gpu):
    assert_proves(replay(crash(tmp_path, gpu, KeepsAStream(), loader(bad=[BAD]))))


class Configured(Classifier):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def training_step(self, batch, batch_idx):
        return self.config.scale * self.loss(batch)


def test_a_config_that_uses_the_scripts_own_resolver_is_diagnosed(tmp_path, request):
    conf = pytest.importorskip("omegaconf").OmegaConf
    conf.register_new_resolver("divide", lambda a, b: a / b)
    request.addfinalizer(lambda: conf.clear_resolver("divide"))
    model = Configured(conf.create({"batch_size": 8, "scale": "${divide:1,${batch_size}}"}))
    assert_proves(replay(crash(tmp_path, "cpu", model, loader(bad=[BAD]))))


class NeedsTheDevice(Classifier):
    """A lookup, then a kernel with no CPU path. While the crashed run lives, the device has no room for a replay."""

    def __init__(self):
        super().__init__()
        self.table, self.process = nn.Embedding(CLASSES, 6), os.getpid()

    def training_step(self, batch, batch_idx):
        if os.getpid() != self.process and not batch[1].is_cpu:
            raise torch.OutOfMemoryError("CUDA out of memory")
        hidden = self.table(batch[1])
        if hidden.is_cpu:
            raise NotImplementedError("Could not run 'flash_attn::forward' with arguments from the 'CPU' backend")
        return self.net(hidden).square().mean()


@pytest.mark.parametrize("lag", [0, 40], ids=["one_suspect", "several_suspects"])
def test_a_bad_id_is_named_though_a_later_kernel_has_no_cpu_path(tmp_path, gpu, lag):
    trail_by(lag)
    report = replay(crash(tmp_path, gpu, NeedsTheDevice(), loader(bad=[BAD], batch_size=4)))
    assert accused(report) == [BAD]
    assert (report.module, report.value) == ("table", BAD_LABEL)


def test_a_fault_of_rank_one_alone_is_reproduced():
    done = run(JOBS, "offset_by_rank")
    found = bundles("cudasafe")
    assert len(found) == 1, done.stderr
    report = replay(found[0])
    assert (report.verdict, report.rule) == ("reproduced", "label_out_of_range")
    assert report.step.rank == 1
    assert accused(report) is None


def test_a_later_diagnosis_replaces_a_replay_that_could_not_run(tmp_path):
    bundle = crash(tmp_path, "cpu", Classifier(), loader(bad=[BAD]))
    assert replay(bundle, time_limit=1e-9).verdict == "replay_failed"
    assert_proves(replay(bundle))
    assert_proves(load_bundle(bundle).report)


class StallsOnceItHasFailed(Classifier):
    """As for a large model, a replay has time to run the failing step, but no step after that."""

    def __init__(self):
        super().__init__()
        self.process, self.marker = os.getpid(), marker_for_trials("has-failed")

    def training_step(self, batch, batch_idx):
        if os.path.exists(self.marker):
            time.sleep(200)
        if os.getpid() != self.process and BAD_LABEL in batch[1]:
            Path(self.marker).touch()
        return self.loss(batch)


def test_past_the_time_limit_the_report_holds_what_was_found(tmp_path):
    report = replay(crash(tmp_path, "cpu", StallsOnceItHasFailed(), loader(bad=[BAD])), time_limit=15)
    assert Path("has-failed").exists(), "the replay did not reach the failing step in time"
    assert accused(report) is None  # the value could not be traced in time
    assert (report.rule, report.value) == ("label_out_of_range", BAD_LABEL)


class StallsWhenCured(Classifier):
    """A replay has time for everything but the proof."""

    def training_step(self, batch, batch_idx):
        if batch_idx == BAD // 8 and BAD_LABEL not in batch[1]:
            time.sleep(200)
        return self.loss(batch)


def test_a_report_that_the_time_limit_cut_short_says_so(tmp_path):
    report = replay(crash(tmp_path, "cpu", StallsWhenCured(), loader(bad=[BAD])), time_limit=15)
    assert (accused(report), report.culprit.confirmed) == ([BAD], None)
    assert re.search(r"time[\s_-]+limit", str(report).replace(str(tmp_path), "")), report.explanation


def test_shape_errors_in_development_do_not_crowd_out_a_device_assert(gpu):
    """Ten of them, which is the default `max_bundles`."""
    for _ in range(10):
        model = Classifier()
        model.net = nn.Linear(5, CLASSES)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            trainer("cpu", CudaSafeCallback(diagnose=False)).fit(model, loader())
    done = run(JOBS, "bad_label", gpu)
    assert "device-side assert" in done.stderr
    said = [line for line in done.stderr.splitlines() if line.startswith("cudasafe")]
    assert re.search(rf"index\s+{BAD}\b", done.stderr), said


def test_a_url_as_dirpath_gets_the_bundle_and_is_never_made_a_local_folder(tmp_path):
    url = f"memory://bucket/{tmp_path.name}"
    with pytest.raises(IndexError):
        trainer("cpu", CudaSafeCallback(url)).fit(Classifier(), loader(bad=[BAD]))
    assert not (tmp_path / "memory:").exists()
    fsspec.filesystem("memory").get(url, "downloaded", recursive=True)
    (bundle,) = bundles("downloaded")
    assert_proves(load_bundle(bundle).report)
    assert_proves(replay(bundle))
    with pytest.raises(BundleError, match="Download"):
        replay(f"{url}/{bundle.name}")
    with pytest.raises(ValueError, match="dirpath"):
        CudaSafeCallback("nowhere://bucket")


class Unpicklable:
    def __reduce_ex__(self, protocol):
        raise KeyError("cannot be pickled")


def test_an_earlier_warning_does_not_silence_the_one_that_recording_has_stopped(tmp_path, said):
    def warnings_with(dirpath):
        data = DataLoader(labelled(), 8, collate_fn=lambda items: [*default_collate(items), Unpicklable()])
        trainer("cpu", CudaSafeCallback(dirpath)).fit(Classifier(), data)
        return set(said())

    (tmp_path / "file").touch()
    about_the_batch = warnings_with("writable")
    assert about_the_batch, "this batch no longer troubles the recording, so the test needs another"
    assert about_the_batch <= warnings_with("file/unwritable")


class LeavesNoRoom(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == BAD // 8:
            shutil.rmtree("disk")
            Path("disk").touch()


def test_a_crash_that_can_be_saved_nowhere_is_said_to_be_lost(tmp_path, monkeypatch, said):
    """Both `dirpath` and the temporary folder become unwritable during the run."""
    Path("disk").mkdir()
    callback = CudaSafeCallback("disk/bundles", diagnose=False)
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(tempfile, "tempdir", str(tmp_path / "disk"))
        trainer("cpu", callback, LeavesNoRoom()).fit(Classifier(), loader(bad=[BAD]))
    messages = said()
    assert re.search(r"not (be |been )?(saved|captured)|no bundle", " ".join(messages), re.IGNORECASE), messages
