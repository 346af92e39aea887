"""Two real gloo ranks on loopback. The bad label is in batch 5 of one of them."""

import json
import socket
import sys

import pytest
import torch
from support import copy_program, cudasafe, run
from support.distributed_cases import BAD, DEALT
from support.rig.warm import COLD_PYTHON

from lightning_cudasafe import load_bundle, replay

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the ranks fork, and need the crash writer")


def launch(folder, *arguments, **variables):
    """A healthy rank that was left hanging would hold the output open, and run into the time limit."""
    copy_program("distributed_jobs", folder, "job.py")
    return run(*arguments, cwd=folder, MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_DEBUG="WARN", **variables)


def only_bundle(folder, rank, kind, done=None):
    bundles = list(folder.glob("bundles/*"))
    assert len(bundles) == 1, done and done.stderr
    manifest = json.loads((bundles[0] / "manifest.json").read_text())
    assert (manifest["rank"], manifest["cause"]["kind"]) == (rank, kind)
    return bundles[0]


def check(report, rank):
    assert report.verdict == "reproduced", report.explanation
    assert (report.step.rank, report.step.batch_idx, report.culprit.dataset_indices) == (rank, 5, [BAD[rank]])
    assert "one_rank" in [caveat.code for caveat in report.caveats]


@pytest.mark.parametrize(("strategy", "rank"), [("ddp", 1), ("ddp_spawn", 0)])
def test_the_rank_that_raises_prints_the_report(strategy, rank, tmp_path):
    done = launch(tmp_path, "job.py", strategy)
    assert done.returncode != 0
    check(load_bundle(only_bundle(tmp_path, rank, "exception", done)).report, rank)
    assert f"dataset index {BAD[rank]}" in " ".join(done.stderr.split())


def test_rank_1_aborts_on_its_gpu(standin, tmp_path):
    done = launch(tmp_path, "job.py", "gpus", STANDIN_DEVICES="2")
    check(replay(only_bundle(tmp_path, 1, "abort", done)), 1)
    assert done.stderr.count("cudasafe: ") == done.stderr.count("cudasafe: Rank 1 died of SIGABRT") == 1


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_the_replay_is_the_rank_that_failed(place, standin, tmp_path):
    done = launch(tmp_path, "job.py", "contrastive", STANDIN_DEVICES="2")
    assert replay(only_bundle(tmp_path, 1, "abort", done), device=place).culprit.dataset_indices == [BAD[1]]


@pytest.mark.parametrize("is_on", [True, False])
def test_a_nan_gradient_is_a_fault_under_nccls_check(is_on, tmp_path):
    done = launch(tmp_path, "job.py", "nan_check", TORCH_NCCL_NAN_CHECK=str(int(is_on)))
    report = replay(only_bundle(tmp_path, 1, "abort", done))
    if is_on:
        check(report, 1)
        assert (report.rule, report.origin.op, report.origin.backward) == ("nan_in_collective", "sqrt", True)
    else:
        assert (report.verdict, report.culprit) == ("not_reproduced", None)


def test_a_sharded_run_that_clips_for_a_fused_optimizer_in_mixed_precision(tmp_path):
    bundle = only_bundle(tmp_path, 1, "exception", launch(tmp_path, "job.py", "fused"))
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["setup"]["precision"] = "bf16-mixed"  # FSDP allows neither on a CPU
    manifest["setup"]["trainer_arguments"] |= {"gradient_clip_val": 1.0, "gradient_clip_algorithm": "value"}
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    check(replay(bundle), 1)


def test_rank_1_aborts_under_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = launch(tmp_path, *torchrun, "job.py", "aborts", PYTHON_EXEC=COLD_PYTHON)  # torchrun's own children
    assert done.returncode != 0
    check(replay(only_bundle(tmp_path, 1, "abort", done)), 1)


@pytest.fixture(scope="module")
def forks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forks")
    done = launch(folder, "job.py", "--forks", "ddp_fork", "fork_aborts", "with", "without", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize(("name", "kind"), [("ddp_fork", "exception"), ("fork_aborts", "abort")])
def test_a_forked_rank_saves_its_own_batch(forks, name, kind):
    bundle = only_bundle(forks / name, 1, kind)
    assert (forks / name / "error").exists()
    assert json.loads((bundle / "manifest.json").read_text())["steps"][-1]["feeds"][0]["indices"] == DEALT[1]
    assert load_bundle(bundle).batch[1][1] == 4


@pytest.mark.parametrize("rank", [0, 1])
def test_no_collective_is_added_and_no_setting_or_weight_changed(forks, rank):
    ours, plain = (json.loads((forks / name / f"rank{rank}.json").read_text()) for name in ("with", "without"))
    assert ours == plain
    assert plain["collectives"] >= 16 and plain["variables"]["NCCL_DEBUG"] == "WARN"


@pytest.mark.parametrize("name", ["fsdp", "fully_shard"])
def test_a_sharded_model_is_diagnosed_without_its_weights(name, tmp_path):
    if name == "fully_shard" and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch's fully_shard does not run on the CPU")
    done = launch(tmp_path, "job.py", name)
    report = replay(only_bundle(tmp_path, 1, "exception", done))
    check(report, 1)
    assert (report.module, report.culprit.confirmed) == ("criterion", True)
    assert "sharded" in [caveat.code for caveat in report.caveats]
    refused = cudasafe("checkpoint", report.bundle)
    assert (report.resume, refused.returncode, "sharded" in refused.stderr) == (None, 2, True)
