"""Who gets blamed, and who does not."""

import os
import random
import signal
import time

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from support import CLASSES, Classifier, Computes, crash, labelled, loader
from support.rig.gpu import trail_by
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_cudasafe import replay


def features(size=48, width=4):
    return torch.rand(size, width, generator=torch.Generator().manual_seed(0)) + 0.5


def test_a_fault_that_surfaces_after_the_loop_is_pinned_to_its_step(standin, tmp_path):
    trail_by(10**6)
    report = replay(crash(tmp_path, "gpu", Classifier(), loader(320, bad=[181])))
    assert (report.step.batch_idx, report.surfaced_step.batch_idx) == (22, 39)
    assert (report.culprit.samples, report.culprit.dataset_indices, report.culprit.confirmed) == ([5], [181], True)


@pytest.mark.parametrize("entry", ["validate", "test", "predict"])
def test_evaluation_stages_are_replayed(entry, gpu, tmp_path):
    report = replay(crash(tmp_path, "gpu", Classifier(), loader(bad=[43]), entry=entry))
    assert (report.step.stage, report.step.batch_idx, report.culprit.dataset_indices) == (entry, 5, [43])


def test_a_long_gap_since_the_snapshot_is_admitted_only_where_it_could_matter(tmp_path):
    bundle = crash(tmp_path, "cpu", Classifier(), loader(800, bad=[790]), capture={"anchor_every": 10**6})
    report = replay(bundle)
    assert report.culprit.dataset_indices == [790]
    assert report.caveats == []
    model = Computes(lambda self, batch: F.one_hot(batch[1] * 2 // 2, CLASSES))
    bundle = crash(tmp_path / "computed", "cpu", model, loader(800, bad=[790]), capture={"anchor_every": 10**6})
    assert [caveat.code for caveat in replay(bundle).caveats] == ["stale_weights"]


def test_an_index_fault_needs_no_weights(tmp_path):
    model = Classifier()
    model.net = nn.Sequential(nn.Linear(6, 512), nn.Linear(512, 512), nn.Linear(512, CLASSES))
    with pytest.warns(UserWarning, match="memory budget"):
        report = replay(crash(tmp_path, "cpu", model, loader(bad=[60]), capture={"memory_budget": 2**20}))
    assert report.culprit.dataset_indices == [60]
    assert [(caveat.code, caveat.matters) for caveat in report.caveats] == [
        ("shapes_only", False),
        ("no_weights", False),
    ]
    assert "caveat" not in str(report)


def test_when_most_rows_break_the_rule_it_is_a_mismatch(device, tmp_path):
    report = replay(crash(tmp_path, device, Classifier(), loader(bad=[0, 1, 2, 4, 5, 7])))
    assert (report.verdict, report.blame, report.culprit.dataset_indices) == (
        "reproduced",
        "mismatch",
        [0, 1, 2, 4, 5, 7],
    )
    assert report.fix.startswith("6 of 64 records break this rule") and "needs 5 outputs" in report.fix


def test_a_bad_shard_after_healthy_batches_is_the_datas_fault(tmp_path):
    report = replay(crash(tmp_path, "cpu", Classifier(), loader(bad=range(24, 30))))
    assert report.culprit.dataset_indices == list(range(24, 30))


def test_a_counter_that_outgrows_its_table_blames_no_batch(device, tmp_path):
    model = Computes(lambda self, x: self.table(torch.full_like(x, self.global_step).long()), table=nn.Embedding(3, 2))
    report = replay(crash(tmp_path, device, model, DataLoader(features(), batch_size=8)))
    assert (report.step.batch_idx, report.value, report.blame, report.culprit) == (3, 3, "model", None)


def test_pythons_random_is_repeated_and_blamed(tmp_path):
    def step(self, x):
        return self.table(torch.tensor([random.randint(0, 40)])) * x.mean()

    random.seed(1)
    model = Computes(step, table=nn.Embedding(40, 2))
    report = replay(crash(tmp_path, "cpu", model, DataLoader(features(4000), batch_size=8)))
    assert (report.verdict, report.value, report.blame, report.culprit) == ("reproduced", 40, "random_draw", None)


def test_a_draw_scaled_by_the_batch_does_not_accuse_the_sample_that_it_met(tmp_path):
    def step(self, lengths):
        return self.table((torch.rand(len(lengths)) * 1.01 * lengths).long())

    torch.manual_seed(0)
    data = DataLoader(torch.full((4000,), 50.0) - torch.arange(4000) % 2, batch_size=8)
    report = replay(crash(tmp_path, "cpu", Computes(step, table=nn.Embedding(50, 2)), data))
    assert (report.blame, report.culprit) == ("random_draw", None)


class Rater(pl.LightningModule):
    def __init__(self, net, lr=0.1):
        super().__init__()
        self.net, self.lr = net, lr

    def training_step(self, batch, batch_idx):
        score = self.net(batch[0])
        return score.square().mean() + F.binary_cross_entropy(score.sigmoid(), torch.ones_like(score))

    def validation_step(self, batch, batch_idx):
        score = self.net(batch[0])
        return F.binary_cross_entropy(score.sigmoid(), torch.ones_like(score))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


class Root(nn.Module):
    def forward(self, x):
        return x.square().sum(1, keepdim=True).sqrt()


@pytest.mark.parametrize("every", [1, 10**6])
def test_a_sample_that_only_meets_a_poisoned_row_is_innocent(every, tmp_path):
    ids = torch.zeros(640, dtype=torch.long)
    ids[[13, 601]] = 1  # the first makes row 1 NaN, and the second reads it 74 steps later
    net = nn.Sequential(nn.Embedding.from_pretrained(torch.tensor([[1.0], [0.0]]), freeze=False), Root())
    data = DataLoader(TensorDataset(ids), batch_size=8)
    report = replay(crash(tmp_path, "cpu", Rater(net, 0.01), data, capture={"anchor_every": every}))
    assert (report.step.batch_idx, report.origin.module, report.origin.backward) == (75, "net.1", True)
    assert (report.culprit.step.batch_idx, report.culprit.dataset_indices) == (1, [13])


def test_a_diverging_learning_rate_accuses_nobody(device, tmp_path):
    torch.manual_seed(0)
    model = Rater(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), lr=50)
    report = replay(crash(tmp_path, device, model, DataLoader(TensorDataset(features(400)), batch_size=8)))
    assert (report.verdict, report.value, report.culprit) == ("reproduced", "nan", None)


@pytest.mark.parametrize("every", [1, 10**6])
def test_a_wild_sample_that_leaves_the_weights_huge_but_finite_is_found(every, tmp_path):
    torch.manual_seed(0)
    x = features(400)
    x[19] *= 1e5
    model, data = (
        Rater(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), 0.01),
        DataLoader(TensorDataset(x), batch_size=8),
    )
    report = replay(crash(tmp_path, "cpu", model, data, capture={"anchor_every": every}))
    assert report.step.batch_idx > 2
    assert (report.culprit.step.batch_idx, report.culprit.dataset_indices) == (2, [19])


def test_running_statistics_carry_a_nan_from_training_to_validation(device, tmp_path):
    class Forgiving(Rater):
        def training_step(self, batch, batch_idx):
            loss = self.net(batch[0]).mean()
            return loss if loss.isfinite() else None

    x = features()
    x[21, 2] = torch.nan
    loaders = [DataLoader(TensorDataset(rows), batch_size=8) for rows in (x, features())]
    report = replay(crash(tmp_path, device, Forgiving(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))), *loaders))
    assert (report.step.stage, report.origin, report.culprit.step.stage) == ("validate", None, "train")
    assert report.culprit.dataset_indices == [21]


def test_steps_that_a_gradient_scaler_skipped_do_not_poison_the_replay(gpu, tmp_path):
    class Scaled(Classifier):
        def loss(self, batch):
            scores = self.net(batch[0]) - self.net.bias
            return (
                self.criterion(scores, batch[1])
                + torch.multinomial(Root()(scores).float().t() + 1, 1).sum() * 0
                + Root()(scores).mean()
            )

    data = labelled(bad=[50])
    data.tensors[0][3] = 0  # a NaN gradient, which the scaler skips
    report = replay(crash(tmp_path, "gpu", Scaled(), DataLoader(data, batch_size=8), precision="16-mixed"))
    assert (report.op, report.culprit.dataset_indices) == ("nll_loss", [50])


def test_a_fault_in_the_backward_pass_names_its_forward_module(gpu, tmp_path):
    class Routes(torch.autograd.Function):
        @staticmethod
        def forward(context, x, ids):
            context.save_for_backward(ids)
            return x * 1

        @staticmethod
        def backward(context, gradient):
            return gradient.gather(1, context.saved_tensors[0]), None

    class Router(nn.Module):
        def forward(self, x, ids):
            return Routes.apply(x, ids)

    ids = torch.zeros(48, 4, dtype=torch.long)
    ids[29, 1] = 4
    model = Computes(lambda self, batch: self.router(batch[0] * self.scale, batch[1]), router=Router())
    report = replay(crash(tmp_path, "gpu", model, DataLoader(TensorDataset(features(), ids), batch_size=8)))
    assert (report.module, report.op, report.value, report.culprit.dataset_indices) == ("router", "gather", 4, [29])
    assert "backward" in report.problem


def test_two_samples_that_fail_only_together_are_not_accused(tmp_path):
    ids = torch.zeros(48, dtype=torch.long)
    ids[[26, 29]] = 3
    model = Computes(lambda self, batch: self.table(batch.sum(0, keepdim=True)), table=nn.Embedding(5, 2))
    report = replay(crash(tmp_path, "cpu", model, DataLoader(ids, batch_size=8)))
    assert (report.blame, report.culprit.samples, report.culprit.confirmed) == ("batch", None, None)
    assert "fail together" in report.explanation and "need 7 rows" in report.fix


def test_a_per_sample_loop_names_every_bad_sample_not_just_the_first(tmp_path):
    model = Computes(lambda self, b: torch.stack([self.table(row) for row in b[1]]), table=nn.Embedding(CLASSES, 2))
    assert replay(crash(tmp_path, "cpu", model, loader(bad=[17, 22]))).culprit.dataset_indices == [17, 22]


def test_a_batch_of_one(device, tmp_path):
    culprit = replay(crash(tmp_path, device, Classifier(), loader(bad=[5], batch_size=1))).culprit
    assert (culprit.samples, culprit.dataset_indices, culprit.confirmed) == ([0], [5], True)


def test_a_collate_function_that_drops_samples_gives_no_wrong_index(tmp_path):
    def collate(rows):
        return default_collate([row for row in rows if row[0][0] > -0.5 or row[1] == CLASSES])

    report = replay(crash(tmp_path, "cpu", Classifier(), loader(bad=[47], collate_fn=collate)))
    assert report.culprit.inputs == ["batch[1]"]
    assert report.culprit.dataset_indices == [47]


def test_combined_loaders_each_keep_their_own_indices(tmp_path):
    model = Computes(lambda self, batch: F.one_hot(batch["b"][1], CLASSES) + F.one_hot(batch["a"][1], CLASSES).sum())
    loaders = {"a": loader(shuffle=True), "b": loader(32, bad=[13], batch_size=4, shuffle=True)}
    culprit = replay(crash(tmp_path, "cpu", model, loaders)).culprit
    assert (culprit.inputs, culprit.dataset_indices) == (["batch['b'][1]"], [13])


def test_targets_that_carry_their_image_number_in_a_column(tmp_path):
    def collate(rows):
        return torch.tensor([len(row) for row in rows]) / 2, torch.cat(
            [F.pad(row, (1, 0), value=i) for i, row in enumerate(rows)]
        )

    boxes = [torch.ones(1 + i % 3, 2) for i in range(32)]
    boxes[22][1, 0] = 7
    model = Computes(lambda self, batch: F.one_hot(batch[1][:, 1].long(), 3))
    report = replay(crash(tmp_path, "cpu", model, DataLoader(boxes, batch_size=4, collate_fn=collate)))
    assert (report.culprit.dataset_indices, report.culprit.confirmed) == ([22], True)


def test_a_plain_exception_is_traced_to_its_sample_by_experiment(tmp_path):
    def step(self, batch):
        if batch[1].max() >= CLASSES:
            raise RuntimeError("unknown class")
        return batch[0]

    report = replay(crash(tmp_path, "cpu", Computes(step), loader(bad=[37])))
    assert (report.rule, report.op, report.source.code) == ("exception", None, 'raise RuntimeError("unknown class")')
    assert (report.culprit.inputs, report.culprit.dataset_indices) == (["batch[1]"], [37])


def test_a_kernel_that_the_dispatcher_never_sees(standin, tmp_path):
    class Extension(nn.Module):
        def forward(self, x):
            import standin

            with torch._C._DisableTorchDispatch():  # as from C++
                if x.max().item() > 100:
                    standin.launch_fatal_kernel()
                return x * 2

    x = features()
    x[29, 1] = 500
    model = Computes(lambda self, batch: self.extension(batch), extension=Extension())
    report = replay(crash(tmp_path, "gpu", model, DataLoader(x, batch_size=8)))
    assert (report.verdict, report.rule, report.module) == ("device_only", "kernel_fault", "extension")
    assert (report.culprit.dataset_indices, report.culprit.confirmed) == ([29], True)
    assert {pair.guilty.high for pair in report.comparisons} == {500}
    assert all(pair.healthy.high < 2 for pair in report.comparisons)
    assert "compute-sanitizer cudasafe replay" in report.advice[0].command


def test_a_replay_can_start_on_the_device(gpu, tmp_path):
    report = replay(crash(tmp_path, "gpu", Classifier(), loader(bad=[43])), device="cuda")
    assert (report.op, report.value, report.culprit.dataset_indices) == ("nll_loss", CLASSES, [43])


def test_a_device_that_is_not_there_is_a_failed_replay(tmp_path):
    report = replay(crash(tmp_path, "cpu", Classifier(), loader(bad=[43])), device="xpu")
    assert (report.verdict, report.culprit) == ("replay_failed", None)
    assert "not available" in report.explanation


def test_integer_division_by_zero_is_not_what_killed_the_device(gpu, tmp_path):
    class Divides(Classifier):
        def loss(self, batch):
            self.ratio = 7 // batch[1]
            return super().loss(batch)

    report = replay(crash(tmp_path, "gpu", Divides(), loader(bad=[43])))
    assert (report.op, report.culprit.dataset_indices) == ("nll_loss", [43])
    assert "integer_division" in [caveat.code for caveat in report.caveats]


def test_a_rule_without_an_assert_does_not_outrank_a_real_one(tmp_path, gpu):
    class Both(Classifier):
        def loss(self, batch):
            if not self.replaying():  # a real device may well survive this; the stand-in never does
                return super().loss(batch)
            stray = (batch[1] * 3 - 1).clamp(min=1)[:, None]
            F.ctc_loss(torch.zeros(4, 8, 10), stray, [4] * 8, [1] * 8)
            return super().loss(batch)

        def replaying(self, trainer_process=os.getpid()):  # noqa: B008
            return os.getpid() != trainer_process

    assert replay(crash(tmp_path, "gpu", Both(), loader(bad=[43]))).op == "nll_loss"


class DiffersInReplay(Classifier):
    """Does `trial_error(batch)` in any process but the one that built it."""

    def __init__(self, trial_error):
        super().__init__()
        self.trial_error, self.home = trial_error, os.getpid()

    def loss(self, batch):
        if os.getpid() != self.home:
            self.trial_error(batch)
        return super().loss(batch)


@pytest.mark.parametrize(
    ("trial_error", "reason"),
    [
        (lambda batch: os.kill(os.getpid(), signal.SIGSEGV), "SIGSEGV"),
        (lambda batch: time.sleep(600), "did not finish"),
        (lambda batch: F.one_hot(batch[1] + 9, 4), "healthy in the run"),
    ],
)
@pytest.mark.parametrize("every", [1, 10**6])
def test_a_replay_that_fails_for_its_own_reasons_blames_nobody(trial_error, reason, every, tmp_path):
    bundle = crash(tmp_path, "cpu", DiffersInReplay(trial_error), loader(bad=[43]), capture={"anchor_every": every})
    report = replay(bundle, time_limit=2 if reason == "did not finish" else 120)
    assert (report.verdict, report.culprit, report.op) == ("replay_failed", None, None)
    assert reason in report.explanation
    assert [(part.name, part.shape, part.dtype, part.nans) for part in report.batch] == [
        ("batch[0]", [8, 6], "float32", 0),
        ("batch[1]", [8], "int64", 0),
    ]
    assert report.batch[1].high == CLASSES


def test_another_failure_than_the_runs_accuses_nobody(tmp_path):
    model = DiffersInReplay(lambda batch: [0] * CLASSES and {0: 0, 1: 0, 2: 0, 3: 0}[int(batch[1].max())])
    report = replay(crash(tmp_path, "cpu", model, loader(bad=[43])))
    assert (report.verdict, report.culprit) == ("different_failure", None)
    assert "KeyError" in report.problem


def test_a_transient_fault_lists_its_suspects_and_what_to_try(standin, tmp_path):
    home = os.getpid()

    class Glitch(pl.Callback):
        def on_before_backward(self, trainer, module, loss):
            if trainer.global_step == 20 and os.getpid() == home:
                standin.launch_fatal_kernel()

    trail_by(60)
    report = replay(crash(tmp_path, "gpu", Classifier(), loader(400), callbacks=[Glitch()]))
    assert (report.verdict, report.step, report.culprit, report.origin) == ("not_reproduced", None, None, None)
    assert 20 in [step.batch_idx for step in report.suspects] and len(report.suspects) < 6
    assert "CUDA_LAUNCH_BLOCKING" in report.advice[0].text


def test_masks_and_missing_values_that_every_sample_holds_are_not_the_origin(device, tmp_path):
    class Attends(nn.Module):
        def forward(self, x, bias, gappy):
            weights = (x + bias).softmax(1) * ~gappy.isnan()
            return (weights * x).sum(1, keepdim=True)

    def step(self, batch):
        rate = self.log_odds(self.attends(*batch))
        return F.binary_cross_entropy(rate.sigmoid(), torch.ones_like(rate))

    class Log(nn.Module):
        def forward(self, x):
            return x.log()

    x, bias, gappy = features(), torch.zeros(48, 4), torch.zeros(48, 4)
    x[29] *= -1
    bias[:, 3], gappy[:, 2] = -torch.inf, torch.nan
    data = DataLoader(TensorDataset(x, bias, gappy), batch_size=8)
    report = replay(crash(tmp_path, device, Computes(step, attends=Attends(), log_odds=Log()), data))
    assert (report.origin.module, report.origin.op) == ("log_odds", "log")
    assert (report.culprit.inputs, report.culprit.dataset_indices) == (["batch[0]"], [29])


@pytest.mark.parametrize("seed", range(6))
def test_the_first_ordinary_sample_to_overflow_is_not_accused(seed, tmp_path):
    class Grows(Computes):
        def on_train_batch_end(self, *arguments):
            self.scale.data *= 1.02

    def step(self, x):
        return torch.multinomial((x * self.scale * 50).exp(), 1) * 0

    torch.manual_seed(seed)
    report = replay(crash(tmp_path, "cpu", Grows(step), DataLoader(torch.rand(400, 2) + 0.5, batch_size=4)))
    assert (report.value, report.origin.op, report.blame, report.culprit) == ("inf", "exp", "model", None)
