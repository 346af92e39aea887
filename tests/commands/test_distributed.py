"""Two real gloo ranks on loopback. The bad label is in batch 5 of one of them."""

import json
import socket
import sys

import pytest
import torch
from support import run
from torch.utils.data import DistributedSampler

from lightning_cudasafe import load_bundle, replay

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the ranks fork, and need the sentinel")

# Lightning shuffles the data as it deals it out.
DEALT = [list(DistributedSampler(range(64), 2, rank, seed=0))[20:24] for rank in (0, 1)]
BAD = [indices[1] for indices in DEALT]

JOB = """
import json, os, sys, traceback
from pathlib import Path
import pytorch_lightning as pl, torch, torch.distributed as dist
from support import QUIET, Classifier, loader
from lightning_cudasafe import CudaSafeCallback

torch.set_num_threads(1)


class Watchdog(pl.Callback):
    '''As NCCL's does, it aborts a rank whose collective has failed.'''

    def setup(self, trainer, module, stage):
        step = trainer.fit_loop.epoch_loop.advance

        def advance(fetcher):
            try:
                step(fetcher)
            except (RuntimeError, IndexError):
                os.abort()

        trainer.fit_loop.epoch_loop.advance = advance


class Synced(Classifier):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, sync_dist=True)
        return loss


class Contrastive(Classifier):
    '''Each rank's labels point at its own rows of what all ranks hold. A bad one points past them all.'''

    def __init__(self):
        super().__init__()
        self.norm, self.home = torch.nn.SyncBatchNorm(4, affine=False), os.getpid()

    def loss(self, batch):
        own = self.net(batch[0])
        own = own if os.getpid() == self.home else self.norm(own)  # the stand-in lacks its kernels
        ranks = (self.global_rank, dist.get_rank(), int(os.environ["LOCAL_RANK"]))
        parts = [torch.empty_like(own) for _ in range(self.trainer.num_devices)]
        dist.all_gather(parts, own.detach())
        everyones = self.all_gather(own, sync_grads=True).flatten(0, 1) + torch.cat(parts)
        labels = torch.arange(4, device=self.device) + min(ranks) * 4 + batch[1] // 4 * 4
        return self.criterion(own @ everyones.t(), labels)


class Roots(Classifier):
    '''A bad label gives it a NaN gradient, on which NCCL's check would assert.'''

    def loss(self, batch):
        return (self.net(batch[0]).square().sum(1) * (batch[1] != 4)).sqrt().mean()


class NanCheck(pl.Callback):
    def on_after_backward(self, trainer, module):
        if trainer.global_rank == 1 and module.net.weight.grad.isnan().any():
            os.abort()


class Sharded(Classifier):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.LayerNorm(9), torch.nn.Linear(9, 4))


class Fused(Sharded):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), fused=True)


class FullyShard(Sharded):
    def configure_model(self):
        for part in (self.net[0], self.net):
            torch.distributed.fsdp.fully_shard(part, mesh=self.device_mesh["data_parallel"])


class FSDPOnCpu(pl.strategies.FSDPStrategy):
    def _setup_model(self, model):
        policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy({torch.nn.Linear})
        return torch.distributed.fsdp.FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), auto_wrap_policy=policy, use_orig_params=True
        )


class Census(pl.Callback):
    def on_train_end(self, trainer, module):
        facts = {
            "collectives": dist.group.WORLD._get_sequence_number_for_group(),
            "variables": {name: value for name, value in os.environ.items() if "NCCL" in name},
            "weights": module.net.weight.tolist(),
        }
        Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(facts))


def fit(strategy, *callbacks, model=Synced, bad=BAD[1:], capture=True, diagnose=False, kind="cpu", **options):
    pl.seed_everything(0)
    callbacks = [*callbacks, *[CudaSafeCallback("bundles", diagnose=diagnose)] * capture]
    options |= QUIET | {"devices": 2, "max_epochs": 1}
    trainer = pl.Trainer(accelerator=kind, strategy=strategy, callbacks=callbacks, **options)
    trainer.fit(model(), loader(bad=bad, batch_size=4))


GLOO = lambda: pl.strategies.DDPStrategy(process_group_backend="gloo")
JOBS = {
    "ddp": lambda: fit("ddp", diagnose=True),
    "ddp_spawn": lambda: fit("ddp_spawn", bad=BAD[:1], diagnose=True),
    "aborts": lambda: fit("ddp", Watchdog()),
    "gpus": lambda: fit(GLOO(), Watchdog(), model=Classifier, kind="gpu"),
    "contrastive": lambda: fit(GLOO(), Watchdog(), model=Contrastive, kind="gpu"),
    "nan_check": lambda: fit("ddp", NanCheck(), model=Roots),
    "fused": lambda: fit(FSDPOnCpu(), model=Fused),
    "ddp_fork": lambda: fit("ddp_fork"),
    "fork_aborts": lambda: fit("ddp_fork", Watchdog()),
    "with": lambda: fit("ddp_fork", Census(), bad=()),
    "without": lambda: fit("ddp_fork", Census(), bad=(), capture=False),
    "fsdp": lambda: fit(FSDPOnCpu(), model=Sharded),
    "fully_shard": lambda: fit(pl.strategies.ModelParallelStrategy(2, 1), model=FullyShard),
}
if __name__ == "__main__":
    if sys.argv[1] != "--forks":
        sys.exit(JOBS[sys.argv[1]]())
    for name in sys.argv[2:]:
        os.mkdir(name)
        os.chdir(name)
        try:
            JOBS[name]()
        except Exception:
            Path("error").write_text(traceback.format_exc())
        os.environ.pop("MASTER_PORT")
        os.chdir("..")
"""


def launch(folder, *arguments, **variables):
    """A healthy rank that was left hanging would hold the output open, and run into the time limit."""
    (folder / "job.py").write_text(f"BAD = {BAD}{JOB}")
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
    done = launch(tmp_path, *torchrun, "job.py", "aborts")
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
