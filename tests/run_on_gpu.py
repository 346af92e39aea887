"""Run everything that needs a GPU, in parts of under ten minutes each, and print a short table.

To rehearse it without one: cd tests && python -m standin run_on_gpu.py
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import standin

ROOT = Path(__file__).resolve().parents[1]
TIME_LIMIT = 540  # seconds


def parts(is_real, jobs):
    """Each part's arguments for Python, and whether its whole output belongs in the table, or only its last line."""
    benchmark = ["tests/benchmarks/run.py", "--device", "cuda"]
    return {
        "tests": (["-m", "pytest", "-q", "-n", jobs, "-m", "gpu"], False),
        "exam": (["tests/exam/run.py", "--jobs", jobs], False),
        **{name: ([*benchmark, name], True) for name in ("resnet50", "gpt2", "mlp")},
        "memory": ([*benchmark, "memory", "--steps", "100000" if is_real else "100"], True),
        "crash": ([*benchmark, "crash", "--of", "mlp", "resnet50"], True),
    }


def run(arguments, log):
    """Returns "passed", "FAILED" or "TIMED OUT". The output is in `log` and `log`.err."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # it need not be installed
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    with log.open("w") as output, log.with_suffix(".err").open("w") as errors:
        command = [sys.executable, *arguments]
        child = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=errors, process_group=0)
    try:
        return "FAILED" if child.wait(TIME_LIMIT) else "passed"
    except subprocess.TimeoutExpired:
        return "TIMED OUT"
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"{', '.join(parts(True, ''))}; default: all")
    parser.add_argument("--jobs", default=str(min(os.cpu_count(), 8)), help="for the tests and the exam")
    parser.add_argument("--logs", type=Path, help="a folder for the whole output; default: a temporary one")
    options = parser.parse_args()
    known = parts(not standin.is_active(), options.jobs)
    if not {*options.parts} <= {*known}:
        parser.error(f"the parts are {', '.join(known)}")

    import torch

    if not torch.cuda.is_available():
        parser.error("there is no CUDA GPU")
    logs = options.logs or Path(tempfile.mkdtemp(prefix="cudasafe-gpu-"))
    logs.mkdir(parents=True, exist_ok=True)
    hardware = torch.cuda.get_device_name()
    print(f"{hardware}, torch {torch.__version__}. Logs are in {logs}", flush=True)
    results = []
    for name in options.parts or known:
        (arguments, is_table), log, began = known[name], logs / f"{name}.log", time.monotonic()
        results.append(run(arguments, log))
        lines = log.read_text().splitlines()
        print(f"{name:10}{results[-1]:10}{time.monotonic() - began:.0f} s", flush=True)
        for line in lines if is_table else lines[-1:]:
            print(f"    {line}", flush=True)
    return 0 if set(results) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
