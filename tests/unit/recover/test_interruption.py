"""A job that is told to end is not started again, and does not pass for one that has finished."""

import signal

import pytest

from lightning_cudasafe._recover.supervise import ScriptRun, supervise


@pytest.mark.parametrize(("status", "expected"), [(0, 143), (7, 7), (-15, -15)])
def test_the_status_is_the_scripts_unless_that_is_zero(status, expected, capsys):
    attempts = [ScriptRun(status, [], interrupted_by=signal.SIGTERM)]
    assert supervise(lambda launch, skips: attempts.pop(), max_restarts=3) == expected
    assert "the job was interrupted by SIGTERM" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_while_no_script_runs_ends_the_job_too(number, capsys):
    assert supervise(lambda launch, skips: signal.raise_signal(number), max_restarts=3) == 128 + number
    assert f"the job was interrupted by {number.name}" in capsys.readouterr().err


@pytest.mark.parametrize("status", [0, 1])
def test_a_script_that_ends_by_itself_without_a_crash_gets_no_summary(status, capsys):
    assert supervise(lambda launch, skips: ScriptRun(status, []), max_restarts=3) == status
    assert capsys.readouterr().err == ""
