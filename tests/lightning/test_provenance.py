"""Bad values that reach the op by the longer ways of real models."""

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from support import Computes, crash
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from lightning_cudasafe import replay

BAD = 21


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def diagnose(tmp_path, gpu_or_cpu):
    def run(model, data, device=gpu_or_cpu, collate=None, **options):
        data = DataLoader(data, batch_size=8, collate_fn=collate)
        return replay(crash(tmp_path, device, model, data, **options))

    return run


def accused(report):
    return report.culprit.inputs[0], report.culprit.dataset_indices


def bce(scores):
    return F.binary_cross_entropy(scores.float().sigmoid(), torch.ones_like(scores, dtype=torch.float32))


class Norm(nn.Module):
    def forward(self, x):
        return x.square().sum(-1, keepdim=True).sqrt()


def one_zero_row():
    x = torch.randn(48, 4)
    x[BAD] = 0
    return x


def test_packed_sequences(diagnose):
    def step(self, batch):
        packed = pack_padded_sequence(batch[0], batch[1].cpu(), enforce_sorted=False)
        return self.table(packed.data)

    rows = [torch.randint(9, (2 + i % 5,)) for i in range(48)]
    rows[BAD][1] = 9
    report = diagnose(
        Computes(step, table=nn.Embedding(9, 2)),
        rows,
        collate=lambda rows: (pad_sequence(rows), torch.tensor([len(row) for row in rows])),
    )
    assert accused(report) == ("batch[0]", [BAD])


def test_mixup_moves_a_label_to_another_row(diagnose):
    def step(self, batch):
        partner = torch.randperm(len(batch), device=batch.device)
        return F.cross_entropy(torch.zeros(len(batch), 3, device=batch.device), batch[partner])

    labels = torch.randint(3, (48,))
    labels[BAD] = 3
    assert accused(diagnose(Computes(step), labels)) == ("batch", [BAD])


def test_labels_that_stay_python_numbers(diagnose):
    rows = [{"name": f"n{i}", "label": 7 if i == BAD else i % 3} for i in range(48)]
    model = Computes(
        lambda self, batch: F.one_hot(torch.tensor([row["label"] for row in batch], device=self.device), 3)
    )
    culprit = diagnose(model, rows, collate=list).culprit
    assert (culprit.inputs, culprit.dataset_indices) == (["batch[5]['label']"], [BAD])
    assert list(culprit.labels[0].values()) == [f"n{BAD}"]


def test_a_nan_cast_to_an_index(diagnose):
    def step(self, x):
        return self.table((x / self.norm(x)).mul(2).add(2).long())

    report = diagnose(Computes(step, table=nn.Embedding(5, 2), norm=Norm()), one_zero_row())
    assert (accused(report), report.origin.module, report.origin.op) == (("batch", [BAD]), "", "div")


@pytest.mark.parametrize("optimizer", [{"foreach": True}, {"foreach": False}, {"fused": True}])
def test_poison_through_accumulation_clipping_adam_and_a_schedule(optimizer, diagnose, gpu_or_cpu):
    class Model(Computes):
        def configure_optimizers(self):
            adam = torch.optim.AdamW(self.parameters(), **optimizer)
            schedule = torch.optim.lr_scheduler.LambdaLR(adam, lambda step: 1 / (1 + step))
            return [adam], [{"scheduler": schedule, "interval": "step"}]

    model = Model(lambda self, x: bce(self.norm(self.net(x))), net=nn.Linear(4, 4, bias=False), norm=Norm())
    device = "cpu" if "fused" in optimizer else gpu_or_cpu
    report = diagnose(model, one_zero_row(), device, accumulate_grad_batches=4, gradient_clip_val=1)
    assert (report.step.batch_idx, report.origin.step.batch_idx, report.origin.module) == (4, 2, "norm")
    assert accused(report) == ("batch", [BAD])


def test_poison_through_gradients_that_manual_optimization_carries_over(diagnose):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.net, self.norm, self.other = nn.Linear(4, 4, bias=False), Norm(), nn.Linear(4, 1)

        def training_step(self, x, batch_idx):
            seldom, often = self.optimizers()
            self.manual_backward(bce(self.norm(self.net(x))) + self.other(x).mean())
            for optimizer in [often, seldom] if batch_idx % 4 == 3 else [often]:
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.net, self.other)]

    report = diagnose(Model(), one_zero_row(), "cpu", capture={"anchor_every": 1})
    assert (report.step.batch_idx, report.origin.module, accused(report)) == (4, "norm", ("batch", [BAD]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_origin_in_the_backward_pass_of_a_checkpoint(reentrant, diagnose):
    def step(self, x):
        return bce(checkpoint(self.norm, self.net(x), use_reentrant=reentrant))

    report = diagnose(Computes(step, net=nn.Linear(4, 4, bias=False), norm=Norm()), one_zero_row())
    assert (report.origin.module, report.origin.op, accused(report)) == ("norm", "sqrt", ("batch", [BAD]))


def test_a_sequence_that_is_all_padding_in_attention(diagnose):
    def step(self, batch):
        x, padding = batch
        return bce(self.attention(x, x, x, key_padding_mask=padding)[0].mean())

    padding = torch.arange(5) > torch.randint(5, (48, 1))
    padding[BAD] = True
    model = Computes(step, attention=nn.MultiheadAttention(4, 2, dropout=0.1, batch_first=True))
    report = diagnose(model, TensorDataset(torch.randn(48, 5, 4), padding))
    assert (report.origin.module, report.origin.op, accused(report)) == ("attention", "softmax", ("batch[1]", [BAD]))


@pytest.mark.parametrize(("precision", "wild"), [("16-true", 300.0), ("bf16-true", 1e30), ("bf16-mixed", 1e30)])
def test_overflow_in_the_runs_own_precision(precision, wild, diagnose):
    x = torch.rand(48, 4)
    x[BAD, 1] = wild
    report = diagnose(Computes(lambda self, x: self.norm(x).multinomial(1), norm=Norm()), x, precision=precision)
    assert (report.value, report.origin.module, accused(report)) == ("inf", "norm", ("batch", [BAD]))


def test_a_width_past_the_position_table_with_nothing_to_tell_padding_by(diagnose):
    rows = [torch.randint(1, 9, (9 if i == BAD else 2 + i % 6,)) for i in range(48)]
    model = Computes(lambda self, x: self.table(torch.arange(x.shape[1], device=x.device)), table=nn.Embedding(8, 2))
    report = diagnose(model, rows, collate=lambda rows: pad_sequence(rows, batch_first=True))
    assert (report.blame, report.culprit.inputs, "position table" in report.fix) == ("shape", ["batch"], True)
    assert report.culprit.dataset_indices == [BAD]


def test_a_stray_edge_belongs_to_its_own_graph_not_to_the_node_that_it_names(diagnose):
    def collate(graphs):
        starts = torch.tensor([0] + [size for size, _ in graphs]).cumsum(0)
        x = torch.cat([torch.full((size,), float(size)) for size, _ in graphs])
        owner = torch.arange(len(graphs)).repeat_interleave(starts.diff())
        return torch.cat([edges + start for (_, edges), start in zip(graphs, starts, strict=False)], 1), owner, x

    graphs = [(3 + i % 4, torch.randint(3, (2, 4 + i % 3))) for i in range(48)]
    graphs[BAD][1][1, 0] = 500
    report = diagnose(Computes(lambda self, batch: batch[1][batch[0][1]]), graphs, collate=collate)
    assert accused(report) == ("batch[0]", [BAD])


def test_a_sample_that_sets_the_batchs_minimum_is_accused_not_those_that_it_pushes_out(diagnose):
    ids = torch.randint(100, 105, (48,))
    ids[BAD] = 0
    report = diagnose(Computes(lambda self, x: self.table(x - x.min()), table=nn.Embedding(5, 2)), ids)
    assert accused(report) == ("batch", [BAD])


def test_an_earlier_sample_that_moved_a_running_bound(diagnose):
    def step(self, x):
        bins = self.table(((x - self.low) * 4).long())
        self.low.copy_(torch.minimum(self.low, x.min()))
        return bins

    x = torch.rand(48)
    x[BAD] = -0.24
    x[BAD + 3 :] = 0.3
    x[34] = 0.99  # an ordinary value, which only the moved bound pushes out
    model = Computes(step, table=nn.Embedding(4, 2))
    model.register_buffer("low", torch.tensor(0.0))
    report = diagnose(model, x)
    assert (report.step.batch_idx, accused(report)) == (4, ("batch", [BAD]))


def test_labels_that_count_up_are_not_taken_for_offsets(tmp_path):
    def collate(bags):
        owner = torch.cat([torch.full((len(bag),), i) for i, bag in enumerate(bags)])
        sizes = torch.tensor([float(len(bag)) for bag in bags])
        return {"labels": torch.arange(len(bags)), "ids": torch.cat(bags), "owner": owner, "sizes": sizes}

    bags = [torch.randint(5, (3 + i % 3,)) for i in range(32)]
    bags[BAD][1] = 5
    model = Computes(lambda self, batch: self.table(batch["ids"]), table=nn.Embedding(5, 2))
    report = replay(crash(tmp_path, "cpu", model, DataLoader(bags, batch_size=4, collate_fn=collate)))
    assert accused(report) == ("batch['ids']", [BAD])
