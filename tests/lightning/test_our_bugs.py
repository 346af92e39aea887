"""A bug of ours keeps its traceback, and is never taken for the user's failure."""

import os
import re
import stat
from pathlib import Path

import pytest
from support import Classifier, crash, loader, trainer

from lightning_cudasafe import CudaSafeCallback, replay
from lightning_cudasafe._ops import provenance
from lightning_cudasafe._ops.rules import checks
from lightning_cudasafe._record import steps


class BreaksUs(Classifier):
    def __init__(self, plant):
        super().__init__()
        self.plant, self.home = plant, os.getpid()

    def loss(self, batch):
        if os.getpid() != self.home:
            self.plant()
        return super().loss(batch)


def logged(message):
    log = Path(re.search(r"its traceback is in (\S+\.log)", message)[1])
    assert stat.S_IMODE(log.stat().st_mode) == 0o600
    return log.read_text()


@pytest.fixture(autouse=True)
def logs_go_here(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def test_in_a_rule(tmp_path):
    model = BreaksUs(lambda: checks.RULES.update(nll_loss=checks.RULES["embedding"]))
    report = replay(crash(tmp_path, "cpu", model, loader(bad=[3])))
    assert (report.verdict, report.culprit, report.op) == ("replay_failed", None, None)
    assert "lightning_cudasafe has a bug (KeyError" in report.explanation
    assert "in _embedding" in logged(report.explanation)


def test_in_tracing_keeps_the_failure_and_accuses_nobody(tmp_path):
    report = replay(crash(tmp_path, "cpu", BreaksUs(lambda: setattr(provenance, "_Path", None)), loader(bad=[43])))
    assert (report.verdict, report.op, report.value, report.culprit) == ("reproduced", "nll_loss", 4, None)
    assert "could not be traced" in report.explanation and "provenance.py" in logged(report.explanation)


def test_in_recording_is_said_even_after_another_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(steps, "plain_step", None)
    with pytest.warns(UserWarning) as caught:
        (run := trainer("cpu", CudaSafeCallback(tmp_path / "file"))).fit(Classifier(), loader())
    first, second = (str(each.message) for each in caught if "cudasafe" in str(each.message))
    assert run.global_step == 8 and "cannot be written to" in first
    assert "Recording has stopped" in second and "steps.py" in logged(second)
