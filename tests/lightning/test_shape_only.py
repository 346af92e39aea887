"""A replay without weights: what it finds, what it gets past, and that it says so when it cannot tell."""

import importlib
import json
import re

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from support import Classifier, Computes, crash, cudasafe, loader, unwitnessed
from support.planted import BAD, assert_proves
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader, TensorDataset

from lightning_cudasafe import replay

WORDS = 50


def tokens(bad_id=False, bad_label=False):
    generator = torch.Generator().manual_seed(0)
    ids, labels = (torch.randint(1, WORDS, (48, 12), generator=generator) for _ in range(2))
    ids[::3, -4:] = 0
    ids[BAD, 2], labels[BAD, 3] = WORDS if bad_id else 1, WORDS if bad_label else 1
    return DataLoader(TensorDataset(ids, labels), batch_size=8)


def tagger(middle, **modules):
    """`middle` lies between the embedding and the loss."""

    def step(self, batch):
        hidden = middle(self, self.table(batch[0]), batch[0])
        return F.cross_entropy(self.head(hidden).flatten(0, 1), batch[1].flatten())

    return Computes(step, table=nn.Embedding(WORDS, 16), head=nn.Linear(16, WORDS), **modules)


def codes(report):
    return {caveat.code for caveat in report.caveats}


def packed(self, hidden, ids):
    sequence = pack_padded_sequence(hidden, (ids > 0).sum(1).cpu(), batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(self.part(sequence)[0], batch_first=True, total_length=12)[0]


def through_a_mask(self, hidden, ids):
    result = torch.zeros_like(hidden)
    result[ids > 0] = hidden[ids > 0] * hidden.masked_select((ids > 0)[..., None]).mean()
    return result


def into_out(self, hidden, ids):
    with torch.inference_mode():
        scale = torch.softmax(hidden.detach().reshape(-1), 0).max()
    return hidden + torch.add(hidden.detach(), scale.clone(), out=hidden.new_empty(0))


def logs_and_prints(self, hidden, ids):
    self.log("size", hidden.norm(), prog_bar=True)
    print(hidden, f"{hidden.mean():.2f}")
    return hidden


def routed(self, hidden, ids):
    return hidden + self.table(F.one_hot(hidden.argmax(-1), 16).argmax(-1))


MIDDLES = {
    "transformer": (
        lambda self, x, ids: self.part(x, src_key_padding_mask=ids == 0),
        lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
    ),
    "packed": (packed, lambda: nn.LSTM(16, 16, batch_first=True)),
    "batch norm": (lambda self, x, ids: self.part(x), lambda: nn.Sequential(nn.Conv1d(12, 12, 1), nn.BatchNorm1d(12))),
    "checkpoint": (lambda self, x, ids: torch.utils.checkpoint.checkpoint(self.part, x, use_reentrant=False), nn.GELU),
    "mask": (through_a_mask, nn.Identity),
    "out": (into_out, nn.Identity),
    "logs": (logs_and_prints, nn.Identity),
    "routed": (routed, nn.Identity),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_a_bad_label_is_proved_behind(name, gpu, tmp_path):
    middle, part = MIDDLES[name]
    report = replay(crash(tmp_path, "gpu", tagger(middle, part=part()), tokens(bad_label=True)), device="meta")
    assert_proves(report)
    assert (report.value, report.culprit.inputs, "shapes_only" in codes(report)) == (WORDS, ["batch[1]"], True)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-true"])
def test_it_agrees_with_a_replay_that_has_weights(precision, device, tmp_path):
    if (device, precision) == ("cpu", "16-mixed"):
        precision = "bf16-mixed"
    model = tagger(lambda self, x, ids: F.dropout(x))
    bundle = crash(tmp_path, device, model, tokens(bad_id=True), precision=precision, gradient_clip_val=1)
    with_weights, without = replay(bundle), replay(bundle, device="meta")
    assert_proves(without)
    assert "shapes_only" not in codes(with_weights)
    for fact in ("module", "op", "value", "source", "step", "culprit", "chain", "fix"):
        assert getattr(without, fact) == getattr(with_weights, fact)


def branches(self, hidden, ids):
    return hidden if hidden.sum() > -1e9 else -hidden


def overwrites_the_labels(self, batch):
    labels = batch[1].clone()
    labels.copy_(self.table(batch[0]).argmax(-1) % 2 + (labels == WORDS) * WORDS)
    return F.cross_entropy(self.table(batch[0]).flatten(0, 1), labels.flatten())


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (lambda: tagger(branches), r"it reads a value that comes from the weights \(test_shape_only.py:\d+\)"),
        (lambda: tagger(lambda self, x, ids: x * len(x.tolist())), "it reads values that come from the weights"),
        (lambda: tagger(lambda self, x, ids: x * len(x[x > 0])), "the result of index has no known shape"),
        (lambda: Computes(overwrites_the_labels, table=nn.Embedding(WORDS, 16)), "nll_loss depends on the weights"),
    ],
)
def test_it_says_what_it_lacks_and_accuses_nobody(model, why, gpu, tmp_path):
    report = replay(unwitnessed(crash(tmp_path, "gpu", model(), tokens(bad_label=True))), device="meta")
    assert (report.verdict, report.culprit, report.blame) == ("replay_failed", None, None)
    assert re.search(why, report.explanation), report.explanation


def test_a_step_that_stops_before_the_op_has_not_passed(gpu, tmp_path):
    """Any other batch ends at a value that the replay lacks, so no experiment can show a cure."""

    def step(self, batch):
        scores = self.table(batch[0])
        if not (batch[1] == WORDS).any():
            return scores * float(scores.sum())
        return F.cross_entropy(scores.flatten(0, 1), batch[1].flatten())

    bundle = crash(tmp_path, "gpu", Computes(step, table=nn.Embedding(WORDS, 16)), tokens(bad_label=True))
    report = replay(bundle, device="meta")
    assert report.verdict == "reproduced"
    assert not (report.culprit and report.culprit.confirmed)


def test_when_it_cannot_tell_the_ladder_climbs_on(gpu, tmp_path):
    model = tagger(branches, unused=nn.Embedding(2**20, 65))
    report = replay(crash(tmp_path, "gpu", model, tokens(bad_label=True)))
    assert_proves(report)
    assert "shapes_only" not in codes(report)


class Registers(Classifier):
    """An id gets its row at the end of the step before it is used."""

    def __init__(self, unused=1):
        super().__init__()
        self.table, self.unused = nn.Embedding(20, 5), nn.Embedding(unused, 65)
        self.register_buffer("rows", torch.tensor([*range(10)] + [-1] * 10))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.table(self.rows[batch[0]]), batch[1])
        self.last = loss.item()
        self.rows[10 + batch_idx] = 10 + batch_idx
        return loss


def registered():
    ids, labels = torch.arange(16) % 10, torch.arange(16) % 5
    ids[13], labels[14] = 11, 5
    return DataLoader(TensorDataset(ids, labels), batch_size=4)


def test_state_that_a_shortened_step_did_not_update_accuses_nobody(gpu, tmp_path):
    bundle = crash(tmp_path, "gpu", Registers(unused=2**20), registered(), capture={"anchor_every": 1000})
    assert replay(bundle, device="meta").culprit.dataset_indices == [14]  # from the witness
    assert replay(unwitnessed(bundle), device="meta").culprit is None
    assert_proves(replay(bundle), 14)


class Grows(Classifier):
    """Its table gains rows after the first step. The second field has a table of its own."""

    def __init__(self, is_computed):
        super().__init__()
        self.table, self.other, self.is_computed = nn.Embedding(20, 5), nn.Embedding(5, 5), is_computed

    def training_step(self, batch, batch_idx):
        hidden = self.table(batch[0])
        return (hidden + self.other(batch[1] + hidden.argmax(-1) // 5 if self.is_computed else batch[1])).sum()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if outputs["loss"].item() < 1e9 and batch_idx == 0:
            self.table = nn.Embedding(25, 5).to(self.device)


@pytest.mark.parametrize("is_computed", [False, True])
def test_a_value_that_only_the_stale_module_rejects_is_not_confirmed(is_computed, gpu, tmp_path):
    data = registered()
    data.dataset.tensors[0][13] = 22
    report = replay(crash(tmp_path, "gpu", Grows(is_computed), data, capture={"anchor_every": 1000}), device="meta")
    assert not (report.culprit and report.culprit.confirmed)


class ReadsThenIndexes(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        outputs["loss"].item()
        torch.zeros(WORDS, device=module.device)[batch[1]]


def test_a_callback_that_could_not_finish_has_not_passed(gpu, tmp_path):
    model = Computes(lambda self, batch: self.table(batch[0]).sum(), table=nn.Embedding(WORDS, 2))
    bundle = crash(tmp_path, "gpu", model, tokens(bad_label=True), callbacks=[ReadsThenIndexes()])
    report = replay(unwitnessed(bundle), device="meta")
    assert (report.verdict, report.culprit) == ("replay_failed", None)
    assert "ReadsThenIndexes.on_train_batch_end" in report.explanation


def unsaved(tmp_path, model, data):
    with pytest.warns(UserWarning, match="weights"):
        return crash(tmp_path, "gpu", model, data, capture={"memory_budget": 2**22})


def heavy(classes=WORDS):
    model = tagger(lambda self, x, ids: x, unused=nn.Embedding(2**16, 16))
    model.head = nn.Linear(16, classes)
    return model


def test_it_comes_first_when_the_weights_were_not_saved(gpu, tmp_path):
    bundle = unsaved(tmp_path, heavy(), tokens(bad_label=True))
    assert_proves(report := replay(bundle))
    assert {"shapes_only", "no_weights"} <= codes(report)
    assert "random" not in str(report)
    assert replay(bundle, model=lambda: heavy(WORDS + 1), device="meta").verdict == "not_reproduced"
    assert_proves(replay(bundle, model=heavy, device="meta"))
    found = json.loads(cudasafe("bisect", bundle, "--json", cwd=tmp_path).stdout)
    assert found["dataset_indices"] == [BAD]
    assert "shapes_only" in [caveat["code"] for caveat in found["report"]["caveats"]]


def test_a_model_too_large_for_any_machine_is_built_and_replayed(gpu, tmp_path):
    def enormous():
        return tagger(
            lambda self, x, ids: self.part(x),
            part=nn.Sequential(nn.Linear(16, 2**20), nn.Linear(2**20, 2**20), nn.Linear(2**20, 16)),
        )

    assert_proves(replay(crash(tmp_path, "gpu", heavy(), tokens(bad_label=True)), model=enormous, device="meta"))


def test_the_debugger_shows_the_batch_and_the_shapes(gpu, tmp_path, monkeypatch):
    bundle = crash(tmp_path, "gpu", Classifier(), loader(bad=[BAD]))
    (tmp_path / ".pdbrc").write_text("p batch[1].max(), self.net.weight\ncontinue\n")
    done = cudasafe("replay", bundle, "--pdb", "--device", "meta", cwd=tmp_path, HOME=str(tmp_path))
    assert done.returncode == 3, done.stderr
    assert "tensor(4)" in done.stdout and "<no values>, size=(4, 6)" in done.stdout


@pytest.fixture
def kernels():
    pytest.importorskip("triton")
    return importlib.import_module("support.gpu_only_kernels")


@pytest.mark.parametrize("name", ["attend", "double"])
def test_a_kernel_with_no_cpu_version_does_not_hide_what_follows(name, kernels, gpu, tmp_path):
    model = tagger(lambda self, x, ids: getattr(kernels, name)(x))
    assert_proves(report := replay(crash(tmp_path, "gpu", model, tokens(bad_label=True))))
    assert "shapes_only" in codes(report)


def test_a_fused_loss_is_checked_as_its_equivalent(kernels, gpu, tmp_path):
    def step(self, batch):
        return kernels.fused_loss(self.table(batch[0]).flatten(0, 1), batch[1].flatten())

    model = Computes(step, table=nn.Embedding(WORDS, WORDS))
    assert_proves(replay(crash(tmp_path, "gpu", model, tokens(bad_label=True))))


def test_what_comes_before_a_kernel_with_no_shape_function_is_found(kernels, gpu, tmp_path):
    model = tagger(lambda self, x, ids: kernels.extension(x))
    assert_proves(replay(crash(tmp_path, "gpu", model, tokens(bad_id=True)), device="meta"))


def test_what_a_kernel_was_given_is_no_longer_known(kernels, gpu, tmp_path):
    """It may have written to it. Here the replay's zeros would pass, where the run's ids did not."""
    model = Computes(lambda self, batch: self.table(kernels.double(batch[0])), table=nn.Embedding(2 * WORDS, 2))
    report = replay(unwitnessed(crash(tmp_path, "gpu", model, tokens(bad_id=True))), device="meta")
    assert (report.verdict, report.culprit) == ("replay_failed", None)
    assert "embedding in table depends on" in report.explanation


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_hugging_face_model(name, gpu, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(name, vocab_size=WORDS, num_hidden_layers=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    module = Computes(lambda self, b: self.model(b[0], attention_mask=b[0] > 0, labels=b[1]).loss, model=model)
    assert_proves(replay(crash(tmp_path, "gpu", module, tokens(bad_label=True)), device="meta"))
