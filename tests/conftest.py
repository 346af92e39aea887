"""Each test runs in a fork. One that asks for `gpu` or `standin` sees a GPU, and any other sees none."""

import importlib
import inspect
import os
import signal
import sys
import tempfile
import warnings

import pytest
import standin as standin_module
from support.rig import forks, our_warnings, tiers, warm
from support.rig import gpu as gpus

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # test processes share few cores
os.environ.setdefault("OMP_NUM_THREADS", "1")  # or sums would round differently from one thread to another
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as in a background job; subprocesses would inherit that
    signal.signal(signal.SIGINT, signal.default_int_handler)

try:
    GPU, WHY_NONE = gpus.choose(wants_standin=bool(os.environ.get("TEST_ON_STANDIN"))), None
except standin_module.BuildError as error:
    if os.environ.get("CI"):
        raise
    GPU, WHY_NONE = None, f"there is no GPU, and no stand-in: {error}"


def pytest_configure(config):
    if not tiers.has_chosen_tests(config):
        config.option.markexpr = tiers.DEFAULT


def pytest_report_header(config):
    lines = [f"GPU: {GPU or WHY_NONE}"]
    if config.option.markexpr == tiers.DEFAULT:
        lines.append("Slow tests are left out. `pytest -m slow` runs those, and `pytest tests` runs all.")
    return lines


def pytest_itemcollected(item):
    if tiers.is_slow(item.nodeid):
        item.add_marker("slow")
    on = item.callspec.params.get("device") if hasattr(item, "callspec") else None
    if on in ("gpu", "standin") or {"gpu", "gpu_or_cpu"}.intersection(item.fixturenames):
        item.add_marker("gpu")


def pytest_collection_finish():
    importlib.import_module("torch._dynamo")  # or each fork would, at its first optimizer
    warm.make_forks_cheap()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}

    def call():
        if not pyfuncitem.get_closest_marker("gpu"):
            gpus.hide()
        warm.seed_torch()
        pyfuncitem.obj(**arguments)

    forks.in_fork(call, may_warn="recwarn" in pyfuncitem.fixturenames)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    needs_gpu = item.get_closest_marker("gpu") and not item.get_closest_marker("real_gpu")
    if report.skipped and needs_gpu and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A device test may not be skipped in CI: {report.longrepr[2]}"
    if report.passed and report.when == "call" and (printed := our_warnings.printed_in(report.capstderr)):
        report.outcome, report.longrepr = "failed", f"A process that the test started gave a warning: {printed[0]}"
    return report


@pytest.fixture
def gpu(request, tmp_path_factory, monkeypatch):
    """The accelerator's name. It is a real GPU if there is one, and else a stand-in of this test's own."""
    if GPU != gpus.REAL and request.node.get_closest_marker("real_gpu"):
        pytest.skip("it needs a real GPU")
    if GPU is None:
        pytest.skip(WHY_NONE)
    monkeypatch.setenv("STANDIN_STATE", str(tmp_path_factory.mktemp("device")))
    return "gpu"


@pytest.fixture
def standin(gpu):
    """The module, for a test that counts the device's calls or makes it fail."""
    if GPU != gpus.STANDIN:
        pytest.skip("it needs the stand-in: set TEST_ON_STANDIN=1")
    return standin_module


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    if request.param == "cpu":
        return "cpu"
    request.getfixturevalue(request.param)  # a test may also name `standin`
    return "gpu"


@pytest.fixture
def gpu_or_cpu(request):
    """For tests that are too many to run on both, and should still run where there is no GPU."""
    return "cpu" if GPU is None else request.getfixturevalue("gpu")


@pytest.fixture(scope="session", autouse=True)
def warm_python():
    with warm.serving() as python, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", python)
        yield


@pytest.fixture
def said(capfd, recwarn):
    """A function that returns what the package has warned of or printed since the last call."""
    warnings.simplefilter("always")

    def messages():
        printed = capfd.readouterr()
        lines = [str(warning.message) for warning in recwarn] + printed.out.splitlines() + printed.err.splitlines()
        recwarn.clear()
        return [line for line in lines if line.startswith("cudasafe")]

    return messages


@pytest.fixture
def own_tmp(tmp_path, monkeypatch):
    """The system's temporary folder is the test's own, and is linked as `tmp`, so that what is left there can be seen.

    It is not under `tmp_path`: a loader's worker makes a socket in it, and the loader hangs if that path is too long.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (tmp_path / "tmp").symlink_to(folder)
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
