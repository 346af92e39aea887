"""Modules that hold and use what does not pickle, or that count on what their script has set up."""

import multiprocessing
import queue
import sqlite3
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support import crash, cudasafe, only_report, run_program, unwitnessed
from support.planted import BAD, Classifier, assert_proves, bundles, loader
from support.processes import copy_program

from lightning_cudasafe import replay


class Uses(Classifier):
    def __init__(self, make, use):
        super().__init__()
        self.held, self.use = make(self), use

    def training_step(self, batch, batch_idx):
        self.use(self, self.held)
        return self.loss(batch)


class Forwards:
    """Pickle asks it for `__setstate__` while it is still empty."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(first)


def idle_thread(model):
    (thread := threading.Thread(target=threading.Event().wait, daemon=True)).start()
    return thread


def with_lock(model, lock):
    assert lock.acquire(timeout=5)
    lock.release()


def local(model):
    (held := threading.local()).scale = 2
    return held


def opened(model):
    return open(__file__, "rb")


HELD = {
    "queue": (lambda m: queue.Queue(), lambda m, held: (held.put(1), held.get())),
    "process_queue": (lambda m: multiprocessing.Queue(), lambda m, held: held.put(1)),
    "event": (lambda m: threading.Event(), lambda m, held: (held.set(), held.wait())),
    "lock": (lambda m: threading.Lock(), with_lock),
    "process_lock": (lambda m: multiprocessing.Lock(), with_lock),
    "pool": (lambda m: ThreadPoolExecutor(2), lambda m, held: held.submit(int).result()),
    "thread": (idle_thread, lambda m, held: held.is_alive()),
    "local": (local, lambda m, held: held.scale + 1),
    "database": (lambda m: sqlite3.connect(":memory:"), lambda m, held: held.execute("select 1")),
    "weak_parent": (weakref.ref, lambda m, held: held().net.weight),
    "file": (opened, lambda m, held: held.read(1)[0]),
    "forwarder": (lambda m: Forwards(SimpleNamespace(rate=1)), lambda m, held: held.rate + 1),
    "loads_badly": (lambda m: [NeedsTwo(1, 2)], lambda m, held: len(held)),
    "by_id": (lambda m: {id(p): 1 for p in m.parameters()}, lambda m, held: held[id(m.net.weight)]),
    "by_id_and_name": (lambda m: {(id(m.net), "a"): 1}, lambda m, held: held[id(m.net), "a"]),
    "set_of_ids": (lambda m: {id(m.net)}, lambda m, held: [1][id(m.net) not in held]),
}


@pytest.mark.parametrize("case", HELD)
def test_a_step_can_use_what_the_module_holds(tmp_path, case):
    bundle = crash(tmp_path, "cpu", Uses(*HELD[case]), loader(bad=[BAD]), capture={"anchor_every": 1})
    assert_proves(replay(bundle))


def test_what_the_script_set_up_is_there_in_a_later_replay_and_its_secrets_are_not(tmp_path):
    copy_program("configured_model", tmp_path, "configured_model.py")
    done = run_program("configures_its_process", cwd=tmp_path, cold=True, FROM_THE_VAULT="hunter2")
    (bundle,) = bundles("cudasafe")
    assert cudasafe("replay", bundle).returncode == 3, done.stderr
    assert only_report(tmp_path)["culprit"]["dataset_indices"] == [BAD]
    assert not any(b"hunter2" in file.read_bytes() for file in bundle.iterdir())


class AssertsItsDevice(Classifier):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        assert loss.is_cuda, "as a fused kernel's wrapper does"
        return loss


def test_a_cure_counts_when_it_gets_past_the_failing_op(tmp_path, gpu, monkeypatch):
    bundle = unwitnessed(crash(tmp_path, gpu, AssertsItsDevice(), loader(bad=[BAD])))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    report = replay(bundle)
    assert report.culprit.dataset_indices == [BAD] and "replaced, the step passes" in report.explanation
    assert report.culprit.confirmed is None  # it asks where it runs, and no GPU could say what that changes
    assert "missing_kernel" in [caveat.code for caveat in report.caveats]


class FailsPastTheKernel(Classifier):
    """Its labels depend on the weights, so a replay without them cannot tell either."""

    def training_step(self, batch, batch_idx):
        assert batch[0].is_cuda
        return self.loss([torch.tanh(batch[0]), batch[1] + self.net.weight.argmax() // 1000])


def test_steps_that_the_cpu_could_not_finish_are_not_said_to_pass(tmp_path, gpu, monkeypatch):
    bundle = crash(tmp_path, gpu, FailsPastTheKernel(), loader(bad=[BAD]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert replay(unwitnessed(bundle)).verdict == "replay_failed"
