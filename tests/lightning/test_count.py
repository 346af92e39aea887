"""The report counts the records that share a fault, and its advice follows the count."""

import json
import os
import tracemalloc
from dataclasses import astuple
from pathlib import Path

import pytest
import torch
from support import Computes, cudasafe, trainer
from support.planted import Classifier, assert_proves, bundles
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_cudasafe import CudaSafeCallback, load_bundle, replay
from lightning_cudasafe._bundle import revive
from lightning_cudasafe._data.screening import Question, in_dataset
from lightning_cudasafe._recover.policy import refusal

RARE = list(range(45, 1000, 50))  # 20 of 1,000


def diagnosed(model, dataset, **options):
    with pytest.raises((RuntimeError, IndexError)):
        trainer("cpu", CudaSafeCallback("bundles", diagnose=False, **options)).fit(model, DataLoader(dataset, 16))
    (bundle,) = bundles("bundles")
    return replay(bundle)


def why_a_job_stops(report):
    return refusal(report, skipped=[], new=1, length=1000, max_skipped=None)


def with_a_tenth_class(indices):
    labels = torch.arange(1000) % 9
    labels[indices] = 9
    return TensorDataset(torch.zeros(1000, 6), labels)


def reader():
    """Its positions count the tokens, and it can take 12."""
    return Computes(lambda self, batch: self.positions((batch[0] > 0).cumsum(1)), positions=nn.Embedding(13, 2))


def with_long_texts(indices):
    lengths = 4 + torch.arange(1000) % 9
    lengths[indices] = 15
    return TensorDataset((torch.arange(16) < lengths[:, None]).long())


def test_a_rare_class_is_counted_in_full_and_neither_the_report_nor_a_scan_offers_it_for_skipping():
    dataset = with_a_tenth_class(RARE)
    dataset.tensors[1][RARE[-1]] = 10
    report = diagnosed(Classifier(classes=9), dataset, recover=True)
    assert_proves(report, 45)
    assert astuple(report.prevalence) == (20, 1000, True)
    assert report.fix.startswith("20 of 1,000 records break this rule")
    assert "needs 11 outputs" in report.fix and "drop" not in report.fix
    assert "skip 20 records" in why_a_job_stops(report)

    torch.save(dataset.tensors, "data.pt")
    Path("train.py").write_text(
        "import torch\n"
        "from support import trainer\n"
        "from support.planted import Classifier\n"
        "from torch.utils.data import DataLoader, TensorDataset\n"
        "trainer('cpu').fit(Classifier(classes=9), DataLoader(TensorDataset(*torch.load('data.pt')), 16))\n"
    )
    said = cudasafe("scan", report.bundle, "train.py").stdout
    assert json.loads(Path("bad.json").read_text())["by_loader"] == {"train": RARE}
    assert said.index("the model and the data disagree") < said.index("skip=")


def test_an_ordinary_bundle_holds_a_sample_which_is_enough_for_the_advice():
    report = diagnosed(Classifier(classes=9), with_a_tenth_class(RARE))
    (dataset_sample,) = Path(report.bundle).glob("census-*")
    assert len(revive.load(dataset_sample)["indices"]) <= 256
    assert not report.prevalence.complete and report.prevalence.records < 20
    assert "that were checked" in report.fix and "drop" not in report.fix
    assert report.fix.index("needs 10 outputs") < report.fix.index("skip")


def test_a_computed_value_is_counted_by_trials():
    report = diagnosed(reader(), with_long_texts(RARE[::4]), recover=True)
    assert (report.blame, astuple(report.prevalence)) == ("mismatch", (5, 1000, True))
    assert "position table to 16 rows" in report.fix
    assert "skip 5 records" in why_a_job_stops(report)


def test_a_job_with_three_bad_records_may_skip_them():
    report = diagnosed(reader(), with_long_texts([45, 46, 900]), recover=True)
    assert astuple(report.prevalence) == (3, 1000, True)
    assert report.fix.index("skip") < report.fix.index("position table")
    assert why_a_job_stops(report) is None


def test_records_whose_value_the_step_masks_are_not_counted():
    ids = torch.arange(200) % 9
    ids[100::10] = ids[45] = -1
    is_known = ids >= 0
    is_known[45] = True
    model = Computes(lambda self, batch: self.table(batch[0].masked_fill(~batch[1], 0)), table=nn.Embedding(9, 2))
    report = diagnosed(model, TensorDataset(ids, is_known), recover=True)
    assert astuple(report.prevalence) == (1, 200, True)
    assert report.fix.startswith("If this record is wrong, correct or skip it. ") and "mask" in report.fix


def test_records_that_are_skipped_are_not_counted_and_the_others_are_listed():
    report = diagnosed(Classifier(classes=9), with_a_tenth_class(RARE), recover=True, skip={"train": RARE[2:]})
    assert astuple(report.prevalence) == (2, 982, True)
    assert [astuple(trigger) for trigger in report.triggers] == [(45, 9), (95, 9)]
    assert "needs 10 outputs" in report.model_fix and "record" not in report.model_fix
    assert why_a_job_stops(report) is None


def crashed(model, dataset, **options):
    """The report of a run that diagnoses itself."""
    callback = CudaSafeCallback("bundles", **options)
    with pytest.raises(IndexError):
        trainer("cpu", callback).fit(model, DataLoader(dataset, 16))
    return callback.report


def test_the_crashed_run_counts_its_whole_dataset_and_its_bundle_keeps_only_the_result():
    report = crashed(Classifier(classes=9), with_a_tenth_class(RARE))
    assert_proves(report, 45)
    assert (report.blame, astuple(report.prevalence), report.needed_size) == ("mismatch", (20, 1000, True), 10)
    assert (astuple(report.valid), [each.dataset_index for each in report.triggers]) == ((0, 8, -100), RARE)
    assert not list(Path(report.bundle).glob("census-*"))
    assert replay(report.bundle) == report == load_bundle(report.bundle).report


def test_the_crashed_run_lends_its_records_for_trials_of_a_computed_value():
    report = crashed(reader(), with_long_texts([45, 900]))
    assert (report.blame, astuple(report.prevalence), report.needed_size) == ("sample", (2, 1000, True), 16)


def triples(bad_heads, bad_tails):
    """A head, a relation and a tail. The relations have a larger table of their own."""
    rows = torch.stack([torch.arange(200) % 9, torch.arange(200) % 40, torch.arange(200) % 7], 1)
    rows[bad_heads, 0] = 9
    rows[bad_tails, 2] = 11
    return rows


ONE_TABLE_FOR_TWO_FIELDS = {
    "columns": (
        lambda rows: rows,
        lambda self, rows: self.table(rows[:, 0]) + self.relations(rows[:, 1]) - self.table(rows[:, 2]),
        ["batch[..., [0, 2]]"],
    ),
    "tensors in one call": (
        lambda rows: TensorDataset(*rows.unbind(1)),
        lambda self, batch: self.table(torch.cat([batch[0], batch[2]])).sum() + self.relations(batch[1]),
        ["batch[0]", "batch[2]"],
    ),
    "a plain tensor": (
        lambda rows: TensorDataset(*rows.unbind(1)),
        lambda self, batch: self.table.weight[batch[0]] + self.relations.weight[batch[1]] - self.table.weight[batch[2]],
        ["batch[0]", "batch[2]"],
    ),
    "one_hot": (
        lambda rows: rows,
        lambda self, rows: sum(nn.functional.one_hot(rows[:, at], n).sum() for at, n in enumerate([9, 40, 9])),
        ["batch[..., [0, 2]]"],
    ),
}


@pytest.mark.parametrize(
    ("way", "heads", "tails"),
    [*((way, [45, 150], [90, 150, 199]) for way in ONE_TABLE_FOR_TWO_FIELDS), ("columns", [0, 3], [1, 8, 15, 99])],
)
def test_every_field_that_indexes_the_table_is_counted_and_no_other(way, heads, tails):
    dataset, step, fields = ONE_TABLE_FOR_TWO_FIELDS[way]
    model = Computes(step, table=nn.Embedding(9, 2), relations=nn.Embedding(40, 2))
    report = diagnosed(model, dataset(triples(heads, tails)), recover=True)
    assert [each.dataset_index for each in report.triggers] == sorted({*heads, *tails})
    assert (report.prevalence.complete, report.needed_size, report.culprit.confirmed) == (True, 12, True)
    assert list(map(str, report.checked_fields)) == fields and "needs 12" in report.fix and "or more" not in report.fix


def test_a_value_beyond_the_steps_slice_is_not_counted_and_the_report_says_that_there_may_be_more():
    ids = torch.ones(200, 8, dtype=torch.long)
    ids[[45, 100], 1] = 9
    ids[[45, 150], 6] = 20
    model = Computes(lambda self, batch: self.table(batch[:, :3]), table=nn.Embedding(9, 2))
    report = diagnosed(model, ids, recover=True)
    assert [each.dataset_index for each in report.triggers] == [45, 100]
    assert "needs 10 rows or more" in report.fix and "lower_bound" in [caveat.code for caveat in report.caveats]


@pytest.mark.parametrize(("first", "others"), [(9, [255]), (255, [9])])
def test_the_fix_says_which_values_it_would_leave(first, others):
    dataset = with_a_tenth_class(RARE)
    dataset.tensors[1][RARE[1::2]] = others[0]
    dataset.tensors[1][RARE[::2]] = first
    report = diagnosed(Classifier(classes=9), dataset, recover=True)
    assert (report.prevalence.records, report.other_values) == (20, others)
    assert f"also holds {others[0]}," in report.fix


def test_the_fix_names_the_layers_of_that_size_and_no_others():
    layers = {"table": nn.Embedding(9, 4), "hidden": nn.Linear(4, 5), "head": nn.Linear(5, 9)}
    model = Computes(lambda self, batch: self.head(self.hidden(self.table(batch[1]))), **layers)
    assert "Other layers of size 9: 'head'." in diagnosed(model, with_a_tenth_class([45])).fix


def test_a_label_that_is_a_position_is_not_only_blamed_on_a_head():
    starts = torch.arange(64) % 7
    starts[45] = 30
    model = Computes(lambda self, batch: nn.functional.cross_entropy(batch[0] * self.scale, batch[1]))
    report = diagnosed(model, TensorDataset(torch.ones(64, 7, dtype=torch.long), starts))
    assert "is a position in batch[0], which is 7 long" in report.fix


class FirstHalf:
    def __iter__(self):
        return iter(torch.arange(496).view(-1, 16).tolist())

    def __len__(self):
        return 31


def test_records_that_the_users_sampler_holds_back_are_not_counted():
    loader = DataLoader(with_a_tenth_class([45, *range(496, 1000)]), batch_sampler=FirstHalf())
    callback = CudaSafeCallback("bundles")
    with pytest.raises(IndexError):
        trainer("cpu", callback).fit(Classifier(classes=9), loader)
    assert (callback.report.blame, astuple(callback.report.prevalence)) == ("sample", (1, 496, False))


class Lazy(Dataset):
    """Ten million records, of which 1 in 50 has the tenth class. `on_read` sees those that only a count reaches."""

    def __init__(self, on_read=bool):
        self.on_read = on_read

    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        if index > 1000:
            self.on_read(index)
        return torch.zeros(6), 9 if index % 50 == 45 else index % 9


def test_a_long_count_comes_after_the_first_report_and_stops_at_the_time_limit(capfd, monkeypatch):
    def look_for_the_report(index):
        if not Path("seen").exists():
            Path("seen").write_text(next(Path().glob("bundles/*/report.json")).read_text())

    monkeypatch.setattr("lightning_cudasafe._launch.datasets._BRIEF", 0)
    report = crashed(Classifier(classes=9), Lazy(look_for_the_report), time_limit=10)
    assert json.loads(Path("seen").read_text())["culprit"]["dataset_indices"] == [45]
    assert "dataset index 45" in capfd.readouterr().err.partition("still being counted")[0]
    assert (report.blame, report.prevalence.complete, report.caveats) == ("mismatch", False, [])
    assert report.prevalence.records / report.prevalence.of == pytest.approx(0.02, abs=0.01)


def test_a_record_that_kills_its_reader_costs_only_the_count():
    report = crashed(Classifier(classes=9), Lazy(os._exit))
    assert_proves(report, 45)
    assert report.prevalence is None and "needs 10 outputs" in report.fix


def test_the_pass_takes_no_memory_for_the_records_that_it_has_not_read():
    report = diagnosed(Classifier(classes=9), Lazy())
    tracemalloc.start()
    suspects = in_dataset({0: DataLoader(Lazy(), 16, shuffle=True)}, Path(report.bundle), Question(report, 0.5))
    assert suspects.cleared and tracemalloc.get_traced_memory()[1] < 5 * 2**20  # under a byte for each record
