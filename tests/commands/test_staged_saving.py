"""The evidence is written first, and stays whatever happens to the weights."""

import random
import resource
import signal
import sys
from pathlib import Path

import pytest
from support import JOBS, run, trainer
from support.jobs import Wide
from support.planted import BAD, BAD_LABEL, Classifier, assert_proves, bundles, loader
from support.processes import started

from lightning_cudasafe import CudaSafeCallback, load_bundle, replay
from lightning_cudasafe._bundle.integrity import verify
from lightning_cudasafe._bundle.manifest import read_manifest


def assert_opens(bundle):
    verify(bundle, read_manifest(bundle))
    assert BAD_LABEL in load_bundle(bundle).batches[-1][1]
    assert load_bundle(bundle).report is None or load_bundle(bundle).report.error


def test_a_job_killed_at_any_moment_leaves_nothing_yet_or_a_bundle_that_opens(tmp_path, monkeypatch):
    """The job kills itself at one of the calls that open, rename or delete a file after its crash."""
    left = set()
    for moment in sorted(random.Random(0).sample(range(1, 60), 20)):
        (folder := tmp_path / str(moment)).mkdir()
        done = run(JOBS, "killed_at", moment, cwd=folder)
        assert done.returncode == -signal.SIGKILL, done.stderr
        for bundle in bundles(folder):
            assert_opens(bundle)
        whole = [read_manifest(bundle) for bundle in folder.glob("cudasafe/[!.]*")]
        left.add(tuple(snapshot.contents for snapshot in whole[0].snapshots[:1]) if whole else None)
    assert left == {None, (), ("no_weights",), ("full",)}


def test_the_batches_are_in_the_bundle_before_any_weight_is_written():
    seen = []

    def watch(event, arguments):
        if event == "open" and "anchor-" in str(arguments[0]) and not seen:
            seen.append(None)
            seen[:] = [bundle for bundle in bundles("cudasafe") if load_bundle(bundle).steps[-1].batch_idx == BAD // 8]

    sys.addaudithook(watch)
    with pytest.raises(IndexError):
        trainer("cpu", CudaSafeCallback(diagnose=False)).fit(Wide(), loader(bad=[BAD]))
    assert seen == bundles("cudasafe") != []
    assert not list(seen[0].glob("outline*"))


class FillsTheDisk(Wide):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == BAD // 8:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, resource.RLIM_INFINITY))


def test_a_full_disk_costs_only_the_weights(said):
    callback = CudaSafeCallback()
    with pytest.raises(IndexError):
        trainer("cpu", callback).fit(FillsTheDisk(), loader(bad=[BAD]))
    assert any("the weights could not be added" in line for line in said())
    assert_proves(callback.report)
    assert "no_weights" in [caveat.code for caveat in callback.report.caveats]
    assert [file for file in bundles("cudasafe")[0].iterdir() if "anchor" in file.name] == []


@pytest.mark.parametrize("how", ["abort", "raise"])
def test_one_rank_of_a_job_writes_the_weights(how):
    run(JOBS, "every_rank_fails", how)
    large = [bundle for bundle in bundles("bundles") if sum(file.stat().st_size for file in bundle.iterdir()) > 2**22]
    assert len(large) == 1
    assert [read_manifest(each).follows for each in bundles("bundles") if each not in large] in ([], [large[0].name])
    assert sorted(Path("bundles").iterdir()) == bundles("bundles")


def test_a_rank_that_follows_does_not_end_the_job_before_the_leaders_report():
    done = run(JOBS, "every_rank_raises_under_ddp")
    assert len(bundles("cudasafe")) == 2, done.stderr
    assert len(list(Path("cudasafe").glob("*/report.json"))) == 1
    assert done.stderr.count("label out of range") == 1, done.stderr


class Mistyped(Classifier):
    def training_step(self, batch, batch_idx):
        return batch[2]


def test_slips_have_their_own_allowance_of_bundles(said):
    for model in (Mistyped(), Mistyped(), Classifier(), Classifier()):
        with pytest.raises(IndexError):
            trainer("cpu", CudaSafeCallback(diagnose=False, max_bundles=1)).fit(model, loader(bad=[BAD]))
    causes = sorted(read_manifest(bundle).cause.message for bundle in bundles("cudasafe"))
    assert causes == [f"Target {BAD_LABEL} is out of bounds.", "list index out of range"]
    assert sum("max_bundles=1" in line for line in said()) == 2


def test_a_job_killed_during_the_proof_leaves_what_was_found_and_a_replay_finishes_it():
    with started(JOBS, "slow_proof", until="stalled") as job:
        job.signal_group(signal.SIGKILL)
        job.process.wait()
    (bundle,) = bundles("cudasafe")
    report = load_bundle(bundle).report
    assert (report.value, report.culprit.dataset_indices, report.culprit.confirmed) == (BAD_LABEL, [BAD], None)
    assert "unfinished" in [caveat.code for caveat in report.caveats]
    assert replay(bundle, time_limit=1e-9).verdict == "replay_failed"
    assert load_bundle(bundle).report == report
    replay(bundle)
    assert_proves(load_bundle(bundle).report)


def test_the_replay_gets_the_ring_buffers_memory_though_a_forked_worker_has_it_open():
    def measure(report):
        (worker,) = checked._iterator._workers
        files = [file for file in Path(f"/proc/{worker.pid}/fd").iterdir() if "memfd:cudasafe " in str(file.readlink())]
        sizes.extend(file.stat().st_size for file in files)

    checked, sizes = loader(num_workers=1, persistent_workers=True), []
    with pytest.raises(IndexError):
        trainer("cpu", CudaSafeCallback(time_limit=1e-9, on_report=measure)).fit(
            Validates(), loader(bad=[BAD]), checked
        )
    assert sizes == [0, 0]


class Validates(Wide):
    def validation_step(self, batch, batch_idx):
        pass
