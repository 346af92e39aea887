"""Whole scripts on the GPU."""

import json

import pytest
from standin import is_active
from support import PROGRAMS, TESTS, cudasafe, only_report, run, run_program


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("autocast_cuda_region kernel", ["device_only None [41]"]),
        ("autocast_cuda_region transient", ["not_reproduced None None"]),
        ("autocast_cuda_region healthy", ["a healthy run"]),
        *((f"import_touches_cuda {how}", ["reproduced [41]"]) for how in ("capability", "tensor", "bitsandbytes")),
        ("is_cuda_branch", ["not_reproduced None None"]),
        ("kept_exception_kills_workers", ["diverging trial: NonfiniteLoss", "healthy trial: None"]),
        ("stream_attribute event", ["reproduced With sample 1 replaced"]),
        ("stream_attribute stream", ["reproduced With sample 1 replaced"]),
        ("sync_debug_mode", ["0 []", "1 []"]),
    ],
)
def test_program(command, expected, gpu, tmp_path):
    name, *arguments = command.split()
    if "standin." in (script := PROGRAMS / f"{name}.py").read_text() and not is_active():
        pytest.skip("it needs the stand-in")
    done = run(script, *arguments, cwd=tmp_path, TMPDIR=str(tmp_path))
    got = [line.removeprefix("GOT ") for line in done.stdout.splitlines()]
    assert [line[: len(start)] for line, start in zip(got, expected, strict=True)] == expected, done.stderr


def test_pinned_batches_and_snapshots_do_not_abort_the_exit(gpu, tmp_path):
    result = run_program("pinned_workers", cwd=tmp_path)
    final = result.stderr.rpartition("are still being counted")[2]  # a slow count has a report before it too
    assert (result.returncode, final.count("dataset index 3001")) == (1, 1)
    (bundle,) = tmp_path.glob("cudasafe/*")
    on_device = cudasafe("replay", bundle, "--device", "cuda", "--json", cwd=tmp_path, cold=True)
    assert (on_device.returncode, json.loads(on_device.stdout)["culprit"]["dataset_indices"]) == (3, [3001])


@pytest.mark.real_gpu
def test_the_triton_example(gpu, tmp_path):
    pytest.importorskip("triton")
    assert run(TESTS.parent / "examples" / "custom_kernel.py", cwd=tmp_path).returncode == 1
    report = only_report(tmp_path)
    assert (report["verdict"], report["module"], report["op"]) == ("device_only", "lookup", "look_up")
    assert report["culprit"]["dataset_indices"] == [41]
