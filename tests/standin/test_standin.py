"""Each test is a script in a process of its own, because a fault is for ever."""

import signal
import textwrap
from pathlib import Path

import pytest
from support import run_script

PRELUDE = """
import os, pytest, torch, standin

def bad_lookup():
    return torch.ones(3, 2, device="cuda")[torch.full((1,), 9, device="cuda")]
"""

pytestmark = pytest.mark.usefixtures("standin")


def run(source: str, status: int = 0, **settings: str) -> str:
    """Returns what the script wrote to stderr."""
    result = run_script(Path.cwd(), PRELUDE + textwrap.dedent(source), **settings)
    assert result.returncode == status, result.stderr
    return result.stderr


def test_training_matches_the_cpu_and_a_dispatch_mode_sees_the_backward_pass() -> None:
    run("""
    import copy
    from torch import nn
    from torch.utils._python_dispatch import TorchDispatchMode

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    seen, x = set(), torch.randn(4, 4, 4)
    layers = nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.LSTM(4, 3), nn.GRU(4, 3), nn.RMSNorm(4)
    for on_cpu in (*layers, nn.TransformerEncoderLayer(4, 2, 8, dropout=0)):
        on_gpu = copy.deepcopy(on_cpu).cuda()
        with Log():
            on_gpu(x.cuda())[0].exp().sum().backward()
        on_cpu(x)[0].exp().sum().backward()
        for ours, theirs in zip(on_gpu.parameters(), on_cpu.parameters()):
            assert ours.grad.is_cuda
            torch.testing.assert_close(ours.grad.cpu(), theirs.grad, atol=1e-4, rtol=1e-3)
    assert {"convolution", "convolution_backward", "_thnn_fused_lstm_cell_backward_impl"} <= seen
    """)


def test_a_fault_comes_late_stays_and_stops_later_copies() -> None:
    stderr = run("""
    before, after, ones = torch.zeros(2).pin_memory(), torch.zeros(2).pin_memory(), torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="must match"):  # shapes are checked on the host
        ones + torch.ones(3, device="cuda")
    before.copy_(ones, non_blocking=True)
    assert before.sum() == 0
    assert (bad_lookup() + 1).shape == (1, 2)
    after.copy_(ones, non_blocking=True)
    for call in (ones.cpu, ones.exp, torch.cuda.Event().record, torch.cuda.get_rng_state):
        with pytest.raises(torch.AcceleratorError) as caught:
            call()
        assert caught.value.error_code == standin.DEVICE_ASSERT
    assert (before.sum(), after.sum()) == (2, 0)
    os._exit(0)
    """)
    assert "Assertion" in stderr


def test_launch_blocking_raises_at_the_op() -> None:
    run("with pytest.raises(torch.AcceleratorError): bad_lookup()", CUDA_LAUNCH_BLOCKING="1")


def test_freeing_a_used_pinned_block_on_a_dead_device_aborts() -> None:
    source = """
    pinned = torch.zeros(2).pin_memory()
    pinned.to("cuda", non_blocking=True)
    with pytest.raises(torch.AcceleratorError):
        bad_lookup().cpu()
    del pinned
    """
    assert "terminate called" in run(source, status=-signal.SIGABRT)


def test_the_host_cannot_read_a_device_address() -> None:
    run("import ctypes; ctypes.string_at(torch.ones(1, device='cuda').data_ptr(), 4)", status=-signal.SIGSEGV)


def test_forks_share_the_memory_and_are_poisoned_by_a_started_driver() -> None:
    source = """
    def works_in_a_fork(action):
        if not os.fork():
            try:
                action()
                os._exit(0)
            finally:
                os._exit(1)
        return os.wait()[1] == 0

    def hidden():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert not torch.cuda.is_available()

    assert torch.cuda.device_count() == 1 and not standin.driver_is_started()  # through NVML
    assert works_in_a_fork(hidden)
    held, release = os.pipe(), os.pipe()
    if not os.fork():
        hog = torch.empty(600 << 20, dtype=torch.uint8, device="cuda")
        os.write(held[1], b".")
        os.read(release[0], 1)
        os._exit(0)
    os.read(held[0], 1)
    fitted = works_in_a_fork(torch.cuda.synchronize)
    os.write(release[1], b".")
    os.wait()
    assert not fitted and works_in_a_fork(torch.cuda.synchronize)
    assert torch.cuda.is_available() and not works_in_a_fork(torch.cuda.synchronize)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 30, device="cuda")
    """
    run(source, STANDIN_MEMORY_MIB="1024", PYTORCH_NVML_BASED_CUDA_CHECK="0")


def test_draws_follow_the_cuda_generator_and_waits_are_counted() -> None:
    run("""
    state, host_state = torch.cuda.get_rng_state(), torch.get_rng_state()
    first, second = torch.rand(8, device="cuda"), torch.rand(8, device="cuda")
    torch.cuda.set_rng_state(state)
    before = standin.counters()
    again = torch.rand(8, device="cuda")
    assert (standin.counters() - before).syncs == 0
    assert again[0].item() == first[0].item() != second[0].item() and torch.get_rng_state().equal(host_state)
    assert (standin.counters() - before).syncs == 3
    """)
