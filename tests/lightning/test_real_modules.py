"""Modules that were never meant to be pickled or replayed. One replay serves many oddities at once."""

import csv
import json
import random
import threading
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import torchmetrics
from support import CLASSES, Classifier, crash, labelled, loader, run_program, torchscript
from torch import nn
from torch.utils.data import DataLoader

from lightning_cudasafe import load_bundle, replay


def accused(report):
    assert report.verdict == "reproduced", report.explanation
    return report.culprit.dataset_indices, report.culprit.confirmed


class Average:
    def __init__(self, module):
        self.shadow = [parameter.detach().clone() for parameter in module.parameters()]

    def update(self, module):
        for shadow, parameter in zip(self.shadow, module.parameters(), strict=True):
            shadow.lerp_(parameter.detach(), 0.1)


class Ramp(pl.Callback):
    def __init__(self, folder):
        self.folder, self.weight = folder, 0.5

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        Path(self.folder, "ramp").write_text(str(batch_idx))


class Augmenting(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        features, labels = labelled(bad=[43], label=CLASSES - 1).tensors
        labels[labels == CLASSES - 1], labels[43] = 0, CLASSES - 1
        self.items = [{"x": x, "y": y, "id": f"item{i}"} for i, (x, y) in enumerate(zip(features, labels, strict=True))]
        self.extra = labelled()
        self.extra.classes = list("abcd")

    def train_dataloader(self):
        return DataLoader(self.items, batch_size=8)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        del batch["id"]
        return {"x": batch["x"] + random.random(), "y": batch["y"] + 1}


class Hoarder(pl.LightningModule):
    """Reads all that it can reach, and writes wherever it can."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.lock, self.notes = folder, threading.Lock(), (folder / "notes").open("w", buffering=1)
        self.first, self.tied = nn.Linear(6, 6), nn.Linear(6, 6)
        self.tied.weight = self.first.weight
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))
        self.scripted = torchscript(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)))
        self.head = nn.LazyLinear(CLASSES)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES, validate_args=False)
        self.outputs, self.activation = [], lambda x: x.tanh()

    def on_train_start(self):
        self.boss, self.board, self.scale = self.trainer, self.logger, torch.ones(6, device=self.device)
        self.average = Average(self.first)

    def training_step(self, batch, batch_idx):
        data, (ramp,) = self.trainer.datamodule, [each for each in self.trainer.callbacks if isinstance(each, Ramp)]
        assert (len(data.extra), data.extra.classes[1], self.boss.max_epochs, ramp.weight) == (64, "b", 1, 0.5)
        assert (self.trainer.estimated_stepping_batches, self.global_step) == (8, batch_idx)
        assert self.tied.weight is self.first.weight
        trained = {id(parameter) for parameter in self.trainer.optimizers[0].param_groups[0]["params"]}
        assert all(id(parameter) in trained for parameter in self.scripted.parameters())
        with self.lock:
            print(batch_idx, file=self.notes)
        for logger in (self.logger, self.board):
            logger.log_metrics({"step_seen": batch_idx})
            logger.save()
        Path(self.logger.log_dir, f"figure{batch_idx}").write_text(str(random.SystemRandom().random()))
        if batch_idx == 5:
            self.trainer.save_checkpoint(self.folder / "manual.ckpt", weights_only=True)
        hidden = self.scripted(self.normed(self.tied(self.first(batch.pop("x") * self.scale))))
        logits = self.head(self.activation(hidden))
        loss = F.cross_entropy(logits, batch["y"]) * ramp.weight
        self.log("accuracy", self.accuracy(logits, batch["y"].clamp(max=CLASSES - 1)))
        self.outputs.append(logits)
        self.average.update(self.first)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = len(self.trainer.datamodule.train_dataloader())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (steps + 1))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def test_a_module_with_every_habit_is_diagnosed_and_the_replay_writes_none_of_its_files(device, tmp_path):
    (run := tmp_path / "run").mkdir()
    options = {"logger": pl.loggers.CSVLogger(run), "default_root_dir": run, "capture": {"anchor_every": 2}}
    bundle = crash(tmp_path, device, Hoarder(run), Augmenting(), callbacks=[Ramp(run)], **options)

    def files():
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in run.rglob("*") if path.is_file()}

    before = files()
    assert {"notes", "ramp", "metrics.csv", "figure5", "manual.ckpt"} <= {path.name for path in before}
    assert len(list(csv.reader(next(run.rglob("metrics.csv")).open()))) > 5
    report = replay(bundle)
    assert accused(report) == ([43], True)
    assert (report.value, report.culprit.inputs, report.culprit.labels) == (4, ["batch['y']"], [{"id": "item43"}])
    assert files() == before


@pytest.mark.parametrize("bulk", ["corpus", "outputs"])
def test_a_corpus_or_a_growing_list_gives_way_before_the_weights(bulk, tmp_path):
    class Holds(Classifier):
        def training_step(self, batch, batch_idx):
            self.outputs.append(torch.zeros(2**16 * (bulk == "outputs")))
            return self.loss(batch)

    model = Holds()
    model.corpus, model.outputs = [f"line {i}" for i in range(10**5 * (bulk == "corpus"))], []
    with pytest.warns(UserWarning, match=f"will not hold the module's {bulk}"):
        bundle = crash(tmp_path, "cpu", model, loader(bad=[60]), capture={"memory_budget": 2**21, "anchor_every": 1})
    newest = json.loads((bundle / "manifest.json").read_text())["anchors"][-1]
    assert (newest["serial"], newest["contents"]) == (7, "full")
    assert len(model.outputs) == 8
    if bulk == "outputs":
        assert accused(replay(bundle)) == ([60], True)


def test_a_model_past_the_memory_budget_is_diagnosed_with_random_weights(tmp_path):
    model = Classifier()
    model.net = nn.Sequential(nn.Linear(6, 512), nn.Linear(512, 512), nn.Linear(512, CLASSES))
    with pytest.warns(UserWarning, match="structure but not its weights"):
        report = replay(crash(tmp_path, "cpu", model, loader(bad=[43]), capture={"memory_budget": 2**20}))
    assert accused(report) == ([43], True)
    assert "no_weights" in [caveat.code for caveat in report.caveats]


def test_a_step_that_swallows_the_exception_is_caught_at_the_op(gpu, tmp_path):
    class Swallows(Classifier):
        def training_step(self, batch, batch_idx):
            try:
                loss = self.loss(batch)
                loss.item()
            except Exception:
                return None
            return loss

    report = replay(crash(tmp_path, "gpu", Swallows(), loader(bad=[43])))
    assert accused(report) == ([43], True)
    assert (report.module, report.step.batch_idx) == ("criterion", 5)


class _NamesCudaInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.cuda() * torch.ones(1, device="cuda:0")


class HardCoded(Classifier):
    """It can name CUDA only in the replay, because the run has none."""

    def __setstate__(self, state):
        super().__setstate__(state | {"in_replay": True})

    def training_step(self, batch, batch_idx):
        features, labels = batch
        if getattr(self, "in_replay", False):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            with torch.cuda.device(0), torch.cuda.stream(side := torch.cuda.Stream()):
                features = features.pin_memory().cuda(non_blocking=True).type("torch.cuda.FloatTensor")
                features.record_stream(side)
            torch.cuda.current_stream().wait_stream(side)
            noise = torch.rand(6, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
            features = features + noise * torch.cuda.FloatTensor([0]).to(torch.cuda.current_device())
            logits = _NamesCudaInBackward.apply(self.net.to("cuda")(features))
            torch.autograd.grad(logits.sum(), self.net.bias, retain_graph=True)
            end.record()
            torch.cuda.synchronize()
            self.log("speed", 1 / start.elapsed_time(end))
            return self.criterion(logits, labels.to(torch.device("cuda")))
        return self.loss(batch)


def test_hard_coded_cuda_is_redirected(tmp_path):
    assert accused(replay(crash(tmp_path, "cpu", HardCoded(), loader(bad=[43])))) == ([43], True)


def test_classes_in_main_a_notebook_cell_and_an_edited_path_outlive_their_files(tmp_path):
    (tmp_path / "vendor").mkdir()
    (tmp_path / "vendor" / "layers.py").write_text("from torch import nn\nclass Net(nn.Linear): pass\n")
    done = run_program("notebook_like", cwd=tmp_path)
    assert "IndexError" in done.stderr
    (tmp_path / "train.py").write_text("raise SystemExit('edited since')")
    report = replay(next(tmp_path.glob("cudasafe/*")))
    assert accused(report) == ([43], True)
    assert (report.source.file, report.source.code) == ("<cell 3>", "return F.cross_entropy(x, y)")


class Tagger(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def test_a_hugging_face_model_and_batch(device, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes))
    ids = torch.randint(1, 50, (32, 7), generator=torch.Generator().manual_seed(0))
    ids[21, 3] = 50

    def collate(rows):
        return transformers.BatchEncoding({"input_ids": torch.stack(rows), "labels": torch.stack(rows)[:, 0] % 2})

    bundle = crash(tmp_path, device, Tagger(model), DataLoader(list(ids), batch_size=4, collate_fn=collate))
    report = replay(bundle)
    assert accused(report) == ([21], True)
    assert (report.module, report.culprit.inputs) == ("model.bert.embeddings.word_embeddings", ["batch['input_ids']"])
    assert isinstance(load_bundle(bundle).batches[-1], transformers.BatchEncoding)


class GraphModel(Classifier):
    def __init__(self, geometric):
        super().__init__()
        self.atoms, self.convolution = nn.Embedding(10, 6), geometric.nn.GCNConv(6, 6)
        self.pool = geometric.nn.global_mean_pool

    def training_step(self, batch, batch_idx):
        nodes = self.convolution(self.atoms(batch.x), batch.edge_index)
        return self.loss([self.pool(nodes, batch.batch), batch.y])


@pytest.mark.parametrize("field", ["x", "y"])
def test_a_graph_batch(field, tmp_path):
    geometric = pytest.importorskip("torch_geometric")
    graphs = []
    for index in range(32):
        nodes = torch.arange(3 + index % 5)
        edges = torch.stack([nodes, nodes.roll(1)])
        graphs.append(geometric.data.Data(x=(nodes + index) % 10, edge_index=edges, y=torch.tensor([index % CLASSES])))
    graphs[21][field][-1] = 10
    report = replay(crash(tmp_path, "cpu", GraphModel(geometric), geometric.loader.DataLoader(graphs, batch_size=4)))
    assert accused(report) == ([21], True)
    assert report.culprit.inputs == [f"batch.{field}"]
