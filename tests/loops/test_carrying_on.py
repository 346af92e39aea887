"""Bisect, scan, skip and recover in loops other than Lightning's."""

import json
import socket
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support import copy_program, cudasafe, only_report, run, run_attached


@pytest.fixture
def script(gpu, tmp_path):
    copy_program("landmarks", tmp_path)
    return lambda **options: ("train.py", json.dumps(options))


def listed(file="bad.json"):
    return json.loads(Path(file).read_text())["by_loader"]


def files():
    return {file.name: file.read_bytes() for file in Path().iterdir() if file.is_file() and file.name != "bad.json"}


def test_a_bisect_proves_a_computed_index_and_its_list_lets_the_script_finish(script):
    job = script(points=[13, 50], workers=1, fetching="ahead")
    Path("weights.pt").write_text("of an earlier run")
    before = files()
    done = cudasafe("bisect", "--all", "--output", "bad.json", *job, timeout=90)
    assert (done.returncode, listed()) == (3, {"train": [13, 50]}), done.stderr
    assert files() == before
    assert run_attached("--skip", "bad.json", *job).returncode == 0


def test_a_trial_run_loads_its_data_through_the_network_and_uploads_nothing(script):
    with socket.create_server(("127.0.0.1", 0)) as server:
        done = cudasafe("bisect", *script(points=[50], port=server.getsockname()[1]))
        server.setblocking(False)
        sent = set()
        with suppress(BlockingIOError):
            while True:
                with server.accept()[0] as line:
                    sent.add(line.recv(99))
    assert (done.returncode, "dataset index 50" in done.stdout, sent) == (3, True, {b"set-up", b"batch"}), done.stderr


def test_a_search_that_is_cut_short_names_nobody(script):
    result = json.loads(cudasafe("bisect", "--json", "--max-trials", 2, *script(points=[50])).stdout)
    assert (result["trials"], result["minimal"], result["dataset_indices"]) == (2, False, [])


def test_a_bisect_names_no_record_of_a_loader_that_another_thread_reads(script):
    result = json.loads(cudasafe("bisect", "--all", "--json", *script(points=[50], fetching="thread")).stdout)
    assert (result["report"]["op"], result["dataset_indices"]) == ("gather", [])
    assert "in the main thread" in result["explanation"]


def test_a_bisect_of_a_healthy_script_finds_nothing(script):
    done = cudasafe("bisect", *script())
    assert (done.returncode, "No step failed" in done.stdout, set(files())) == (0, True, {"train.py"})


def test_a_witnessed_bundle_is_enough_for_a_scan(script, tmp_path):
    job = script(labels=[7, 41])
    assert run_attached(*job).returncode == 1
    before, report = files(), only_report(tmp_path)
    done = cudasafe("scan", report["bundle"], *job)
    assert (report["verdict"], done.returncode, listed()) == ("witnessed", 0, {"train": [7, 41]}), done.stderr
    assert files() == before


def test_a_plain_loop_is_started_again_without_the_proved_records(script):
    done = run_attached("--recover", *script(points=[13], labels=[41]))
    (skipped,) = Path("cudasafe").glob("skipped-*.json")
    assert (done.returncode, listed(skipped)) == (0, {"train": [13, 41]}), done.stderr
    assert "No state was rescued" in done.stderr
    assert Path("log.txt").read_text() == "started\n" * 3  # and the runs that proved them left no line


@pytest.mark.parametrize("field", ["labels", "points"])
def test_a_plain_loop_stops_if_its_model_is_too_small(field, script, tmp_path):
    done = run_attached("--recover", *script(**{field: list(range(3, 64, 10))}))
    assert (done.returncode, only_report(tmp_path)["blame"]) == (1, "mismatch"), done.stderr
    assert Path("log.txt").read_text() == "started\n" and "Skipping" not in done.stderr


def test_a_trainer_finishes_by_itself_with_the_bits_of_one_that_skipped_from_the_start(tmp_path):
    copy_program("recovering_trainer", tmp_path)
    done = run_attached("--recover", "train.py")
    assert done.returncode == 0 and "3 records (train: 5, 22, 47) skipped" in done.stderr, done.stderr
    recovered = torch.load("weights.pt")
    assert run("train.py", json.dumps({"skip": {"train": [5, 22, 47]}})).returncode == 0
    torch.testing.assert_close(recovered, torch.load("weights.pt"), rtol=0, atol=0)


def test_a_watched_trainer_goes_on_when_it_is_started_again(tmp_path):
    copy_program("recovering_trainer", tmp_path)
    options = json.dumps({"recover": True, "anchor_every": 1, "skip": {"train": [5, 22]}})
    assert run("train.py", options).returncode == 1
    done = run("train.py", options)
    assert done.returncode == 0 and "resumes from the rescued state" in done.stderr, done.stderr
    recovered = torch.load("weights.pt")
    assert run("train.py", json.dumps({"skip": {"train": [5, 22, 47]}})).returncode == 0
    torch.testing.assert_close(recovered, torch.load("weights.pt"), rtol=0, atol=0)
