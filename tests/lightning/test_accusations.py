"""Nobody innocent is accused. Where the true index is hard to know, naming none is an honest answer."""

import random
import re
from functools import partial

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from support import crash
from support.planted import BAD, BAD_LABEL, Classifier, accused, labelled, loader
from support.rig.gpu import trail_by
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

from lightning_cudasafe import bisect_epoch, replay


@pytest.fixture(autouse=True)
def seeded():
    pl.seed_everything(0, verbose=False)


def assert_accuses_nobody(report):
    assert accused(report) is None
    assert not (report.culprit and report.culprit.samples)
    assert report.blame != "sample"


class Items(Dataset):
    def __init__(self):
        self.items = labelled(bad=[BAD])

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class Unreadable(Items):
    """Item 17 reads as None: always, or only the first time."""

    def __init__(self, always):
        super().__init__()
        self.always, self.has_failed = always, False

    def __getitem__(self, index):
        if index == 17 and (self.always or not self.has_failed):
            self.has_failed = True
            return None
        return self.items[index]


class Retries(Items):
    """The first read of item 10 fails, and the item drawn in its place is the bad one."""

    has_failed = False

    def __getitem__(self, index):
        if index == 10 and not self.has_failed:
            self.has_failed, index = True, BAD
        return self.items[index]


class TakesTheNext(Items):
    def __getitem__(self, index):
        return self[BAD] if index == 10 else self.items[index]


class SkipsWhatFails(Items):
    def __init__(self):
        self.items = Unreadable(always=True)

    def __getitem__(self, index):
        return self.items[index] or self.items[BAD]


class BorrowsALabel(Items):
    """As CutMix does, from a partner that it draws. In the run, that of item 10 is the bad one."""

    has_drawn_it = False

    def __getitem__(self, index):
        partner = BAD if index == 10 and not self.has_drawn_it else int(torch.randint(BAD, ()))
        self.has_drawn_it |= partner == BAD
        return self.items.tensors[0][index], self.items.tensors[1][partner]


class ReadsInOrder(Items):
    def __getitems__(self, indices):
        return [self.items[index] for index in sorted(indices)]  # as HDF5 requires


class Slices(Items):
    def __getitem__(self, key):
        start, stop = key
        return self.items[start:stop]


class SortingLoader(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            order = batch[0][:, 0].argsort()
            batch[:] = [tensor[order] for tensor in batch]
            yield batch


class Embeds(Classifier):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 2)

    def training_step(self, batch, batch_idx):
        return self.table(batch[0]).mean()


def documents(lengths):
    rows = [torch.randint(1, 50, (length,)) for length in lengths]
    rows[BAD][1] = BAD_LABEL
    return rows


def longest_first(items):
    """With equal lengths, this reverses the batch."""
    order = np.argsort([len(item[0]) for item in items], kind="stable")[::-1]
    return default_collate([items[at] for at in order])


def padded_longest_first(rows):
    rows = sorted(rows, key=len)[::-1]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])


def refilled(items):
    good = [item for item in items if item is not None]
    return default_collate(good + good[: len(items) - len(good)])


def packed(rows):
    """Joined, and cut into as many rows as the batch has items."""
    tokens = torch.cat(rows)
    return F.pad(tokens, (0, 96 - len(tokens))).view(8, 12), torch.tensor([len(row) for row in rows])


REORDERED = {
    "longest_first": lambda: (Classifier(), DataLoader(Items(), 8, collate_fn=longest_first)),
    "padded_longest_first": lambda: (Embeds(), DataLoader(documents([6] * 48), 8, collate_fn=padded_longest_first)),
    "unreadable_item_refilled": lambda: (Classifier(), DataLoader(Unreadable(always=True), 8, collate_fn=refilled)),
    "failed_read_refilled": lambda: (Classifier(), DataLoader(Unreadable(always=False), 8, collate_fn=refilled)),
    "failed_read_redrawn": lambda: (Classifier(), DataLoader(Retries(), 8)),
    "dataset_asks_itself_again": lambda: (Classifier(), DataLoader(TakesTheNext(), 8)),
    "wrapper_asks_again": lambda: (Classifier(), DataLoader(SkipsWhatFails(), 8, collate_fn=longest_first)),
    "dataset_mixes_records": lambda: (Classifier(), DataLoader(BorrowsALabel(), 8)),
    "getitems_sorts": lambda: (Classifier(), DataLoader(ReadsInOrder(), 8, sampler=range(47, -1, -1))),
    "getitems_sorts_with_own_collate": lambda: (
        Classifier(),
        DataLoader(ReadsInOrder(), 8, sampler=range(47, -1, -1), collate_fn=lambda items: default_collate(items)),
    ),
    "packed_rows": lambda: (Embeds(), DataLoader(documents(3 + i * 7 % 9 for i in range(48)), 8, collate_fn=packed)),
    "loader_sorts_in_place": lambda: (Classifier(), SortingLoader(Items(), 8)),
}


# The dataset gave the bad record for another index, so the sample is all that can be named.
GIVEN_FOR_ANOTHER = {"failed_read_redrawn", "dataset_asks_itself_again", "dataset_mixes_records", "wrapper_asks_again"}


@pytest.mark.parametrize("case", REORDERED)
def test_the_index_is_true_or_absent_when_rows_are_not_the_samplers_indices(tmp_path, case):
    report = replay(crash(tmp_path, "cpu", *REORDERED[case]()))
    assert (report.verdict, report.value) == ("reproduced", BAD_LABEL)
    assert accused(report) == (None if case in GIVEN_FOR_ANOTHER else [BAD])


def test_a_key_of_start_and_stop_is_not_taken_for_two_samples(tmp_path):
    data = DataLoader(Slices(), batch_size=None, sampler=[(at, at + 8) for at in range(0, 48, 8)])
    report = replay(crash(tmp_path, "cpu", Classifier(), data))
    assert (report.verdict, report.value) == ("reproduced", BAD_LABEL)
    assert (report.culprit.samples, accused(report)) == ([BAD % 8], None)  # its keys are no indices


PARTNERS = {
    "roll": lambda n: torch.arange(n).roll(1),
    "flip": lambda n: torch.arange(n).flip(0),
    "random": torch.randperm,
}


def mixup(partners, items):
    x, y = default_collate(items)
    other = PARTNERS[partners](len(items))
    return 0.7 * x + 0.3 * x[other], y, y[other]


class Mixed(Classifier):
    def training_step(self, batch, batch_idx):
        return 0.7 * self.loss(batch) + 0.3 * self.loss([batch[0], batch[2]])


class Binary(Classifier):
    def loss(self, batch):
        return F.binary_cross_entropy(self.net(batch[0])[:, 0].sigmoid(), (batch[1] % 2).float())


@pytest.mark.parametrize(
    ("fault", "partners"), [("label", "roll"), ("label", "flip"), ("label", "random"), ("nan", "roll")]
)
def test_the_mixup_partner_of_a_bad_item_is_not_accused(tmp_path, fault, partners):
    """The collate function mixes, so one item feeds two rows."""
    model, data = (Mixed(), labelled(bad=[BAD])) if fault == "label" else (Binary(), labelled())
    if fault == "nan":
        data.tensors[0][BAD, 1] = torch.nan
    report = replay(crash(tmp_path, "cpu", model, DataLoader(data, 8, collate_fn=partial(mixup, partners))))
    assert report.verdict == "reproduced"
    assert accused(report) == [BAD]


class HeadFromEpochOne(Classifier):
    """Every item has already passed once when the head that is too small comes into use."""

    def __init__(self, outputs):
        super().__init__(classes=10)
        self.head = nn.Linear(6, outputs)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (F.cross_entropy(self.head(batch[0]), batch[1]) if self.current_epoch else 0)


class OffsetFromStepFour(Classifier):
    def training_step(self, batch, batch_idx):
        return self.loss([batch[0], batch[1] + (5 if self.global_step >= 4 else 0)])


class MeanOverPositives(Classifier):
    """0/0 in a batch that happens to have no positive."""

    def training_step(self, batch, batch_idx):
        positive = (batch[1] < 2).float()
        mean = (self.net(batch[0])[:, 0].sigmoid() * positive).sum() / positive.sum()
        return F.binary_cross_entropy(mean, torch.ones(()))


class NeverEmptied(Classifier):
    """Its store overflows at whichever item comes next."""

    def __init__(self):
        super().__init__(classes=10)
        self.register_buffer("store", torch.zeros(7, 6))
        self.register_buffer("used", torch.tensor(0))

    def training_step(self, batch, batch_idx):
        kept = batch[0][batch[1] == 0]
        self.store[self.used + torch.arange(len(kept))] = kept
        self.used += len(kept)
        return self.loss(batch)


FAULTY_MODELS = {
    "late_head_of_three": lambda: HeadFromEpochOne(3),
    "late_head_of_one": lambda: HeadFromEpochOne(1),
    "late_label_offset": lambda: OffsetFromStepFour(classes=10),
    "batch_without_a_positive": lambda: MeanOverPositives(classes=10),
    "store_fills_up": NeverEmptied,
}


@pytest.mark.parametrize("case", FAULTY_MODELS)
def test_clean_data_is_not_accused_of_the_models_fault(tmp_path, case):
    report = replay(crash(tmp_path, "cpu", FAULTY_MODELS[case](), loader(classes=10), max_epochs=2))
    assert report.verdict == "reproduced"
    assert_accuses_nobody(report)


class MasksUnlabelled(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        batch[1].masked_fill_(batch[1] == 255, -100)


@pytest.mark.parametrize("bad", [21, 29])
def test_a_label_that_a_callback_masks_is_not_accused(tmp_path, device, bad):
    """Item 18 is harmless in the run. The bad item is in its batch, or in the next."""
    trail_by(100)
    data = labelled(bad=[bad])
    data.tensors[1][18] = 255
    report = replay(crash(tmp_path, device, Classifier(), DataLoader(data, 8), callbacks=[MasksUnlabelled()]))
    assert accused(report) == [bad]


class ZeroesNanGradients(pl.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        for parameter in module.parameters():
            parameter.grad.nan_to_num_(0, 0, 0)


class Weighted(Binary):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self.net(batch[0])[:, 0] * batch[2].log()).mean()


def weighted_items():
    """Item 10 gives NaN gradients, and item 29 a NaN probability."""
    x, y = labelled().tensors
    weights = torch.full((48,), 2.0)
    weights[10], x[29, 0] = -1, torch.nan
    return DataLoader(list(zip(x, y, weights, strict=True)), 8)


def test_an_item_whose_nan_gradients_a_callback_zeroes_is_not_accused(tmp_path, gpu):
    trail_by(100)
    report = replay(crash(tmp_path, "gpu", Weighted(), weighted_items(), callbacks=[ZeroesNanGradients()]))
    assert accused(report) == [29]


class DrawsAPosition(Embeds):
    def draw(self, size):
        return torch.from_numpy(np.random.rand(size))

    def training_step(self, lengths, batch_idx):
        return self.table((self.draw(len(lengths)) * 1.01 * lengths).long()).mean()


def test_a_faulty_numpy_draw_is_blamed_on_the_draw(tmp_path):
    """Every length is valid, and the step passes with other seeds, as it would with `torch.rand`."""
    lengths = torch.randint(20, 51, (40000,), generator=torch.Generator().manual_seed(0)).float()
    report = replay(crash(tmp_path, "cpu", DrawsAPosition(), DataLoader(lengths, 8)))
    assert_accuses_nobody(report)
    assert report.blame == "random_draw"


class Diverged(Classifier):
    """Its weight has grown so far that the largest of the ordinary inputs overflow."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(59.4))

    def training_step(self, x, batch_idx):
        (x * self.scale).exp().multinomial(1)
        return self.scale * 0


def test_a_bisect_accuses_nobody_of_diverged_weights():
    data = torch.rand(400, 2, generator=torch.Generator().manual_seed(3)) + 0.5
    result = bisect_epoch(Diverged(), DataLoader(data, 8), trainer_kwargs={"accelerator": "cpu"})
    assert result.verdict == "reproduced"
    assert_accuses_nobody(result.report)
    assert not result.dataset_indices
    assert not any(result.by_loader.values())


class Samples(Classifier):
    """Its sampling weights are float32 under CUDA's autocast, and float16 under the CPU's."""

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 4, bias=False)
        nn.init.eye_(self.net.weight)

    def weights(self, x):
        return self.net(x).exp()

    def training_step(self, x, batch_idx):
        in_half = F.linear(x, torch.tensor([[0, 0, 0, 2e4]], device=x.device))
        torch.multinomial((self.weights(x) + in_half).detach(), 1)
        return self.net(x).float().square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


class SamplesOutsideAutocast(Samples):
    def weights(self, x):
        with torch.autocast("cuda", enabled=False):
            return (x @ x.T * 1000).abs()


class CatchesAMiss(Samples):
    def training_step(self, x, batch_idx):
        try:
            scale = float(torch.ones(10)[x[:, 2].long().cpu()].mean())
        except IndexError:
            scale = 1.0
        return self.net(x).square().mean() * scale


def one_large_item():
    """Item 21, in batch 5, trains without trouble on the device."""
    x = torch.rand(64, 4)
    x[21, 2] = 14.0
    return x


@pytest.mark.parametrize("model", [Samples, SamplesOutsideAutocast])
def test_an_item_that_overflows_only_under_the_cpus_autocast_is_not_accused(tmp_path, gpu, model):
    """Item 22 does overflow on the device."""
    trail_by(0)
    x = one_large_item()
    x[22, 3] = 50.0
    report = replay(crash(tmp_path, "gpu", model(), DataLoader(x, 4), precision="16-mixed"))
    assert report.verdict in ("reproduced", "device_only")
    assert accused(report) == [22]


class BreaksTheHardware(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        import standin

        if batch_idx == 5:
            standin.launch_fatal_kernel(214)


@pytest.mark.parametrize(
    ("model", "precision"), [(Samples, "16-mixed"), (SamplesOutsideAutocast, "16-mixed"), (CatchesAMiss, "32-true")]
)
def test_a_hardware_error_is_shown_and_no_sample_is_accused_of_it(tmp_path, standin, model, precision):
    trail_by(0)
    data = DataLoader(one_large_item(), 4)
    report = replay(crash(tmp_path, "gpu", model(), data, precision=precision, callbacks=[BreaksTheHardware()]))
    assert_accuses_nobody(report)
    assert "ECC" in str(report)


def test_the_fix_does_not_replace_an_ignore_index_that_the_labels_use(tmp_path):
    """With `ignore_index=-1`, the run would crash on -100 instead."""
    data = labelled()
    data.tensors[1][::4], data.tensors[1][BAD] = -100, -1
    report = replay(crash(tmp_path, "cpu", Classifier(), DataLoader(data, 8)))
    assert accused(report) == [BAD]
    assert not re.search(r"ignore_index=-1\b", report.fix)


class Windows(Dataset):
    """It draws a row whatever it is asked for, as a language model's loader does."""

    def __init__(self):
        self.rows = documents([6] * 48)

    def __len__(self):
        return 480

    def __getitem__(self, index):
        return (random.choice(self.rows),)


def test_no_index_is_named_in_a_dataset_that_draws_at_random(tmp_path):
    report = replay(crash(tmp_path, "cpu", Embeds(), DataLoader(Windows(), 8)))
    assert (report.blame, report.culprit.dataset_indices, report.culprit.confirmed) == ("sample", None, None)
    assert "skip" not in report.fix


def test_a_flat_batch_with_offsets_gives_the_sample_its_own_place(tmp_path):
    class Bags(Embeds):
        def training_step(self, batch, batch_idx):
            return F.embedding_bag(batch[0], self.table.weight, batch[1]).mean()

    def collate(texts):
        return torch.cat(texts), torch.tensor([0, *map(len, texts[:-1])]).cumsum(0)

    texts = [torch.arange(2 + index % 5) for index in range(48)]
    texts[21][1] = -1
    culprit = replay(crash(tmp_path, "cpu", Bags(), DataLoader(texts, 8, collate_fn=collate))).culprit
    assert (culprit.samples, culprit.dataset_indices, culprit.confirmed) == ([5], [21], True)


def test_an_edge_that_the_collate_function_has_shifted_is_still_its_records(tmp_path):
    class Graphs(Embeds):
        def training_step(self, batch, batch_idx):
            return self.table(batch[0])[batch[1]].mean()

    def collate(graphs):
        return torch.arange(4 * len(graphs)), torch.cat([edges + 4 * at for at, edges in enumerate(graphs)])

    graphs = [torch.arange(3) for _ in range(48)]
    graphs[21][1] = 5000
    report = replay(crash(tmp_path, "cpu", Graphs(), DataLoader(graphs, 8, collate_fn=collate)))
    assert (report.value, report.culprit.dataset_indices, report.culprit.confirmed) == (5020, [21], True)
    assert "padding" not in report.fix


def test_a_chain_begins_with_an_element_that_takes_its_route(tmp_path):
    class Positions(Embeds):
        def training_step(self, tokens, batch_idx):
            keep = tokens.ne(0).long()
            return self.table(keep.cumsum(1) * keep).mean()

    tokens = torch.ones(48, 60, dtype=torch.long).tril(9)[:1].repeat(48, 1)
    tokens[21] = 1
    tokens[21, 8] = 28
    chain = replay(crash(tmp_path, "cpu", Positions(), DataLoader(tokens, 8))).chain
    assert [link.name for link in chain if link.name != "int64"] == ["batch[5, 49]", "ne", "mul"]


class LooksUpACell(Embeds):
    def training_step(self, cells, batch_idx):
        return self.table(cells[:, 0] * 10 + cells[:, 1]).mean()


def chain_for_cell(cell, tmp_path, healthy=((0, 9), (4, 0), (2, 5))):
    cells = torch.tensor(healthy).repeat(16, 1)
    cells[21] = torch.tensor(cell)
    report = replay(crash(tmp_path, "cpu", LooksUpACell(), DataLoader(cells, 8)))
    assert accused(report) == [21]
    return [(link.name, link.value) for link in report.chain]


@pytest.mark.parametrize(
    ("cell", "chain"),
    [
        ((12, 3), [("batch[5, 0]", 12), ("mul", 120), ("add", 123)]),
        ((5, 8), [("batch[5, 0]", 5), ("mul", 50), ("add", 58)]),
        ((4, -70), [("batch[5, 1]", -70), ("add", -30)]),
    ],
    ids=["unlike the field", "unlike its column", "the other side"],
)
def test_a_chain_begins_with_the_side_of_a_sum_that_is_unlike_the_healthy_values(cell, chain, tmp_path):
    assert chain_for_cell(cell, tmp_path) == chain


def test_a_chain_names_no_element_if_both_sides_of_a_sum_are_ordinary(tmp_path):
    assert chain_for_cell((4, 15), tmp_path, healthy=((0, 19), (4, 0), (2, 5))) == [("batch", None), ("add", 55)]


class FillsABuffer(Embeds):
    def training_step(self, lengths, batch_idx):
        return self.table(lengths.cumsum(0)).mean()


def test_records_that_pass_a_limit_together_are_not_accused(tmp_path):
    lengths = torch.full((48,), 5)
    lengths[BAD] = 20
    report = replay(crash(tmp_path, "cpu", FillsABuffer(), DataLoader(lengths, 8)))
    assert_accuses_nobody(report)
    assert "fail together" in report.explanation and "need 56 rows" in report.fix


def test_packed_texts_that_each_fit_are_not_called_too_long(tmp_path):
    class Packs(Embeds):
        def training_step(self, batch, batch_idx):
            return self.table(torch.arange(int((batch[0] > 0).sum()))).mean()

    texts = [torch.ones(30 if at == BAD else 4, dtype=torch.long) for at in range(48)]
    report = replay(crash(tmp_path, "cpu", Packs(), DataLoader(texts, 8, collate_fn=padded_longest_first)))
    assert_accuses_nobody(report)
    assert "fail together" in report.explanation and "too long" not in report.fix
