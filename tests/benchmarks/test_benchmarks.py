"""The benchmarks run to their end. What they measure is not judged here."""

import re
import sys

import pytest
from support import TESTS, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


def test_each_kind_of_part_prints_its_figures(tmp_path):
    options = ["--rounds=1", "--seconds=0.01", "--warm-up=2", "--prog-bar=on", "--steps=100", "--of=mlp"]
    done = run(TESTS / "benchmarks" / "run.py", "mlp", "mlp-loop", "memory", "crash", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    rows = [re.split(r"\s{2,}", line) for line in done.stdout.splitlines()]
    wanted = {"plain", "idle callback", "ours", "naive recorder", "detect_anomaly", "peak by step 100", "bundle"}
    assert wanted <= {name for _, name, figure in rows if re.search(r"\d", figure)}
    assert ["mlp-loop with prog_bar", "ours"] in [row[:2] for row in rows]
    assert list(tmp_path.iterdir()) == []


def test_the_gpu_command_refuses_to_run_without_one(tmp_path):
    done = run(TESTS / "run_on_gpu.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "no CUDA GPU" in done.stderr
