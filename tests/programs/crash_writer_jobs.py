"""crash_writer_jobs.py JOB...: run each in a fork and a folder of its own, and note there how it ended.

With --alone, abort as a container's first process.
"""

# ruff: noqa: E402

import ctypes
import faulthandler
import json
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from faulthandler import enable as enable_faulthandler
from pathlib import Path

vars(os).pop("memfd_create", None)  # as in a Python from conda

import torch
from pytorch_lightning import Callback
from support import Classifier, labelled, loader, trainer
from support.crash_writers import crash_writers_of

from lightning_cudasafe import CudaSafeCallback, watch

torch.set_num_threads(1)
multiprocessing.set_start_method("fork")  # under Python 3.14's default, torch's workers outlive an abort
ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER: orphans become our children


class Dies(Classifier):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def training_step(self, batch, batch_idx):
        if batch_idx == 5:
            Path("crash_writers").write_text(" ".join(map(str, crash_writers_of(os.getpid()))))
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


def while_saving():
    def abort_at_the_rename(event, arguments):
        if event == "os.rename" and ".partial" in str(arguments[0]):
            os.abort()

    sys.addaudithook(abort_at_the_rename)
    fit(Classifier(), loader(bad=[43]))


def with_own_faulthandler():
    faulthandler.enable(open("faults.log", "w"))  # noqa: SIM115 (it must stay open)
    fit(Classifier())
    fit(Dies(os.abort))


def faulthandler_from_the_middle_of_the_run():
    def enable_and_abort():
        assert not faulthandler.is_enabled()
        faulthandler.enable(os.open("faults.log", os.O_WRONLY | os.O_CREAT), all_threads=False)
        os.abort()

    fit(Dies(enable_and_abort))


def faulthandler_after_the_run():
    """Not under Lightning, whose own teardown resets the handler of every signal."""
    with watch(model := torch.nn.Linear(1, 1)) as run:
        run.step(model, torch.ones(1, 1))
        faulthandler.enable(open("faults.log", "w"), all_threads=False)  # noqa: SIM115
    os.abort()


def faulthandler_under_an_earlier_name():
    fit(Dies(lambda: enable_faulthandler(open("faults.log", "w"), all_threads=False)))  # noqa: SIM115
    assert faulthandler.is_enabled()
    faulthandler.disable()
    assert not faulthandler.is_enabled()


def faulthandler_turned_off():
    faulthandler.enable(open("faults.log", "w"))  # noqa: SIM115
    fit(Dies(lambda: (faulthandler.disable(), os.abort())))


def waits_for_its_children():
    def wait():
        assert crash_writers_of(os.getpid())
        child = os.fork() or os._exit(0)
        assert os.wait() == (child, 0)
        with suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
            raise AssertionError("There is another child, for which os.wait() would wait for ever.")

    fit(Dies(wait))
    assert not crash_writers_of(os.getpid())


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
    assert os.getpid() == 1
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
