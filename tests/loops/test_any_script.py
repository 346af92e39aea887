"""`cudasafe run` on a script that only iterates a DataLoader."""

import pytest
from support import copy_program, cudasafe, only_report, run, run_attached
from support.planted import bundles

LEAD = "batch['y'] was 0..3 in 40 healthy steps, and is 40 in dataset index 356."


@pytest.fixture(autouse=True)
def script(tmp_path):
    copy_program("only_iterates", tmp_path)


@pytest.mark.parametrize(
    ("device", "ending", "status"),
    [("gpu", "raise", 1), ("gpu", "exit", 3), ("gpu", "abort", 134), ("cpu", "raise", 1), ("cpu", "abort", 134)],
    indirect=["device"],
)
def test_a_crash_gives_the_op_line_value_and_record(device, ending, status, tmp_path):
    cold = ending == "raise"  # On each device, one case has the start-up code wait for real imports.
    done = run_attached("train.py", device.replace("gpu", "cuda"), ending, cold=cold)
    report = only_report(tmp_path)
    assert done.returncode == status
    if ending == "abort" and device == "cpu":  # no kernel was under way, so there are only the batches
        assert (report["verdict"], report["culprit"], report["op"]) == ("replay_failed", None, None)
        assert [lead["message"] for lead in report["leads"]] == [LEAD]
        assert "    with watch(model, optimizer) as run:\n" in done.stderr
        return
    assert (report["verdict"], report["op"], report["value"]) == ("witnessed", "nll_loss", 40)
    assert report["source"]["code"].startswith("F.cross_entropy(")
    culprit = report["culprit"]
    assert (culprit["inputs"], culprit["dataset_indices"], culprit["confirmed"]) == (["batch['y']"], [356], None)
    assert cudasafe("show", *bundles(tmp_path)).stdout.count("dataset index 356") == 1


def test_checkpoint_says_that_no_weights_were_recorded_and_what_to_do(tmp_path):
    run_attached("train.py", "cpu", "raise")
    done = cudasafe("checkpoint", *bundles(tmp_path), "-o", "resume.pt")
    assert (done.returncode, (tmp_path / "resume.pt").exists()) == (2, False)
    assert "whose weights are not recorded" in done.stderr and "add `watch` to its loop" in done.stderr


COUNTS = """
import sys, torch, standin
table = torch.ones(4, device="cuda")
for steps in (4, 4, 100):
    before = standin.counters()
    for batch in torch.utils.data.DataLoader(range(steps), pin_memory=True):
        table += batch.to("cuda", non_blocking=True)
    print((standin.counters() - before).syncs)
"""


def test_no_step_gains_a_synchronisation(standin, tmp_path):
    (tmp_path / "counts.py").write_text(COUNTS)
    done = run_attached("counts.py")
    assert (done.stdout.split()[1:], done.stderr) == (["0", "0"], "")


def test_a_healthy_run_is_unchanged_and_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.customized = True")
    arguments, variables = ["train.py", "cpu", "well"], {"PYTHONPATH": str(tmp_path / "site"), "cold": True}
    alone, under = run(*arguments, **variables), cudasafe("run", *arguments, **variables)
    assert (under.returncode, under.stdout, under.stderr) == (0, alone.stdout, alone.stderr)
    assert under.stdout.endswith("True [] True\n") and bundles(tmp_path) == []
