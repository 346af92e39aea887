"""`cudasafe bisect`, on bundles and on unmodified scripts."""

import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import PROGRAMS, TESTS, copy_program, crash, cudasafe, loader, run
from support.bisect_cases import Shifting, shifting_data
from support.bisect_cases import one_thread as one_thread
from support.rig.warm import COLD_PYTHON
from torch.utils.data import DataLoader


def test_all_on_a_script_that_kills_the_device_in_its_second_epoch(gpu, tmp_path):
    copy_program("spoiled_second_epoch", tmp_path)

    done = cudasafe(
        "bisect", "--all", "--json", "--output", "bad.json", "train.py", "--device=gpu", 9, 77, 120, cwd=tmp_path
    )

    assert done.returncode == 3, done.stderr
    result = json.loads(done.stdout)
    assert result["by_loader"] == {"train": [9, 77, 120], "validate": [5]}
    assert {step["epoch"] for step in result["steps"]} == {1}
    assert json.loads((tmp_path / "bad.json").read_text()) == result
    assert list((tmp_path / "cudasafe").iterdir()) == [Path(result["bundle"])]


def test_a_healthy_script_exits_0_and_leaves_nothing(tmp_path):
    copy_program("spoiled_second_epoch", tmp_path)

    done = cudasafe("bisect", "--json", "train.py", "--device=cpu", cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    assert (json.loads(done.stdout)["steps"], json.loads(done.stdout)["dataset_indices"]) == ([], [])
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    ("target", "message"), [("missing", "Give one bundle"), (".", "is not a bundle"), ("empty.py", "made no step")]
)
def test_what_cannot_be_searched_exits_2_without_a_traceback(tmp_path, target, message):
    (tmp_path / "empty.py").touch()

    done = cudasafe("bisect", target, cwd=tmp_path)

    assert done.returncode == 2
    assert message in done.stderr and "Traceback" not in done.stderr


def pair_bundle(folder, device, size):
    data = DataLoader(shifting_data(size, mover=13, reacher=size - 30), 8)
    return crash(folder, device, Shifting(), data, capture={"anchor_every": 10_000})


def test_a_bundles_steps_are_searched_on_its_device(gpu, tmp_path):
    bundle = pair_bundle(tmp_path, "gpu", 128)
    before = sorted(bundle.iterdir())

    done = cudasafe("bisect", bundle, "--dirpath", "reduced", cwd=tmp_path)

    assert done.returncode == 3, done.stderr
    assert "Reduced to 2 samples in 2 steps" in done.stdout
    (saved,) = tmp_path.glob("reduced/*/bisect.json")
    assert json.loads(saved.read_text())["dataset_indices"] == [13, 98]
    assert sorted(bundle.iterdir()) == before


def test_ctrl_c_gives_the_best_so_far(tmp_path):
    command = [sys.executable, "-m", "lightning_cudasafe", "bisect", str(pair_bundle(tmp_path, "cpu", 512)), "--json"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        assert any("searching the steps" in line for line in child.stderr)
        child.send_signal(signal.SIGINT)
        result = json.loads(child.communicate(timeout=120)[0])

    assert child.returncode == 3
    assert not result["minimal"] and "interrupted" in result["explanation"]
    assert {1, 60} <= {step["batch_idx"] for step in result["steps"]}


def test_sigterm_leaves_no_search_and_no_scratch_folder(tmp_path):
    command = [COLD_PYTHON, "-m", "lightning_cudasafe", "bisect", str(pair_bundle(tmp_path, "cpu", 512))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, env=environment, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as child:
        assert any("searching the steps" in line for line in child.stderr)
        searches = Path(f"/proc/{child.pid}/task/{child.pid}/children").read_text().split()
        assert searches and list(tmp_path.rglob(".bisect*"))
        child.terminate()

    assert child.returncode == 128 + signal.SIGTERM
    assert not any(Path("/proc", search).exists() for search in searches)
    assert not list(tmp_path.rglob(".bisect*"))


def test_the_example_finds_its_bad_samples_and_trains_without_them(tmp_path):
    done = run(TESTS.parent / "examples" / "bisect_an_epoch.py", cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    assert "Trained without [41, 310, 477]" in done.stdout


@pytest.mark.parametrize("job", ["nan_loss", "compiled", "fetches", "value_error"])
def test_a_script_is_bisected_whatever_ends_it(job, tmp_path):
    done = cudasafe("bisect", "--json", PROGRAMS / "bisected_jobs.py", job, cwd=tmp_path)

    assert done.returncode == 3, done.stderr
    result = json.loads(done.stdout)
    assert result["dataset_indices"] == result["report"]["culprit"]["dataset_indices"] == [21]


def test_a_bundles_code_is_imported_in_the_runs_folder(tmp_path, monkeypatch):
    (tmp_path / "classes.txt").write_text("4")
    (tmp_path / "reads.py").write_text("import support; open('classes.txt')\nclass Model(support.Classifier): ...")
    monkeypatch.syspath_prepend(tmp_path)
    bundle = crash(tmp_path, "cpu", importlib.import_module("reads").Model(), loader(bad=[21]))
    (tmp_path / "elsewhere").mkdir()

    assert json.loads(cudasafe("bisect", "--json", bundle, cwd=tmp_path / "elsewhere").stdout)["dataset_indices"] == [
        21
    ]
