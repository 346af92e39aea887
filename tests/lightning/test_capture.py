"""What the callback does to a run, healthy or crashing, before any replay."""

import gc
import json
import os
import random
import stat
import threading
import warnings
import zlib

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from safetensors.torch import load_file
from support import Classifier, crash, labelled, loader, trainer
from support.rig.gpu import trail_by
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from lightning_cudasafe import BundleError, CudaSafeCallback, load_bundle
from lightning_cudasafe._util import memfd


def manifest(bundle):
    return json.loads((bundle / "manifest.json").read_text())


def only_warning(caught):
    (message,) = [str(warning.message) for warning in caught if "cudasafe" in str(warning.message)]
    return message


class Noisy(Classifier):
    def training_step(self, batch, batch_idx):
        noise = random.random() + np.random.rand() + torch.rand(()).item()
        return self.loss([torch.dropout(batch[0], 0.2, True) + noise, batch[1]])


@pytest.mark.parametrize("workers", [0, 2])
def test_weights_are_bit_identical_with_and_without_the_callback(device, workers):
    def weights(*callbacks):
        pl.seed_everything(0)
        model = Noisy()
        data = loader(shuffle=True, num_workers=workers, persistent_workers=workers > 0)
        trainer(device, *callbacks, max_epochs=2, accumulate_grad_batches=2).fit(model, data, loader(16))
        return [parameter.detach().clone() for parameter in model.parameters()]

    assert all(map(torch.equal, weights(), weights(CudaSafeCallback(anchor_every=1))))


@pytest.mark.parametrize("data_on_device", [False, True])
def test_no_synchronisation_is_added_per_step(standin, data_on_device):
    trail_by(50)

    def added(steps):
        batches = [[part.to("cuda") if data_on_device else part for part in batch] for batch in loader(8 * steps)]
        counts = []
        for callbacks in ([], [CudaSafeCallback(anchor_every=3)]):
            before = standin.counters()
            trainer("gpu", *callbacks).fit(Classifier(), DataLoader(batches, batch_size=None))
            counts.append((standin.counters() - before).syncs)
        return counts[1] - counts[0]

    assert added(5) == added(40) == 2  # the first snapshot, and the end of the stage


def test_a_healthy_run_leaves_nothing_behind(device, tmp_path):
    trainer(device).fit(Classifier(), loader())  # whatever Lightning opens once
    gc.collect()
    threads, descriptors = threading.active_count(), len(os.listdir("/dev/fd"))
    data, run = loader(), trainer(device, CudaSafeCallback())
    attributes = dict(vars(data))
    run.fit(Classifier(), data, loader(16))
    assert list(tmp_path.iterdir()) == []
    of_the_ring = 2 if device == "gpu" else 0  # the witness has one for the process, since a copy may land late
    assert (threading.active_count(), len(os.listdir("/dev/fd"))) == (threads, descriptors + of_the_ring)
    assert vars(data) == attributes
    assert "_run_stage" not in vars(run) and "convert_input" not in vars(run.precision_plugin)


@pytest.mark.parametrize("entry", ["fit", "validate", "test", "predict"])
def test_every_stage_leaves_its_bad_batch(device, entry, tmp_path):
    bundle = load_bundle(crash(tmp_path, device, Classifier(), loader(bad=[43]), entry=entry))
    (step,) = [step for step, batch in zip(bundle.steps, bundle.batches, strict=True) if batch[1].max() == 4]
    assert (step.stage, step.batch_idx) == ({"fit": "train"}.get(entry, entry), 5)


def test_the_unified_lightning_package_works_too(tmp_path):
    unified = pytest.importorskip("lightning.pytorch")
    members = {name: vars(Classifier)[name] for name in ("loss", "training_step", "configure_optimizers")}
    model = type("Model", (unified.LightningModule,), members)()
    model.net, model.criterion = torch.nn.Linear(6, 4), torch.nn.CrossEntropyLoss()
    bundle = crash(tmp_path, "cpu", model, loader(bad=[9]), lightning=unified)
    assert manifest(bundle)["setup"]["lightning"] == "lightning.pytorch"
    assert load_bundle(bundle).batch[1][1] == 4


def test_a_late_fault_has_several_suspects_and_no_failing_batch_yet(standin, tmp_path):
    trail_by(100)
    bundle = crash(tmp_path, "gpu", Classifier(), loader(400, bad=[163]))
    suspects = [record["step"]["batch_idx"] for record in manifest(bundle)["steps"] if record["suspect"]]
    assert suspects[0] in (19, 20) and 21 < suspects[-1] < 30
    assert load_bundle(bundle).batch[1].max() == 4  # the witness has seen which
    (bundle / "report.json").unlink()
    with pytest.raises(BundleError, match="not known"):
        _ = load_bundle(bundle).batch
    gc.collect()  # freeing our pinned memory would abort the process


def test_no_snapshot_is_committed_behind_a_fault(standin, tmp_path):
    trail_by(100)
    bundle = crash(tmp_path, "gpu", Classifier(), loader(400, bad=[163]), capture={"anchor_every": 1})
    serials = [snapshot["serial"] for snapshot in manifest(bundle)["anchors"]]
    assert 0 < max(serials) <= 20


def test_a_batch_that_the_loader_gives_on_the_device_survives(gpu, tmp_path):
    batches = [[part.to("cuda") for part in batch] for batch in loader(bad=[27])]
    bundle = load_bundle(crash(tmp_path, "gpu", Classifier(), DataLoader(batches, batch_size=None)))
    assert bundle.steps[-1].batch_idx == 3  # later copies never landed
    assert torch.equal(bundle.batches[-1][0], labelled().tensors[0][24:32])


class Vandal(Classifier):
    def training_step(self, batch, batch_idx):
        features, labels = batch["x"][:, :6].clone(), batch.pop("y")
        batch["x"].zero_()
        return self.loss([features, labels])


class OneBuffer(IterableDataset):
    def __iter__(self):
        buffer = torch.empty(8, 2**16)  # large enough to be written by the thread
        for index in range(4):
            yield {"x": buffer.fill_(index + 1), "y": torch.full((8,), 4 * (index == 2))}


def test_batches_are_saved_as_the_loader_gave_them(device, tmp_path):
    sized = type("Sized", (OneBuffer,), {"__len__": lambda self: 4})()
    bundle = load_bundle(crash(tmp_path, device, Vandal(), DataLoader(sized, batch_size=None)))
    assert [batch["x"].unique().tolist() for batch in bundle.batches[:3]] == [[1], [2], [3]]
    assert bundle.batches[2]["y"].tolist() == [4] * 8


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "num_workers": 2},
        {"shuffle": True, "num_workers": 2, "persistent_workers": True},
        {"batch_size": None, "sampler": BatchSampler(RandomSampler(range(64)), 8, drop_last=False)},
    ],
)
def test_dataset_indices_match_the_batches_across_cut_short_epochs(options, tmp_path):
    class FailsLater(Classifier):
        def training_step(self, batch, batch_idx):
            return self.loss([batch[0], batch[1] + 4 * (self.global_step == 7)])

    bundle = crash(tmp_path, "cpu", FailsLater(), loader(**options), max_epochs=3, limit_train_batches=3)
    records, features = manifest(bundle)["steps"], labelled().tensors[0]
    assert records[-1]["step"]["epoch"] == 2
    for record, batch in zip(records, load_bundle(bundle).batches, strict=True):
        assert torch.equal(batch[0], features[record["feeds"][0]["indices"]])


def test_a_bundle_is_private_versioned_and_readable_without_us(tmp_path):
    bundle = crash(tmp_path, "cpu", Classifier(), loader(bad=[9]))
    assert {stat.S_IMODE(path.stat().st_mode) for path in bundle.iterdir()} == {0o600}
    assert stat.S_IMODE(bundle.stat().st_mode) == 0o700
    written = manifest(bundle)
    assert (written["format_version"], written["rank"], written["cause"]["type"]) == (2, 0, "IndexError")
    assert written["setup"]["versions"].items() >= {"torch": torch.__version__, "lightning": pl.__version__}.items()
    assert load_file(bundle / "step-00000001.safetensors")["batch[1]"][1] == 4
    assert load_file(bundle / "anchor-00000000.safetensors")["net.weight"].shape == (4, 6)


def test_the_manifest_has_each_data_files_size_and_checksum(tmp_path):
    bundle = crash(tmp_path, "cpu", Classifier(), loader(bad=[9]))
    data = {path.name: path.read_bytes() for path in bundle.glob("*.safetensors")}
    assert len(data) >= 3
    assert manifest(bundle)["files"] == {name: [len(content), zlib.crc32(content)] for name, content in data.items()}
    assert load_bundle(bundle).batch[1][1] == 4


@pytest.mark.parametrize(
    "error",
    [
        ValueError("no"),
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("DataLoader worker (pid 1) is killed by signal"),
        RuntimeError("Connection closed by peer"),
    ],
)
def test_other_failures_pass_untouched(device, error, tmp_path):
    class Raises(Classifier):
        def training_step(self, batch, batch_idx):
            raise error

    with pytest.raises(type(error)) as caught:
        trainer(device, CudaSafeCallback()).fit(Raises(), loader())
    assert caught.value is error
    assert list(tmp_path.iterdir()) == []


def test_the_user_gets_the_first_exception_not_teardowns(gpu):
    class Syncs(Classifier):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            loss.item()
            return loss

    class ReadsTheDevice(pl.Callback):
        def on_exception(self, trainer, module, exception):
            module.net.weight.cpu()

    with pytest.raises(RuntimeError, match="device-side assert") as caught:
        trainer("gpu", ReadsTheDevice(), CudaSafeCallback(diagnose=False)).fit(Syncs(), loader(bad=[9]))
    assert caught.value.__context__ is None
    assert "training_step" in [entry.name for entry in caught.traceback]


def test_a_model_that_cannot_be_saved_is_announced_at_the_start(tmp_path):
    class Stubborn(Classifier):
        def __getstate__(self):
            raise TypeError("no")

    with pytest.warns(UserWarning, match="model cannot be saved"):
        trainer("cpu", CudaSafeCallback(), max_steps=1).fit(Stubborn(), loader())
    with pytest.warns(UserWarning, match="model cannot be saved"):
        bundle = crash(tmp_path, "cpu", Stubborn(), loader(bad=[9]))
    assert load_bundle(bundle).batch[1][1] == 4


@pytest.mark.parametrize(("budget", "contents"), [(2**23, "no_optimizer_state"), (2**20, "no_weights")])
def test_past_the_memory_budget_snapshots_degrade_and_say_so_once(budget, contents, tmp_path, recwarn):
    model = Classifier()
    model.net = torch.nn.Sequential(torch.nn.Linear(6, 512), torch.nn.Linear(512, 512), torch.nn.Linear(512, 4))
    bundle = crash(tmp_path, "cpu", model, loader(bad=[60]), capture={"memory_budget": budget, "anchor_every": 2})
    assert manifest(bundle)["anchors"][-1]["contents"] == contents
    assert "memory budget" in only_warning(recwarn)
    assert sum(path.stat().st_size for path in bundle.iterdir()) < budget


def test_old_batches_give_way_to_the_budget_but_the_last_healthy_one_stays(tmp_path):
    capture = {"memory_budget": 200_000, "anchor_every": 10**6}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "cudasafe.*memory budget")
        bundle = crash(tmp_path, "cpu", Classifier(), loader(400, bad=[399]), capture=capture)
    assert [step.batch_idx for step in load_bundle(bundle).steps][-2:] == [48, 49]
    assert sum(path.stat().st_size for path in bundle.glob("step-*")) <= 50_000


def test_an_unwritable_dirpath_gives_one_warning_and_the_bundle_goes_elsewhere(tmp_path, recwarn, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    with pytest.raises(IndexError, match="out of bounds"):
        trainer("cpu", CudaSafeCallback(tmp_path / "file" / "sub", diagnose=False)).fit(Classifier(), loader(bad=[9]))
    assert "cannot be written to" in only_warning(recwarn)
    (bundle,) = (tmp_path / "temporary").iterdir()
    assert load_bundle(bundle).batch[1][1] == 4


@pytest.mark.parametrize("ring_buffer", ["in memory", "on disk"])
def test_a_full_disk_gives_one_warning_and_no_partial_bundle(ring_buffer, tmp_path, recwarn, monkeypatch):
    if ring_buffer == "on disk":
        monkeypatch.setattr(memfd, "_create", None)
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class FillsTheDisk(Classifier):
        def training_step(self, batch, batch_idx):
            if batch_idx == 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            return self.loss(batch)

    try:
        with pytest.raises(IndexError, match="out of bounds"):
            trainer("cpu", CudaSafeCallback(tmp_path / "bundles")).fit(FillsTheDisk(), loader(bad=[9]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in only_warning(recwarn)
    assert list((tmp_path / "bundles").iterdir()) == []


def test_a_failure_of_ours_gives_one_warning_and_training_goes_on(device, recwarn):
    class Hostile:
        def __reduce_ex__(self, protocol):
            raise ZeroDivisionError("hostile")

    run = trainer(device, CudaSafeCallback())
    run.fit(Classifier(), DataLoader([[*batch, Hostile()] for batch in loader()], batch_size=None))
    assert run.global_step == 8
    assert "ZeroDivisionError: hostile" in only_warning(recwarn)


def test_warnings_as_errors_do_not_stop_training(tmp_path, capsys):
    (tmp_path / "file").touch()
    run = trainer("cpu", CudaSafeCallback(tmp_path / "file"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="cudasafe")
        run.fit(Classifier(), loader())
    assert run.global_step == 8
    assert "cannot be written to" in capsys.readouterr().err
