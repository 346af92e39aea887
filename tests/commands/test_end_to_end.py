"""Whole scripts in their own processes, as a user runs them."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig

import pytest
from support import TESTS, copy_program, cudasafe, only_report, run, run_program

EXAMPLES = TESTS.parent / "examples"


def test_the_report_comes_once_after_the_traceback_and_freeing_does_not_abort(gpu, tmp_path):
    result = run_program("late_fault_with_a_bar", cwd=tmp_path, NO_COLOR="1", STANDIN_LAG="40")
    assert result.returncode == 1
    traceback, report = result.stderr.split("cudasafe: label out of range in criterion")
    assert traceback.count("Traceback") == 1 and "device-side assert triggered" in traceback
    assert "dataset index 163" in report and "the error surfaced in batch" in report
    *lines, last = report.splitlines()
    (bundle,) = tmp_path.glob("cudasafe/*")
    assert shlex.split(last) == ["cudasafe", "replay", str(bundle), "--pdb"]
    rescue = ["cudasafe", "checkpoint", str(bundle), "-o", "resume.ckpt"]
    prose = [line for line in lines if line.split() != rescue]  # a command stays on one line
    assert "\x1b" not in report and all(len(line) <= 80 and line == line.rstrip() for line in prose)


def test_a_script_that_catches_the_exception_still_gets_the_report(tmp_path):
    result = run_program("catches_the_exception", cwd=tmp_path, SLURM_NTASKS="1", WORLD_SIZE="1")
    assert result.returncode == 0
    assert result.stderr.partition("carrying on")[2].count("dataset index 9") == 1


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(TESTS.parent / "lightning_cudasafe", source / "lightning_cudasafe")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(TESTS.parent / name, source)
    assert run("-m", "build", "--wheel", "--no-isolation", cwd=source).returncode == 0
    (wheel,) = source.glob("dist/*.whl")
    shutil.unpack_archive(wheel, site, "zip")
    assert (site / "lightning_cudasafe" / "py.typed").exists()
    result = cudasafe("demo", cwd=tmp_path, cold=True, PYTHONPATH=str(site))
    assert result.returncode == 0
    assert "dataset index 173 (file='street_0173.png')" in result.stderr
    report = only_report(tmp_path)
    assert (report["module"], report["source"]["code"]) == ("criterion", "return self.criterion(self.net(image), mask)")


@pytest.mark.parametrize(
    ("name", "op", "field"),
    [
        ("computed_gather_index", "gather", "batch['points']"),
        ("bce_ignore_marker", "binary_cross_entropy", "batch[1]"),
        ("sampling_probabilities", "multinomial", "batch['legal']"),
    ],
)
def test_example(name, op, field, tmp_path):
    assert run(EXAMPLES / f"{name}.py", cwd=tmp_path).returncode == 1
    report = only_report(tmp_path)
    assert (report["op"], report["culprit"]["inputs"][0], report["culprit"]["dataset_indices"]) == (op, field, [41])


@pytest.mark.parametrize("on_import", ["", "import bitsandbytes"])
def test_distilgpt2_with_a_token_added(on_import, gpu, tmp_path):
    """As `examples/added_token.py` is, and with its model in a module whose import starts CUDA."""
    pytest.importorskip("transformers")
    script = EXAMPLES / "added_token.py"
    if on_import:
        (tmp_path / "tuning.py").write_text(f"{on_import}\n{script.read_text()}")
        (script := tmp_path / "train.py").write_text("import tuning\ntuning.main()")
    result = run(script, cwd=tmp_path, cold=bool(on_import))
    assert result.returncode == 1 and "GPU available: True (cuda), used: True" in result.stderr
    report = only_report(tmp_path)
    assert (report["module"], report["op"], report["value"]) == ("lm.transformer.wte", "embedding", 50257)
    assert (report["culprit"]["inputs"], report["culprit"]["dataset_indices"]) == (["batch['input_ids']"], [9])


def test_crash_read_debug_fix_confirm(tmp_path):
    project = tmp_path / "my project"
    project.mkdir()
    shutil.copy(EXAMPLES / "segmentation_label.py", project)
    crashed = run("segmentation_label.py", cwd=project)
    assert crashed.returncode == 1 and "ignore_index=255" in crashed.stderr
    assert "." * 18 + "#" * 6 in crashed.stderr
    (bundle,) = project.glob("cudasafe/*")
    first_report = (bundle / "report.json").read_bytes()

    pasted = crashed.stderr.splitlines()[-1].replace(
        "cudasafe", f"{shlex.quote(sys.executable)} -m lightning_cudasafe", 1
    )
    typed = "p 'seen', int(batch['mask'].max()), scores.device.type\nquit\n"
    debugged = subprocess.run(
        pasted, shell=True, cwd=tmp_path, input=typed, capture_output=True, text=True, timeout=300
    )
    assert debugged.returncode == 3
    assert re.search(r"> .*segmentation_label.py\(\d+\)training_step\(\)\n-> return self.criterion", debugged.stdout)
    assert "('seen', 255, 'cpu')" in debugged.stdout

    fixed = cudasafe("replay", bundle, "--model", "segmentation_label:fixed", cwd=project)
    assert (fixed.returncode, "nothing fails with the given model" in fixed.stdout) == (0, True)
    unfixed = cudasafe("replay", bundle, "--model", "segmentation_label:Segmenter", "--json", cwd=project)
    assert (unfixed.returncode, json.loads(unfixed.stdout)["culprit"]["dataset_indices"]) == (3, [41])
    assert (bundle / "report.json").read_bytes() == first_report


def test_run_attaches_to_an_unmodified_module_and_passes_its_arguments_on(tmp_path):
    assert run_program("unmodified", cwd=tmp_path).stdout == "[]\n[]\n"  # the entry point is inert
    result = cudasafe("run", "-m", "train", "9", "--help", "-m", cwd=tmp_path)
    assert (result.returncode, result.stdout.splitlines()[0]) == (1, "['9', '--help', '-m']")
    assert result.stderr.count("dataset index 9") == 1
    assert only_report(tmp_path)["culprit"]["dataset_indices"] == [9]


def test_run_exits_as_the_script_did(tmp_path):
    (tmp_path / "train.py").write_text("raise SystemExit(7)")
    assert cudasafe("run", "train.py", cwd=tmp_path).returncode == 7
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_run_leaves_the_recording_to_a_scripts_own_callback(tmp_path):
    copy_program("own_callback", tmp_path)
    result = cudasafe("run", "train.py", cwd=tmp_path)
    assert (result.returncode, result.stderr.count("dataset index 9")) == (1, 1)
    assert (len(list(tmp_path.glob("mine/*/report.json"))), (tmp_path / "cudasafe").exists()) == (1, False)


def test_the_command_is_installed():
    result = subprocess.run([f"{sysconfig.get_path('scripts')}/cudasafe", "--help"], capture_output=True, text=True)
    assert "training data" in " ".join(result.stdout.split())


def test_run_reaches_the_ranks_and_diagnoses_an_abort_last(tmp_path):
    copy_program("unmodified_rank_aborts", tmp_path)
    result = cudasafe("run", "train.py", cwd=tmp_path, MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    assert result.returncode != 0
    report = only_report(tmp_path)
    assert (report["step"]["rank"], report["culprit"]["dataset_indices"]) == (1, [43])
    assert result.stderr.splitlines()[-1].endswith("--pdb")
