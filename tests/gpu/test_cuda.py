"""Real asserts on a real GPU. Each kills its process, so each gets its own."""

import json
import os

import pytest
import torch
from exam.run import mark, read_expectation
from rule_cases import CASES as RULE_CASES
from support import TESTS, cudasafe, only_report, run, run_script
from test_frozen import anchors

DEVICE = os.environ.get("TEST_DEVICE", "cuda")  # run.py rehearses with "sim"
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
pytestmark = [needs_cuda] if DEVICE == "cuda" else []

EXAM = [
    case for case in sorted(TESTS.glob("exam/cases/*.py")) if "cuda" in read_expectation(case).get("devices", ["cuda"])
]
SILENT = {"ctc", "multilabel"}  # their kernels do not assert, so the run may not crash at all
IMPORTS = f"""
    import torch
    {"import simdevice" if DEVICE == "sim" else ""}
    from torch.utils.data import DataLoader
    from support import Classifier, Computes, loader, trainer
    from lightning_cudasafe import CudaSafeCallback
    DEVICE = {DEVICE!r}
"""


@needs_cuda
@pytest.mark.parametrize("case", EXAM, ids=lambda case: case.stem)
def test_exam_case(case):
    result = mark(case, "cuda")
    assert (result.wrong, result.unknown) == ([], [])


@pytest.mark.parametrize("name", sorted(RULE_CASES.keys() - SILENT))
def test_rule(name, tmp_path):
    source = f"""
    from rule_cases import CASES, values
    case = CASES[{name!r}]
    model = Computes(lambda self, batch: case.function(batch))
    trainer(DEVICE, CudaSafeCallback()).fit(model, DataLoader(values(case), batch_size=4))
    """
    assert run_script(tmp_path, IMPORTS + source).returncode == 1
    report = only_report(tmp_path)
    assert (report["op"], report["culprit"]["dataset_indices"]) == (RULE_CASES[name].op, [6])


def test_pinned_batches_and_anchors_do_not_abort_the_exit(tmp_path):
    source = """
    data = loader(4000, bad=[3001], pin_memory=True, num_workers=2)
    trainer(DEVICE, CudaSafeCallback(anchor_every=5)).fit(Classifier(), data)
    """
    result = run_script(tmp_path, IMPORTS + source)
    assert (result.returncode, result.stderr.count("dataset index 3001")) == (1, 1)
    (bundle,) = tmp_path.glob("cudasafe/*")
    on_device = cudasafe("replay", bundle, "--device", DEVICE, "--json", cwd=tmp_path)
    assert (on_device.returncode, json.loads(on_device.stdout)["culprit"]["dataset_indices"]) == (3, [3001])


@needs_cuda
def test_a_healthy_run_is_unchanged_and_gains_no_synchronisation_per_step(tmp_path):
    source = """
    import warnings

    def fit(steps, *callbacks):
        torch.manual_seed(0)
        model = Classifier()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer(DEVICE, *callbacks).fit(model, loader(8 * steps, pin_memory=True))
        return model.net.weight, sum("synchronizing" in str(warning.message) for warning in caught)

    torch.cuda.set_sync_debug_mode("warn")
    fit(2)
    added = []
    for steps in (5, 50):
        (plain, before), (recorded, after) = fit(steps), fit(steps, CudaSafeCallback(anchor_every=3))
        assert torch.equal(plain, recorded)
        added.append(after - before)
    assert added[0] == added[1], added
    """
    result = run_script(tmp_path, IMPORTS + source)
    assert result.returncode == 0, result.stderr


def test_frozen_weights_are_shared_and_one_that_moves_is_not(tmp_path):
    source = """
    from test_frozen import CHANGES, FineTuned
    model = FineTuned(CHANGES["an average through .data"])
    trainer(DEVICE, CudaSafeCallback(anchor_every=5)).fit(model, loader(4000, bad=[3001], pin_memory=True))
    """
    assert run_script(tmp_path, IMPORTS + source).returncode == 1
    assert only_report(tmp_path)["culprit"]["dataset_indices"] == [3001]
    _, own, whole = list(anchors(*tmp_path.glob("cudasafe/*")))[-1]
    assert "net.1.weight" in own and "net.2.weight" in whole.keys() - own.keys()


@needs_cuda
def test_the_triton_example(tmp_path):
    pytest.importorskip("triton")
    assert run(TESTS.parent / "examples" / "custom_kernel.py", cwd=tmp_path).returncode == 1
    report = only_report(tmp_path)
    assert (report["verdict"], report["module"], report["op"]) == ("device_only", "lookup", "look_up")
    assert report["culprit"]["dataset_indices"] == [41]
