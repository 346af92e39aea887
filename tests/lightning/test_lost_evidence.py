"""A bundle that has lost its dataset sample, items or collate function still replays, and confirms no more for it."""

import shutil

import pytest
import torch
from support import Computes, crash, cudasafe
from support.planted import accused, assert_proves
from torch import nn
from torch.utils.data import DataLoader
from typer.testing import CliRunner

from lightning_cudasafe import BundleError, replay
from lightning_cudasafe.cli import app


def look_up(self, ids):
    return self.table(ids)


def bundle_of(folder, planted, value, collate=None):
    ids = torch.arange(96) % 10
    ids[planted] = value
    data = DataLoader(ids, batch_size=8, collate_fn=collate)
    return crash(folder, "cpu", Computes(look_up, table=nn.Embedding(10, 2)), data)


def damage(file):
    file.write_bytes(file.read_bytes()[::-1])


def lost_in(report):
    (caveat,) = [caveat for caveat in report.caveats if caveat.code == "lost_files"]
    return caveat.message


def test_without_its_dataset_sample_nothing_is_counted_and_both_fixes_are_given(tmp_path):
    bundle = bundle_of(tmp_path, [27, *range(40, 96, 5)], 10)
    (bundle / "census-0.safetensors").unlink()
    report = replay(bundle)
    assert (report.verdict, report.op, report.prevalence) == ("reproduced", "embedding", None)
    assert "needs 11 rows" in report.fix and report.fix.startswith("If this record is wrong")
    assert "census-0.safetensors" in lost_in(report)
    assert CliRunner().invoke(app, ["show", str(bundle)]).exit_code == 0


def test_a_record_stays_confirmed_unless_a_lost_file_could_have_cleared_it(tmp_path):
    bundle = bundle_of(tmp_path, [27], 99)
    damage(bundle / "census-0.safetensors")
    damage(bundle / "collate-0.safetensors")
    (bundle / "items-00000002.safetensors").write_bytes(b"")
    report = replay(bundle)
    assert_proves(report, 27)
    assert all(name in lost_in(report) for name in ("census-0", "collate-0", "items-00000002"))

    (bundle / "items-00000003.safetensors").unlink()
    done = cudasafe("bisect", "--dirpath", "reduced", bundle)
    assert done.returncode == 3, done.stderr
    (reduced,) = (tmp_path / "reduced").iterdir()
    report = replay(reduced)
    assert (accused(report), report.culprit.confirmed) == ([27], None)
    assert "census-0" in lost_in(report)


def marks_elevens(items):
    ids = torch.stack(items)
    return ids.masked_fill(ids == 11, 99)


def test_without_its_collate_function_a_value_that_this_made_is_not_confirmed(tmp_path):
    bundle = bundle_of(tmp_path, [27], 11, marks_elevens)
    damage(bundle / "collate-0.safetensors")
    report = replay(bundle)
    assert (report.verdict, report.culprit.confirmed) == ("reproduced", None)


def test_an_optional_file_may_not_be_a_link_either(tmp_path):
    dataset_sample = bundle_of(tmp_path, [27], 99) / "census-0.safetensors"
    dataset_sample.symlink_to(shutil.move(dataset_sample, tmp_path / "outside"))
    with pytest.raises(BundleError, match="outside its folder"):
        replay(dataset_sample.parent)
