"""A process that dies without raising. Each job is a fork of one script, which pays for the imports once."""

import json
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from support import Classifier, copy_program, crash, cudasafe, labelled, loader, run, run_program, trainer
from support.rig.our_warnings import relay
from support.rig.warm import COLD_PYTHON

from lightning_cudasafe import CudaSafeCallback, load_bundle, replay
from lightning_cudasafe._util import memfd

needs_memfd = pytest.mark.skipif(sys.platform != "linux", reason="the crash writer needs memfd")


class Job:
    def __init__(self, folder):
        result = json.loads((folder / "result.json").read_text())
        self.folder, self.status, self.at_exit = folder, result["status"], result["at_exit"]
        self.bundles = sorted(folder.glob("bundles/*"))
        relay(stderr := (folder / "stderr").read_text())
        self.said = [line for line in stderr.splitlines() if line.startswith("cudasafe:")]

    @property
    def manifest(self):
        (bundle,) = self.bundles
        return json.loads((bundle / "manifest.json").read_text())


def run_jobs(folder, *names, **variables):
    done = run_program("crash_writer_jobs", *names, cwd=folder, **variables)
    assert done.returncode == 0, done.stderr
    return {name: Job(folder / name) for name in names}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the crash writer needs memfd")
    crashes = ["abort", "segfault", "in_another_thread", "while_saving", "with_own_faulthandler"]
    others = ["interrupt", "preemption", "kill", "in_a_worker", "after_a_healthy_run", "with_the_folder_full"]
    others += ["waits_for_its_children", "faulthandler_from_the_middle_of_the_run", "faulthandler_after_the_run"]
    others += ["faulthandler_under_an_earlier_name", "faulthandler_turned_off"]
    return run_jobs(tmp_path_factory.mktemp("jobs"), *crashes, *others, CUDA_VISIBLE_DEVICES="")


@needs_memfd
def test_an_abort_after_a_device_fault_leaves_a_bundle_and_the_command_that_diagnoses_it(gpu, tmp_path):
    job, large = run_jobs(tmp_path, "after_a_fault", "with_a_large_batch").values()
    assert job.status == -signal.SIGABRT
    (line,) = job.said
    program, *arguments = shlex.split(line.partition("run: ")[2])
    assert program == "cudasafe" and not (job.bundles[0] / "report.json").exists()
    assert cudasafe(*arguments, cwd=tmp_path).returncode == 3
    report = load_bundle(job.bundles[0]).report
    assert (report.op, report.culprit.dataset_indices, report.culprit.confirmed) == ("nll_loss", [163], True)
    assert "unknown_death" in [caveat.code for caveat in report.caveats]
    assert load_bundle(large.bundles[0]).batches[-1][2].unique().tolist() == [5]  # the writer thread had it


@pytest.mark.parametrize(("name", "number"), [("abort", signal.SIGABRT), ("segfault", signal.SIGSEGV)])
def test_the_bundle_is_whole_before_the_process_is_gone(jobs, name, number):
    job = jobs[name]
    assert job.status == -number
    assert job.at_exit == [job.bundles[0].name]
    cause = job.manifest["cause"]
    assert (cause["kind"], cause["type"], cause["phase"]) == ("abort", number.name, "forward")
    assert cause["step"]["batch_idx"] == 5
    assert torch.equal(load_bundle(job.bundles[0]).batch[0], labelled().tensors[0][40:48])


def test_an_abort_that_no_batch_caused_accuses_nobody(jobs):
    report = replay(jobs["in_another_thread"].bundles[0])
    assert (report.verdict, report.culprit) == ("not_reproduced", None)


def test_batches_are_intact_though_training_ran_on_during_saving(jobs):
    bundle, features = load_bundle(jobs["in_another_thread"].bundles[0]), labelled(80_000).tensors[0]
    assert len(bundle.steps) >= 2
    for step, batch in zip(bundle.steps, bundle.batches, strict=True):
        assert torch.equal(batch[0], features[8 * step.batch_idx :][:8])


def test_an_abort_during_saving_leaves_one_bundle_with_the_real_cause(jobs):
    job = jobs["while_saving"]
    assert job.status == -signal.SIGABRT
    assert job.manifest["cause"]["type"] == "IndexError"
    assert load_bundle(job.bundles[0]).batch[1][3] == 4


@pytest.mark.parametrize("name", ["interrupt", "preemption", "kill", "in_a_worker", "after_a_healthy_run"])
def test_what_is_no_crash_of_training_leaves_no_bundle_and_no_orphan(jobs, name):
    job = jobs[name]
    assert job.status != 0
    assert (job.bundles, job.said) == ([], [])
    if name in ("interrupt", "preemption", "kill"):
        assert (job.folder / "crash_writers").read_text().split()  # there was a crash writer to leave


def test_in_a_second_run_the_users_faulthandler_still_gets_its_traceback(jobs):
    job = jobs["with_own_faulthandler"]
    assert job.manifest["cause"]["kind"] == "abort"
    assert "in training_step" in (job.folder / "faults.log").read_text()


@pytest.mark.parametrize(
    ("name", "bundles"), [("faulthandler_from_the_middle_of_the_run", 1), ("faulthandler_after_the_run", 0)]
)
def test_a_faulthandler_that_is_enabled_during_a_run_keeps_its_file_and_options(jobs, name, bundles):
    job = jobs[name]
    assert (job.status, len(job.bundles)) == (-signal.SIGABRT, bundles)
    traceback = (job.folder / "faults.log").read_text()
    assert "Stack (most recent call first)" in traceback  # With all threads, it would say "Current thread".
    assert name in traceback


def test_a_faulthandler_that_is_disabled_during_a_run_is_silent_and_the_crash_is_still_saved(jobs):
    job = jobs["faulthandler_turned_off"]
    assert (job.folder / "faults.log").read_text() == ""
    assert job.manifest["cause"]["kind"] == "abort"


@pytest.mark.parametrize("name", ["waits_for_its_children", "faulthandler_under_an_earlier_name"])
def test_a_healthy_run_finds_its_process_as_it_would_without_us(jobs, name):
    assert jobs[name].status == 0, (jobs[name].folder / "stderr").read_text()


def test_the_crash_writer_obeys_max_bundles(jobs):
    job = jobs["with_the_folder_full"]
    assert job.status == -signal.SIGABRT
    assert job.manifest["cause"]["type"] == "IndexError"
    assert sum("max_bundles=1" in line for line in job.said) == 1


@needs_memfd
def test_a_containers_first_process_is_held_until_its_bundle_is_saved(tmp_path):
    unshare = ["unshare", "--pid", "--fork", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("a PID namespace cannot be made here")
    copy_program("crash_writer_jobs", tmp_path, "jobs.py")
    command = [*unshare, COLD_PYTHON, "jobs.py", "--alone"]
    done = run("-c", f"import os; os.execvp('unshare', {command})", cwd=tmp_path)
    assert done.returncode != 0
    (bundle,) = tmp_path.glob("bundles/*")
    assert load_bundle(bundle).steps[-1].batch_idx == 5


def test_without_memfd_whatever_raises_is_still_captured(device, tmp_path, monkeypatch):
    monkeypatch.setattr(memfd, "_create", None)
    bundle = load_bundle(crash(tmp_path, device, Classifier(), loader(bad=[43])))
    assert [step.batch_idx for step, b in zip(bundle.steps, bundle.batches, strict=True) if b[1].max() == 4] == [5]


def test_a_restart_loop_stops_adding_bundles_and_deletes_none(tmp_path, capsys):
    kept = []
    for _ in range(3):
        callback = CudaSafeCallback(tmp_path / "bundles", diagnose=False, max_bundles=2)
        with pytest.raises(IndexError):
            trainer("cpu", callback).fit(Classifier(), loader(bad=[9]))
        kept.append(set((tmp_path / "bundles").iterdir()))
    assert len(kept[1]) == 2 and kept[0] < kept[1] == kept[2]
    assert capsys.readouterr().err.count("already holds 2 bundles") == 1
