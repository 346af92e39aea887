"""A process that dies without raising. Each job is a fork of one script, which pays for the imports once."""

import json
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from support import Classifier, crash, cudasafe, labelled, loader, run, trainer
from support.rig.our_warnings import relay
from support.rig.warm import COLD_PYTHON

from lightning_cudasafe import CudaSafeCallback, load_bundle, replay
from lightning_cudasafe._capture import memfd

needs_memfd = pytest.mark.skipif(sys.platform != "linux", reason="the sentinel needs memfd")

JOBS = """
import ctypes, faulthandler, json, multiprocessing, os, signal, sys, threading, time, traceback
vars(os).pop("memfd_create", None)  # as in a Python from conda
from contextlib import suppress
from pathlib import Path
import torch
from pytorch_lightning import Callback
from support import Classifier, labelled, loader, trainer
from lightning_cudasafe import CudaSafeCallback

torch.set_num_threads(1)
multiprocessing.set_start_method("fork")  # under Python 3.14's default, torch's workers outlive an abort
ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER: orphans become our children


class Dies(Classifier):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def training_step(self, batch, batch_idx):
        if batch_idx == 5:
            Path("children").write_text(Path("/proc/thread-self/children").read_text())
            self.how()
        return self.loss(batch)


def fit(model, data=None, device="cpu", **options):
    trainer(device, CudaSafeCallback("bundles", **options)).fit(model, data or loader())


def signalled(number):
    return lambda: fit(Dies(lambda: os.killpg(0, number)))


def after_a_fault():
    class Watchdog(Callback):
        def on_before_backward(self, trainer, module, loss):
            try:
                loss.item()
            except RuntimeError:
                os.abort()

    data = loader(400, bad=[163], shuffle=True, num_workers=2)
    trainer("gpu", Watchdog(), CudaSafeCallback("bundles")).fit(Classifier(), data)


def with_a_large_batch():
    batches = [[*batch, torch.full((8, 2**19), float(i))] for i, batch in enumerate(loader())]
    fit(Dies(os.abort), torch.utils.data.DataLoader(batches, batch_size=None), "gpu")


def in_another_thread():
    # Through ctypes, which releases the GIL: as under NCCL's watchdog, training runs on.
    class Watchdog(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 40:
                threading.Thread(target=ctypes.CDLL(None).abort).start()

    trainer("cpu", Watchdog(), CudaSafeCallback("bundles", memory_budget=10**6)).fit(Classifier(), loader(80_000))


def while_sealing():
    def abort_at_the_rename(event, arguments):
        if event == "os.rename" and ".partial" in str(arguments[0]):
            os.abort()

    sys.addaudithook(abort_at_the_rename)
    fit(Classifier(), loader(bad=[43]))


def with_own_faulthandler():
    faulthandler.enable(open("faults.log", "w"))
    fit(Classifier())
    fit(Dies(os.abort))


def after_a_healthy_run():
    fit(Classifier())
    os.abort()


def in_a_worker():
    class Data(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            if Path("second epoch").exists():
                os.abort()
            return super().__getitem__(index)

    class Marks(Classifier):
        def on_train_epoch_end(self):
            Path("second epoch").touch()

    data = torch.utils.data.DataLoader(Data(*labelled().tensors), batch_size=8, num_workers=1)
    trainer("cpu", CudaSafeCallback("bundles"), max_epochs=2).fit(Marks(), data)


def with_the_folder_full():
    with suppress(IndexError):
        fit(Classifier(), loader(bad=[9]), diagnose=False)
    fit(Dies(os.abort), max_bundles=1)


JOBS = {
    "segfault": lambda: fit(Dies(lambda: ctypes.string_at(0)), loader(num_workers=2)),
    "interrupt": signalled(signal.SIGINT),
    "preemption": signalled(signal.SIGTERM),
    "kill": signalled(signal.SIGKILL),
    "abort": lambda: fit(Dies(os.abort)),
}
if sys.argv[1] == "--alone":
    JOBS["abort"]()
for name in sys.argv[1:]:
    os.mkdir(name)
    if (pid := os.fork()) == 0:
        os.setsid()
        os.chdir(name)
        os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
        try:
            (JOBS.get(name) or globals()[name])()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    at_exit = [path.name for path in Path(name).glob("bundles/*")]
    with suppress(ChildProcessError):
        while True:
            os.wait()  # an orphan that stayed would hang the test
    Path(name, "result.json").write_text(json.dumps({"status": status, "at_exit": at_exit}))
"""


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
    (folder / "jobs.py").write_text(JOBS)
    done = run("jobs.py", *names, cwd=folder, **variables)
    assert done.returncode == 0, done.stderr
    return {name: Job(folder / name) for name in names}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the sentinel needs memfd")
    crashes = ["abort", "segfault", "in_another_thread", "while_sealing", "with_own_faulthandler"]
    others = ["interrupt", "preemption", "kill", "in_a_worker", "after_a_healthy_run", "with_the_folder_full"]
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


def test_batches_are_intact_though_training_ran_on_during_sealing(jobs):
    bundle, features = load_bundle(jobs["in_another_thread"].bundles[0]), labelled(80_000).tensors[0]
    assert len(bundle.steps) >= 2
    for step, batch in zip(bundle.steps, bundle.batches, strict=True):
        assert torch.equal(batch[0], features[8 * step.batch_idx :][:8])


def test_an_abort_during_sealing_leaves_one_bundle_with_the_real_cause(jobs):
    job = jobs["while_sealing"]
    assert job.status == -signal.SIGABRT
    assert job.manifest["cause"]["type"] == "IndexError"
    assert load_bundle(job.bundles[0]).batch[1][3] == 4


@pytest.mark.parametrize("name", ["interrupt", "preemption", "kill", "in_a_worker", "after_a_healthy_run"])
def test_what_is_no_crash_of_training_leaves_no_bundle_and_no_orphan(jobs, name):
    job = jobs[name]
    assert job.status != 0
    assert (job.bundles, job.said) == ([], [])
    if name in ("interrupt", "preemption", "kill"):
        assert (job.folder / "children").read_text().split()  # there was a sentinel to leave


def test_in_a_second_run_the_users_faulthandler_still_gets_its_traceback(jobs):
    job = jobs["with_own_faulthandler"]
    assert job.manifest["cause"]["kind"] == "abort"
    assert "in training_step" in (job.folder / "faults.log").read_text()


def test_the_sentinel_obeys_max_bundles(jobs):
    job = jobs["with_the_folder_full"]
    assert job.status == -signal.SIGABRT
    assert job.manifest["cause"]["type"] == "IndexError"
    assert sum("max_bundles=1" in line for line in job.said) == 1


@needs_memfd
def test_a_containers_first_process_is_held_until_its_bundle_is_sealed(tmp_path):
    unshare = ["unshare", "--pid", "--fork", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("a PID namespace cannot be made here")
    (tmp_path / "jobs.py").write_text("import os; assert os.getpid() == 1\n" + JOBS)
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
