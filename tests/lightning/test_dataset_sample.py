"""A fault that many records share is a mismatch. Records that only look like the bad one are not counted."""

import json
import os
import threading
import time
from dataclasses import astuple

import pytest
import torch
from support import Computes, crash
from support.planted import assert_proves
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, TensorDataset, default_collate

from lightning_cudasafe import replay

first_or_later = pytest.mark.parametrize("first_bad", [3, 27], ids=["first step", "later step"])


def integers(*highs, rows=()):
    """96 records, with a column for each bound."""
    generator = torch.Generator().manual_seed(0)
    return torch.stack([torch.randint(high, (96, *rows), generator=generator) for high in highs], -1)


def report_of(folder, records, step, *table_sizes, **options):
    model = Computes(step, tables=nn.ModuleList(nn.Embedding(size, 2) for size in table_sizes), norm=nn.BatchNorm1d(2))
    loader = records if isinstance(records, DataLoader) else DataLoader(list(records), batch_size=8)
    return replay(crash(folder, "cpu", model, loader), **options)


def with_a_common_tenth_class():
    labels = integers(10)[:, 0]
    labels[40::5] = labels[27] = 10
    return labels


def look_up(self, labels):
    return self.tables[0](labels)


def cell(self, points):
    return self.tables[0](points[..., 0] * 64 + points[..., 1])


def table_per_column(self, rows):
    return sum(table(rows[:, column]) for column, table in enumerate(self.tables))


def assert_alone(report, index):
    assert_proves(report, index)
    assert (report.blame, astuple(report.prevalence)[::2]) == ("sample", (1, True)), str(report)


def assert_mismatch(report, first, others=range(40, 96, 5)):
    assert_proves(report, first)
    assert (report.blame, report.prevalence.complete) == ("mismatch", True), str(report)
    assert [trigger.dataset_index for trigger in report.triggers] == [first, *others]
    assert report.fix.index("needs") < report.fix.index("skip")


@first_or_later
@pytest.mark.parametrize(("width", "x"), [(16, 15), (64, 63), (64, 30)])
def test_a_record_is_named_when_its_value_is_scaled_and_others_hold_one_as_large(tmp_path, first_bad, width, x):
    points = integers(16, width, rows=(5,))
    points[:27, :, 1].clamp_(max=width - 2)
    points[first_bad, 2] = torch.tensor([16, x])
    assert_alone(report_of(tmp_path, points, cell, 16 * 64), first_bad)


@first_or_later
def test_a_record_is_named_when_its_value_is_sound_in_another_column(tmp_path, first_bad):
    rows = integers(14, 10)
    rows[first_bad, 1] = 10
    assert_alone(report_of(tmp_path, rows, table_per_column, 14, 10), first_bad)


@first_or_later
@pytest.mark.parametrize(
    ("step", "sizes"), [(table_per_column, (64, 10)), (lambda self, rows: cell(self, rows.flip(-1)), (10 * 64,))]
)
def test_it_is_a_mismatch_when_one_column_outgrows_its_table(tmp_path, first_bad, step, sizes):
    rows = integers(64, 10)
    rows[first_bad, 1] = rows[40::5, 1] = 10
    assert_mismatch(report_of(tmp_path, rows, step, *sizes), first_bad)


@first_or_later
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 2), (3, 1)])
def test_it_is_a_mismatch_when_the_last_classes_are_missing(tmp_path, first_bad, scale, offset):
    labels = integers(10)[:, 0]
    labels[40::5], labels[first_bad] = 10, 11
    size = 10 * scale + offset
    report = report_of(tmp_path, labels, lambda self, y: self.tables[0](y * scale + offset), size)
    assert_mismatch(report, first_bad)
    assert report.needed_size == 11 * scale + offset + 1


def in_a_sequence(value):
    return torch.tensor([1, 2, value, 3, 10])


# By name: the step, for a table of 10; a sound record; and one that needs row 10.
FORMS = {
    "beside an ignored value": (
        lambda self, y: self.tables[0](y.long().masked_fill(y == 255, 0)),
        *(torch.tensor([255, label], dtype=torch.uint8) for label in (9, 10)),
    ),
    "beside an unused one": (lambda self, x: self.tables[0](x[:, :-1]), in_a_sequence(9), in_a_sequence(10)),
    "scaled from a float": (lambda self, x: self.tables[0]((x * 10).long()), torch.tensor(0.95), torch.tensor(1.0)),
    "one-hot": (lambda self, y: self.tables[0](y.argmax(-1)), torch.eye(11)[9], torch.eye(11)[10]),
    "counted backwards": (lambda self, year: self.tables[0](2020 - year), 2011, 2010),
    "a difference": (lambda self, span: self.tables[0](span[1] - span[0]), (50, 59), (20, 30)),
    "a sum": (lambda self, parts: self.tables[0](parts[0] + parts[1]), (9, 0), (9, 1)),
    "used twice": (lambda self, pair: self.tables[0](pair[0] + 1) + self.tables[0](pair[1] + 1), (8, 8), (9, 9)),
    "uint16": (lambda self, y: self.tables[0](y.long()), *torch.tensor([9, 10]).to(torch.uint16)),
}


@pytest.mark.parametrize("form", FORMS)
def test_one_record_is_told_from_many_whatever_form_the_index_has(tmp_path, form):
    step, sound, over = FORMS[form]
    one, many = ([over if at in where else sound for at in range(64)] for where in ([11], [11, *range(20, 64, 6)]))
    assert_alone(report_of(tmp_path / "one", one, step, 10), 11)
    assert_mismatch(report_of(tmp_path / "many", many, step, 10), 11, range(20, 64, 6))


@pytest.mark.parametrize("offset", [0, 1])
def test_no_table_is_sized_for_the_markers_of_other_records(tmp_path, offset):
    labels = integers(9)[:, 0]
    labels[40::5], labels[27] = 255 - offset, 10
    report = report_of(tmp_path, labels, lambda self, y: self.tables[0](y + offset if offset else y), 10)
    assert_mismatch(report, 27)
    assert report.needed_size == 11 + offset


def hangs_on_the_dataset_sample(self, labels):
    if (labels == 10).all():
        time.sleep(600)
    return self.tables[0](labels)


def test_records_with_the_value_are_counted_though_time_runs_out_in_their_trials(tmp_path):
    report = report_of(tmp_path, with_a_common_tenth_class(), hangs_on_the_dataset_sample, 10, time_limit=10)
    assert_mismatch(report, 27)


def test_the_dataset_sample_is_run_where_the_trace_is_blind(tmp_path):
    def through_python(self, labels):
        return self.tables[0](torch.tensor([int(label) for label in labels.tolist()]))

    assert_mismatch(report_of(tmp_path, with_a_common_tenth_class(), through_python, 10), 27)


def test_a_class_is_counted_though_its_first_record_stands_out_in_its_batch(tmp_path):
    labels = with_a_common_tenth_class()
    records = zip(torch.rand(96, 3) + 100 * (labels == 10)[:, None], labels, strict=True)
    assert_mismatch(report_of(tmp_path, records, lambda self, b: self.tables[0](b[1]) + b[0].sum(), 10), 27)


def in_pairs(items):
    assert len(items) % 2 == 0
    return default_collate(items)


def test_a_collate_function_may_refuse_a_single_item(tmp_path):
    loader = DataLoader(list(with_a_common_tenth_class()), batch_size=8, collate_fn=in_pairs)
    assert_mismatch(report_of(tmp_path, loader, look_up, 10), 27)


def test_items_may_hold_handles_that_the_collate_function_drops(tmp_path):
    def loader_of(labels):
        items = [{"y": y, "lock": threading.Lock(), "file": file, "frames": (at for at in range(3))} for y in labels]
        return DataLoader(items, batch_size=8, collate_fn=lambda items: torch.stack([item["y"] for item in items]))

    one = integers(10)[:, 0]
    one[27] = 10
    with open(__file__, "rb") as file:
        assert_alone(report_of(tmp_path / "one", loader_of(one), look_up, 10), 27)
        assert_mismatch(report_of(tmp_path / "many", loader_of(with_a_common_tenth_class()), look_up, 10), 27)


def test_classes_that_take_turns_are_all_counted(tmp_path):
    report = report_of(tmp_path, DataLoader(list(torch.arange(2560) % 10), batch_size=4), look_up, 9)
    assert (report.blame, report.prevalence.complete) == ("mismatch", False)
    assert report.prevalence.records / report.prevalence.of == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("offset", [0, 1], ids=["copied", "computed"])
def test_records_that_cannot_be_tried_count_only_if_they_hold_the_value(tmp_path, offset):
    def step(self, batch):  # the dataset sample of such a loader has batches of one, which BatchNorm refuses
        return self.norm(batch[0]) + self.tables[0](batch[1] + offset if offset else batch[1])

    dataset = TensorDataset(torch.rand(96, 2), with_a_common_tenth_class())
    loader = DataLoader(dataset, batch_size=None, sampler=BatchSampler(range(96), 8, drop_last=False))
    report = report_of(tmp_path, loader, step, 10 + offset)
    assert_proves(report, 27)
    assert (report.blame, report.prevalence and report.prevalence.records) == [("mismatch", 13), ("sample", None)][
        offset
    ]
    assert "needs" in report.fix


class WithADeadlyRecord(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        if index == 80:
            os._exit(9)  # as a decoder might
        return torch.tensor(99 if index == 27 else 0)


def test_the_items_are_kept_if_a_record_of_the_dataset_sample_kills_the_process(tmp_path):
    if not (child := os.fork()):
        try:
            report_of(tmp_path, DataLoader(WithADeadlyRecord(), batch_size=8, collate_fn=in_pairs), look_up, 10)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    (manifest,) = tmp_path.rglob("manifest.json")
    assert sorted(json.loads(manifest.read_bytes())["items"]) == [0, 1, 2, 3]
    assert_proves(replay(manifest.parent), 27)
