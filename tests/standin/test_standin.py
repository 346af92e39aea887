"""The stand-in itself. A test that needs settings of its own, or kills its process, runs a script."""

import copy
import signal
from pathlib import Path

import pytest
import torch
from support import run_program, run_script
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import standin

pytestmark = pytest.mark.usefixtures("standin")

NEVER_FREED: list[torch.Tensor] = []  # freeing pinned memory on a dead device would abort the test


def bad_lookup() -> torch.Tensor:
    return torch.ones(3, 2, device="cuda")[torch.full((1,), 9, device="cuda")]


def test_training_matches_the_cpu_and_a_dispatch_mode_sees_the_backward_pass() -> None:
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
        for ours, theirs in zip(on_gpu.parameters(), on_cpu.parameters(), strict=True):
            assert ours.grad.is_cuda
            torch.testing.assert_close(ours.grad.cpu(), theirs.grad, atol=1e-4, rtol=1e-3)
    assert {"convolution", "convolution_backward", "_thnn_fused_lstm_cell_backward_impl"} <= seen


def test_a_fault_comes_late_stays_and_stops_later_copies(capfd: pytest.CaptureFixture[str]) -> None:
    before, after, ones = torch.zeros(2).pin_memory(), torch.zeros(2).pin_memory(), torch.ones(2, device="cuda")
    NEVER_FREED.extend([before, after])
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
    assert "Assertion" in capfd.readouterr().err


def test_launch_blocking_raises_at_the_op(tmp_path: Path) -> None:
    done = run_program("standin_launch_blocking", cwd=tmp_path, CUDA_LAUNCH_BLOCKING="1")
    assert done.returncode == 0, done.stderr


def test_freeing_a_used_pinned_block_on_a_dead_device_aborts(tmp_path: Path) -> None:
    done = run_program("standin_frees_pinned", cwd=tmp_path)
    assert done.returncode == -signal.SIGABRT, done.stderr
    assert "terminate called" in done.stderr


def test_the_host_cannot_read_a_device_address(tmp_path: Path) -> None:
    done = run_script(tmp_path, "import ctypes, torch; ctypes.string_at(torch.ones(1, device='cuda').data_ptr(), 4)")
    assert done.returncode == -signal.SIGSEGV, done.stderr


def test_forks_share_the_memory_and_are_poisoned_by_a_started_driver(tmp_path: Path) -> None:
    done = run_program("standin_forks", cwd=tmp_path, STANDIN_MEMORY_MIB="1024", PYTORCH_NVML_BASED_CUDA_CHECK="0")
    assert done.returncode == 0, done.stderr


def test_draws_follow_the_cuda_generator_and_waits_are_counted() -> None:
    state, host_state = torch.cuda.get_rng_state(), torch.get_rng_state()
    first, second = torch.rand(8, device="cuda"), torch.rand(8, device="cuda")
    torch.cuda.set_rng_state(state)
    before = standin.counters()
    again = torch.rand(8, device="cuda")
    assert (standin.counters() - before).syncs == 0
    assert again[0].item() == first[0].item() != second[0].item() and torch.get_rng_state().equal(host_state)
    assert (standin.counters() - before).syncs == 3
