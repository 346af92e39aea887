"""A real bundle of each format version must open, whole, in every later release."""

import shutil

import pytest
from support import TESTS

from lightning_cudasafe import load_bundle, replay
from lightning_cudasafe._bundle.manifest import FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_bundle_opens_and_replays(version, tmp_path):
    folder = shutil.copytree(TESTS / "fixtures" / f"bundle-v{version}", tmp_path / "bundle")
    bundle = load_bundle(folder)
    assert bundle.batch[1][3] == 4
    assert [len(batch[0]) for batch in bundle.batches] == [8] * len(bundle.steps)
    for report in (bundle.report, replay(folder)):
        assert (report.verdict, report.module, report.op, report.value) == ("reproduced", "criterion", "nll_loss", 4)
        assert (report.culprit.dataset_indices, report.culprit.confirmed) == ([19], True)
