"""`cudasafe run --recover`, and jobs that something else starts again."""

import json
import socket
from pathlib import Path

import pytest
import torch
from support import TESTS, copy_program, cudasafe, run
from support.recovery_cases import BAD, same_weights

EVERY_TEN = {"anchor_every": 10}
TWO_GPUS = {"STANDIN_DEVICES": "2"}


def prepared(name):
    (folder := Path(name).absolute()).mkdir(exist_ok=True)
    copy_program("recovering_job", folder)
    return folder


def recover(options, *flags, **variables):
    return cudasafe("run", "--recover", *flags, "train.py", json.dumps(options), cwd=prepared("job"), **variables)


def reference(options, skipped, **variables):
    """The weights of the same job with `skip=` from the start."""
    options = options | {"callback": {"skip": {"by_loader": skipped}}}
    done = run("train.py", json.dumps(options), cwd=prepared("reference"), **variables)
    assert done.returncode == 0, done.stderr
    return torch.load("reference/weights.pt")


def starts():
    return len(Path("job/starts.txt").read_text().split())


def log():
    return Path("job/cudasafe/recovery.log").read_text()


JOBS = {
    "unmodified": ({"bad": BAD}, {"train": BAD}),
    "accumulation": (
        {"bad": BAD[:2], "trainer": {"accumulate_grad_batches": 5}, "callback": EVERY_TEN},
        {"train": BAD[:2]},
    ),
    "poison": ({"kind": "poisonable", "silent": [30], "callback": {"anchor_every": 1}}, {"train": [30]}),
    "validation": ({"bad_validation": [3, 40], "callback": EVERY_TEN}, {"validate": [3, 40]}),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_recovered_job_has_the_weights_of_one_that_skipped_from_the_start(gpu, name):
    options, skipped = JOBS[name]
    options = options | {"trainer": {"accelerator": gpu} | options.get("trainer", {})}
    done = recover(options)
    assert done.returncode == 0, done.stderr
    assert same_weights(torch.load("job/weights.pt"), reference(options, skipped))
    ((loader, indices),) = skipped.items()
    assert 1 < starts() <= len(indices) + 1
    for text in (done.stderr, log()):
        assert text.count("Skipping dataset index") == len(indices)
        assert all(f"Skipping dataset index {index} of {loader}" in text for index in indices)
        assert "Restart 1 " in text
        assert "Summary: the job has finished" in text.splitlines()[-1]
    assert "could not be" not in log()
    if name == "poison":
        (report,) = (json.loads(file.read_text()) for file in Path("job/cudasafe").glob("*/report.json"))
        assert (
            report["resume"]["global_step"]
            <= report["culprit"]["step"]["global_step"]
            < report["step"]["global_step"] - 1
        )


def test_two_ranks_recover_with_their_own_random_states(standin):
    options = {"bad": BAD, "model": {"norm": True}, "trainer": {"accelerator": "gpu", "devices": 2}}
    done = recover(options | {"callback": {"anchor_every": 3}}, **TWO_GPUS)
    assert done.returncode == 0, done.stderr
    assert same_weights(torch.load("job/weights.pt"), reference(options, {"train": BAD}, **TWO_GPUS))
    assert "rank 1" in log()


def test_a_rank_that_borrows_its_weights_from_the_local_rank_zero_is_resumed_from(standin):
    options = {"bad": BAD[:2], "model": {"width": 2**17}, "trainer": {"accelerator": "gpu", "devices": 2}}
    options["trainer"]["max_epochs"] = 1
    done = recover(options | {"callback": {"anchor_every": 3}}, **TWO_GPUS)
    assert done.returncode == 0, done.stderr
    assert same_weights(torch.load("job/weights.pt"), reference(options, {"train": BAD[:2]}, **TWO_GPUS))
    assert "rank 1" in log() and "could not be" not in log()


def test_it_refuses_to_be_one_of_several_tasks():
    done = recover({}, SLURM_STEP_NUM_TASKS="4")
    assert (done.returncode, Path("job/starts.txt").exists()) == (2, False)


def test_ranks_whose_snapshots_are_due_at_different_times_still_resume_together():
    options = {"bad": [500], "size": 1024, "hurried": True, "trainer": {"devices": 2, "max_epochs": 1}}
    done = recover(options)
    assert done.returncode == 0, done.stderr
    assert "at global step 50," in log()
    assert same_weights(torch.load("job/weights.pt"), reference(options, {"train": [500]}))


def test_a_rank_that_aborts_is_diagnosed_and_the_job_goes_on():
    options = {"kind": "aborts", "bad": [17], "trainer": {"devices": 2}, "callback": {"anchor_every": 2}}
    done = recover(options)
    assert done.returncode == 0, done.stderr
    causes = {json.loads(file.read_text())["cause"]["kind"] for file in Path("job/cudasafe").glob("*/manifest.json")}
    assert "abort" in causes
    assert same_weights(torch.load("job/weights.pt"), reference(options, {"train": [17]}))


def test_torchrun_restarts_a_job_whose_rank_aborted():
    options = {"kind": "aborts", "bad": [17], "trainer": {"devices": 2}, "callback": {"recover": True}}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-conf=is_host=1"]
    own_store = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # or gloo finds the addresses of the ranks that died
    done = run(*torchrun, "train.py", json.dumps(options), cwd=prepared("job"), **own_store)
    assert done.returncode == 0, done.stderr
    assert "Summary: the job has finished after 1 restart" in log()
    assert same_weights(torch.load("job/weights.pt"), reference(options, {"train": [17]}))


def test_a_model_that_is_too_small_stops_with_its_report():
    done = recover({"classes": 1})
    assert (done.returncode, starts()) == (1, 1)
    assert "label out of range" in done.stderr
    assert "it would have to skip 35 records" in log() and "the head needs 4 outputs and has 1" in log()
    assert "Skipping" not in log()


@pytest.mark.parametrize(
    ("glitches", "status", "ending"), [(1, 0, "has finished"), (9, 1, "come back after its retry")]
)
def test_a_transient_fault_is_retried_once(glitches, status, ending, standin):
    done = recover({"glitches": glitches, "trainer": {"accelerator": "gpu", "max_epochs": 1}})
    assert (done.returncode, starts()) == (status, 2), done.stderr
    assert ending in log()
    assert "Skipping" not in log()


def test_restarts_are_limited():
    done = recover({"bad": BAD}, "--max-restarts", "0")
    assert (done.returncode, starts()) == (1, 1)
    assert "the limit of 0 restarts" in log()


def test_a_healthy_job_runs_once_and_leaves_nothing():
    done = recover({})
    assert (done.returncode, starts()) == (0, 1)
    assert not Path("job/cudasafe").exists()
    assert same_weights(torch.load("job/weights.pt"), reference({}, {}))


def test_each_start_of_a_hydra_job_has_a_folder_of_its_own():
    pytest.importorskip("hydra")
    copy_program("recovering_with_hydra", Path())
    done = cudasafe("run", "--recover", "train.py", "+lr=0.02", "hydra.job.chdir=True")
    assert done.returncode == 0, done.stderr
    assert len(list(Path("outputs").glob("*/*"))) == 2
    assert "Restart 1 resumes from the rescued state" in done.stderr


def test_the_example_finishes():
    done = cudasafe("run", "--recover", TESTS.parent / "examples" / "unattended_job.py")
    assert done.returncode == 0, done.stderr
    assert "2 records (train: 41, 310) skipped" in done.stderr.splitlines()[-1]
