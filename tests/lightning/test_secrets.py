"""Secrets stay out of bundles and reports, and cost a diagnosis only if a step reads them. All here are made up."""

import re
import subprocess
import zlib
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import cudasafe, run_program, trainer
from support.frameworks import hugging_face_trainer
from support.planted import BAD, Classifier, assert_proves, bundles, labelled, loader
from torch.utils.data import DataLoader
from typer.testing import CliRunner

from lightning_cudasafe import CudaSafeCallback, load_bundle, watch
from lightning_cudasafe.cli import app


def leaks(*folders):
    """With those in whatever is compressed."""
    found = [file.read_bytes() for folder in folders for file in Path(folder).rglob("*") if file.is_file()]
    for stored in list(found):
        for start in re.finditer(rb"\x78\x01", stored):
            with suppress(zlib.error):
                found.append(zlib.decompressobj().decompress(stored[start.start() :]))
    return set(re.findall(rb"made-up-\w{8}|hunter|Made Up Ltd", b"\n".join(found)))


def run_job(folder, ending):
    arguments = "--api-key", "made-up-6f6f6f6f"
    done = run_program("holds_secrets", *arguments, cwd=folder, cold=True, ENDING=ending, CUSTOMER="Made Up Ltd")
    (bundle,) = bundles(folder)
    return done, bundle


def test_secrets_that_are_only_held_stay_out_and_cost_nothing(tmp_path):
    done, bundle = run_job(tmp_path, "raise")
    assert "The live model is unchanged." in done.stdout
    assert not leaks(bundle)
    (logged,) = tmp_path.rglob("cudasafe_report.txt")
    assert "made-up" not in "".join(logged.read_text().split())
    assert_proves(report := load_bundle(bundle).report)
    assert f"https://<withheld:login>@store.invalid/{BAD}.png" in report.culprit.records[0].fields.values()


def test_the_crash_writer_withholds_them_too(tmp_path):
    _, bundle = run_job(tmp_path, "abort")
    assert list(bundle.glob("anchor-*"))
    assert not leaks(bundle)


def test_a_replay_that_read_a_secret_accuses_nobody():
    """With the placeholder it would read the other labels, of which record 18's is bad."""
    model, password = torch.nn.Linear(6, 4), "".join(["hun", "ter"])
    pairs = zip(labelled(bad=[BAD]), labelled(bad=[18]), strict=True)
    rows = [(x, y, other) for (x, y), (_, other) in pairs]

    def step(batch):
        F.cross_entropy(model(batch[0]), batch[1 if password.isalpha() else 2]).backward()

    with pytest.raises(IndexError), watch(model) as run:
        for batch in run.batches(DataLoader(rows, 8)):
            run.step(step, batch)
    assert (run.report.verdict, run.report.culprit, run.report.blame) == ("reproduced", None, None)
    assert ["password" in each.message for each in run.report.caveats if each.code == "withheld"] == [True]


def test_a_variable_that_is_only_named_like_a_secret_reaches_the_replay():
    model, rows = torch.nn.Linear(6, 4), [{"x": x, "a": y * 0, "b": y} for x, y in labelled(bad=[BAD])]

    def step(batch):
        F.cross_entropy(model(batch["x"]), batch[task_key]).backward()

    with pytest.raises(IndexError), watch(model, anchor_every=100) as run:
        for task_key in ("a", "b"):  # noqa: B007 (the step reads it)
            for batch in run.batches(DataLoader(rows, 8)):
                run.step(step, batch)
    assert_proves(run.report)


class WithToken(Classifier):
    def __init__(self, hub_token, classes):
        super().__init__(classes)
        self.save_hyperparameters()


def test_a_rescued_checkpoint_loads_without_the_secret():
    with pytest.raises(IndexError):
        trainer("cpu", CudaSafeCallback(diagnose=False)).fit(WithToken("made-up-" + 4 * "7f", 4), loader(bad=[BAD]))
    assert cudasafe("checkpoint", *bundles("."), "-o", "resume.ckpt").returncode == 0
    expected = {"hub_token": "<withheld:hub_token>", "classes": 4}
    assert torch.load("resume.ckpt", weights_only=True)["hyper_parameters"] == expected
    assert WithToken.load_from_checkpoint("resume.ckpt").hparams == expected


def test_neither_the_hub_nor_git_gets_a_trainers_bundle():
    from huggingface_hub.utils import filter_repo_objects

    subprocess.run(["git", "init", "--quiet"], check=True)
    job = hugging_face_trainer("cpu", labelled(bad=[BAD]), hub_token="made-up-" + 4 * "8f")
    with pytest.raises(IndexError), watch(job, diagnose=False):
        job.train()
    (bundle,) = bundles(job.args.output_dir)
    assert not leaks(bundle)
    assert not list(filter_repo_objects(map(str, bundle.iterdir()), ignore_patterns=["_*", "checkpoint-*"]))
    assert b"manifest" not in subprocess.check_output(["git", "add", "--dry-run", "."])
    assert bundle.name in CliRunner().invoke(app, ["show"]).stdout
