"""No way to replay a bundle touches the user's files or reaches their server, and the diagnosis is not lost to that."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import crash
from support.planted import BAD, BAD_LABEL, Classifier, assert_proves, loader
from support.processes import copy_program, cudasafe, environment

from lightning_cudasafe import replay


def users_files():
    files = [path for path in Path().rglob("*") if path.is_file() and path.name != "report.json"]
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in files}


def assert_not_reached(server):
    server.setblocking(False)
    with pytest.raises(BlockingIOError):
        server.accept()


def test_every_kind_of_replay_leaves_an_untidy_project_alone(tmp_path, tmp_path_factory, monkeypatch, gpu_or_cpu):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    copy_program("untidy_model", tmp_path, "untidy.py")
    monkeypatch.syspath_prepend(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        Path("port.txt").write_text(str(server.getsockname()[1]))
        model = __import__("untidy").Model()
        server.accept()[0].close()
        bundle = crash(tmp_path / "outputs", gpu_or_cpu, model, loader(bad=[BAD]))  # the import clears that folder
        before = users_files()

        assert_proves(replay(bundle))
        fresh = replay(bundle, model="untidy:build", device="cuda" if gpu_or_cpu == "gpu" else "cpu")
        assert (fresh.culprit.dataset_indices, fresh.culprit.confirmed) == ([BAD], True)
        assert "out of bounds" in cudasafe("replay", bundle, "--once").stderr
        assert f"dataset index {BAD}" in cudasafe("bisect", bundle, "--dirpath", elsewhere).stdout
        written = cudasafe("checkpoint", bundle, "-o", elsewhere / "last.ckpt")
        assert (elsewhere / "last.ckpt").exists(), written.stderr
        debugger = [sys.executable, "-m", "lightning_cudasafe", "replay", bundle, "--pdb"]
        typed = "import torch; torch.save(batch[1], 'labels.pt')\nq\n"
        subprocess.run(debugger, input=typed, text=True, env=environment(), timeout=300)

        assert BAD_LABEL in torch.load("labels.pt")
        os.remove("labels.pt")
        assert users_files() == before
        assert_not_reached(server)


class Reports(Classifier):
    def __init__(self, address):
        super().__init__()
        self.address = address

    def training_step(self, batch, batch_idx):
        try:
            socket.create_connection(self.address).close()
        except OSError as error:
            raise IndexError("Target 0 is out of bounds.") from error  # in the very words of the run's failure
        return self.loss(batch)


def test_a_refusal_is_named_and_not_taken_for_the_runs_failure(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        report = replay(crash(tmp_path, "cpu", Reports(server.getsockname()), loader(bad=[3])))
        server.accept()[0].close()
        assert_not_reached(server)
    assert (report.verdict, report.culprit) == ("replay_failed", None)
    assert "may not reach the network (test_users_files.py:" in report.explanation
