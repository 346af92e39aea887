"""A value that many records hold clears the sample, but only if it is that value which makes the step fail."""

import pytest
import torch
from support import Computes, crash
from support.planted import accused, assert_proves
from torch import nn
from torch.utils.data import DataLoader

from lightning_cudasafe import replay

first_or_later = pytest.mark.parametrize("first_bad", [3, 27], ids=["first step", "later step"])


def integers(*highs, rows=()):
    """96 records, with a column for each bound."""
    generator = torch.Generator().manual_seed(0)
    return torch.stack([torch.randint(high, (96, *rows), generator=generator) for high in highs], -1)


def report_of(folder, records, step, *table_sizes):
    model = Computes(step, tables=nn.ModuleList(nn.Embedding(size, 2) for size in table_sizes))
    return replay(crash(folder, "cpu", model, DataLoader(list(records), batch_size=8)))


def cell(self, points):
    return self.tables[0](points[..., 0] * 64 + points[..., 1])


def table_per_column(self, rows):
    return sum(table(rows[:, column]) for column, table in enumerate(self.tables))


def assert_blames_the_model(report):
    assert (report.blame, accused(report)) == ("model", None), str(report)
    assert "records that the run had not reached" in report.explanation


@first_or_later
@pytest.mark.parametrize(("width", "x"), [(16, 15), (64, 63), (64, 30)])
def test_a_record_is_named_when_its_value_is_scaled_and_others_hold_one_as_large(tmp_path, first_bad, width, x):
    points = integers(16, width, rows=(5,))
    points[:27, :, 1].clamp_(max=width - 2)
    points[first_bad, 2] = torch.tensor([16, x])
    assert_proves(report_of(tmp_path, points, cell, 16 * 64), first_bad)


@first_or_later
def test_a_record_is_named_when_its_value_is_sound_in_another_column(tmp_path, first_bad):
    rows = integers(14, 10)
    rows[first_bad, 1] = 10
    assert_proves(report_of(tmp_path, rows, table_per_column, 14, 10), first_bad)


@first_or_later
@pytest.mark.parametrize(
    ("step", "sizes"), [(table_per_column, (64, 10)), (lambda self, rows: cell(self, rows.flip(-1)), (10 * 64,))]
)
def test_nobody_is_named_when_one_column_outgrows_its_table(tmp_path, first_bad, step, sizes):
    rows = integers(64, 10)
    rows[first_bad, 1] = rows[40::5, 1] = 10
    assert_blames_the_model(report_of(tmp_path, rows, step, *sizes))


@first_or_later
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 2), (3, 1)])
def test_nobody_is_named_when_the_last_classes_are_missing(tmp_path, first_bad, scale, offset):
    labels = integers(10)[:, 0]
    labels[40::5], labels[first_bad] = 10, 11
    size = 10 * scale + offset
    assert_blames_the_model(report_of(tmp_path, labels, lambda self, y: self.tables[0](y * scale + offset), size))
