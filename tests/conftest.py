import os
import signal

import pytest

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # test processes share few cores
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as in a background job; subprocesses would inherit that
    signal.signal(signal.SIGINT, signal.default_int_handler)

# The device must be registered before the process's first backward pass.
try:
    import simdevice
except ImportError as error:
    if os.environ.get("CI"):
        raise
    simdevice, NO_SIMULATOR = None, f"the simulated device cannot be built: {error}"
    collect_ignore = ["simdevice"]


def pytest_configure():
    """A loader's pinning thread sets the count for threads that start later, such as the device's autograd thread.

    Sums would then round differently on the device and on the CPU, depending on which tests came first.
    """
    import torch

    torch.set_num_threads(1)


@pytest.fixture
def sim():
    """The simdevice module, with a fresh device."""
    if simdevice is None:
        pytest.skip(NO_SIMULATOR)
    simdevice.reset()
    yield simdevice
    simdevice.reset()


@pytest.fixture(params=["cpu", "sim"])
def device(request):
    if request.param == "sim":
        request.getfixturevalue("sim")
    return request.param


@pytest.fixture
def sim_or_cpu(request):
    """For tests that are too many to run on both, and should still run where the simulator cannot be built."""
    if simdevice is None:
        return "cpu"
    request.getfixturevalue("sim")
    return "sim"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
