"""The Trainer's options, each with a fault planted at a known dataset index."""

import inspect
import json
import sys

import pytest
import pytorch_lightning as pl
import safetensors.torch
import torch
from support import QUIET, Classifier, crash, labelled, loader, trainer
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_cudasafe import CudaSafeCallback, load_bundle, replay


def diagnosed(bundle):
    report = replay(bundle)
    assert report.verdict == "reproduced", report.explanation
    assert report.culprit.confirmed
    return report


def indices_of_bad_labels(bundle):
    """From the bundle alone, where a replay would add nothing."""
    records = json.loads((bundle / "manifest.json").read_text())["steps"]
    pairs = zip(records, load_bundle(bundle).batches, strict=True)
    return [record["feeds"][0]["indices"][i] for record, batch in pairs for i in (batch[1] == 4).nonzero().flatten()]


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "16-true", "bf16-true"])
def test_precisions_with_gradient_accumulation(gpu, precision, tmp_path):
    class Sgd(Classifier):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    options = {"precision": precision, "accumulate_grad_batches": 3, "capture": {"anchor_every": 1}}
    report = diagnosed(crash(tmp_path, "gpu", Sgd(), loader(bad=[43]), **options))
    assert (report.step.batch_idx, report.step.global_step, report.culprit.dataset_indices) == (5, 1, [43])


class TwoPlayers(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.rival = False, nn.Linear(6, 4)

    def training_step(self, batch, batch_idx):
        for net, optimizer, (x, y) in zip((self.net, self.rival), self.optimizers(), batch.values(), strict=True):
            optimizer.zero_grad()
            self.manual_backward(self.criterion(net(x), y))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters()) for net in (self.net, self.rival)]


def test_several_optimizers_and_a_combined_loader(gpu, tmp_path):
    loaders = {"short": loader(16, shuffle=True), "long": loader(bad=[43], batch_size=4)}
    combined = pl.utilities.CombinedLoader(loaders, "max_size_cycle")
    report = diagnosed(crash(tmp_path, "gpu", TwoPlayers(), combined))
    assert (report.culprit.inputs, report.culprit.dataset_indices) == (["batch['long'][1]"], [43])
    assert (report.step.batch_idx, report.step.global_step) == (10, 20)


def test_the_second_of_two_validation_loaders(device, tmp_path):
    bundle = crash(tmp_path, device, Classifier(), loader(16), [loader(16), loader(bad=[43], shuffle=False)])
    assert indices_of_bad_labels(bundle) == [43]
    assert (load_bundle(bundle).steps[-1].stage, load_bundle(bundle).steps[-1].dataloader_idx) == ("validate", 1)


class Fetches(Classifier):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def training_step(self, dataloader_iter):
        losses = []
        for _ in range(self.count):
            batch, _, _ = next(dataloader_iter)
            losses.append(self.loss([batch.pop(0).to(self.device), batch.pop().to(self.device)]))
        assert dataloader_iter.fetched % self.count == 0
        return sum(losses)

    def validation_step(self, dataloader_iter):
        self.log("loss", self.training_step(dataloader_iter), batch_size=8)


@pytest.mark.parametrize(
    ("entry", "count", "batch_idx", "path"), [("fit", 3, 3, "batch[2][1]"), ("validate", 1, 5, "batch[1]")]
)
def test_steps_that_take_dataloader_iter(gpu, entry, count, batch_idx, path, tmp_path):
    report = diagnosed(crash(tmp_path, "gpu", Fetches(count), loader(72, bad=[43]), entry=entry))
    assert (report.step.batch_idx, report.culprit.inputs, report.culprit.dataset_indices) == (batch_idx, [path], [43])


def test_an_iterable_dataset_gives_the_samples_own_id_and_no_index(tmp_path):
    class Stream(IterableDataset):
        def __iter__(self):
            return ((x, y, f"row{index}") for index, (x, y) in enumerate(labelled(bad=[43])))

    culprit = diagnosed(crash(tmp_path, "cpu", Classifier(), DataLoader(Stream(), batch_size=8))).culprit
    assert (culprit.samples, culprit.dataset_indices, list(culprit.labels[0].values())) == ([3], None, ["row43"])


def test_a_resumed_run(tmp_path):
    first = trainer("cpu", CudaSafeCallback(), max_epochs=2)
    first.fit(model := Classifier(), loader())
    first.save_checkpoint("saved.ckpt")
    with pytest.raises(IndexError):
        second = trainer("cpu", CudaSafeCallback(diagnose=False), max_epochs=3)
        second.fit(Classifier(), loader(bad=[43]), ckpt_path="saved.ckpt")
    (bundle,) = tmp_path.glob("cudasafe/*")
    report = diagnosed(bundle)
    assert (report.step.epoch, report.step.global_step, report.culprit.dataset_indices) == (2, 21, [43])
    snapshot = safetensors.torch.load_file(bundle / "anchor-00000000.safetensors")
    assert torch.equal(snapshot["net.weight"], model.net.weight)


def test_repeated_calls_on_one_trainer(device, tmp_path):
    run, model, data = trainer(device, CudaSafeCallback(diagnose=False)), Classifier(), loader(shuffle=True)
    run.fit(model, data)
    run.test(model, loader(16), verbose=False)
    data.dataset.tensors[1][43], run.fit_loop.max_epochs = 4, 2
    with pytest.raises((RuntimeError, IndexError)):
        run.fit(model, data)
    (bundle,) = tmp_path.glob("cudasafe/*")
    assert indices_of_bad_labels(bundle) == [43]
    assert {step.epoch for step in load_bundle(bundle).steps} == {1}


class Tunable(Classifier):
    validation_step = pl.LightningModule.validation_step

    def __init__(self, bad=()):
        super().__init__()
        self.lr, self.batch_size, self.bad = 0.01, 8, bad

    def train_dataloader(self):
        return loader(bad=self.bad, batch_size=self.batch_size)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


def test_the_tuner_finds_the_same_values_and_a_later_fault_is_captured(tmp_path):
    def tuned(*callbacks):
        pl.seed_everything(0)
        run, model = trainer("cpu", *callbacks), Tunable()
        pl.tuner.Tuner(run).scale_batch_size(model, max_trials=3)
        sweep = pl.tuner.Tuner(run).lr_find(model, num_training=30, max_lr=1e38, early_stop_threshold=None)
        return run, model, (model.batch_size, model.lr, str(sweep.results))

    run, model, found = tuned(CudaSafeCallback(diagnose=False, stop_on_nonfinite=True))
    assert found == tuned()[2]
    assert not (tmp_path / "cudasafe").exists()
    run.fit_loop._combined_loader, model.bad = None, [43]
    with pytest.raises(IndexError):
        run.fit(model)
    assert indices_of_bad_labels(*tmp_path.glob("cudasafe/*")) == [43]


def test_a_fault_during_the_tuners_own_run(gpu, tmp_path):
    with pytest.raises(RuntimeError, match="device-side assert"):
        pl.tuner.Tuner(trainer("gpu", CudaSafeCallback(diagnose=False))).lr_find(Tunable(bad=[43]), num_training=8)
    assert diagnosed(*tmp_path.glob("cudasafe/*")).culprit.dataset_indices == [43]


def test_a_checkpoint_on_exception_neither_replaces_the_error_nor_stops_the_bundle(device, tmp_path):
    if "save_on_exception" not in inspect.signature(pl.callbacks.ModelCheckpoint).parameters:
        pytest.skip("this Lightning has no save_on_exception")
    saver = pl.callbacks.ModelCheckpoint(tmp_path / "saved", save_on_exception=True)
    with pytest.raises((RuntimeError, IndexError), match=r"device-side assert|out of bounds") as caught:
        run = trainer(device, saver, CudaSafeCallback(diagnose=False), enable_checkpointing=True)
        run.fit(Classifier(), loader(4000, bad=[43]))
    assert caught.value.__context__ is None
    assert indices_of_bad_labels(*tmp_path.glob("cudasafe/*")) == [43]
    assert len(list(tmp_path.glob("saved/*.ckpt"))) == (device == "cpu")  # a dead device cannot be read


class Planted(Tunable):
    def __init__(self, index: int):
        super().__init__([index])


def test_lightning_cli_configuration(tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    from pytorch_lightning.cli import LightningCLI

    arguments = {"dirpath": "crashes", "diagnose": False, "max_bundles": 3, "stop_on_nonfinite": True}
    callback = {"class_path": "lightning_cudasafe.CudaSafeCallback", "init_args": arguments}
    options = QUIET | {"accelerator": "cpu", "max_epochs": 1, "callbacks": [callback]}
    (tmp_path / "run.yaml").write_text(json.dumps({"trainer": options, "model": {"index": 43}}))
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", "run.yaml"])
    with pytest.raises(IndexError):
        LightningCLI(Planted, seed_everything_default=False)
    assert indices_of_bad_labels(*tmp_path.glob("crashes/*")) == [43]


@pytest.fixture
def dynamo():
    import torch._dynamo

    yield torch._dynamo
    torch._dynamo.reset()


@pytest.mark.parametrize(
    ("model", "data"),
    [(Classifier, loader), (TwoPlayers, lambda: {"a": loader(), "b": loader()}), (lambda: Fetches(1), loader)],
    ids=["automatic", "manual", "dataloader_iter"],
)
def test_compiling_adds_no_graph_break_and_no_recompilation(dynamo, model, data, recwarn):
    def compiled(*callbacks):
        dynamo.reset()
        dynamo.utils.counters.clear()
        graphs = []

        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph

        trainer("cpu", *callbacks, max_epochs=2).fit(torch.compile(model(), backend=backend), data())
        return graphs, sum(dynamo.utils.counters["graph_break"].values())

    plain = compiled(pl.Callback())
    assert plain[0] and compiled(CudaSafeCallback(anchor_every=1)) == plain
    assert not [warning for warning in recwarn if "cudasafe" in str(warning.message)]


def test_a_fault_in_compiled_code_is_replayed_op_by_op(dynamo, tmp_path):
    class Swaps(Classifier):
        def setup(self, stage):
            self.net = torch.compile(nn.Sequential(self.net), backend="aot_eager")
            self.criterion.forward = torch.compile(self.criterion.forward, backend="aot_eager")

    model = torch.compile(Swaps(), backend="aot_eager_decomp_partition")  # Inductor's ops, without its compiler
    report = diagnosed(crash(tmp_path, "cpu", model, loader(bad=[43])))
    assert (report.op, report.module, report.culprit.dataset_indices) == ("nll_loss", "criterion", [43])
