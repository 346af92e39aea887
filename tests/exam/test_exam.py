"""Every exam case stays solved. `python tests/exam/run.py` marks the same cases, each in its own process."""

import importlib
import json
from pathlib import Path

import pytest
from exam import as_plain_loop
from exam.run import compare, read_expectation
from support import crash
from support.rig.gpu import trail_by

from lightning_cudasafe import replay

CASES = sorted((Path(__file__).parent / "cases").glob("*.py"))
EXPECTED = {case.stem: read_expectation(case) for case in CASES}
RUNS = [(name, on) for name, expect in EXPECTED.items() for on in expect.get("devices", ["cpu", "gpu"])]
PLAIN = [  # on the GPU, unless a case is for the CPU alone
    (case.stem, sorted(EXPECTED[case.stem].get("devices", ["gpu"]), key="gpu".__ne__)[0])
    for case in CASES
    if not as_plain_loop.needs_lightning(case)
]
# On shapes alone these are left open, and the others are solved.
NEED_WEIGHTS = (Path(__file__).parent / "need_weights.txt").read_text().split()
POISONED = [name for name, expect in EXPECTED.items() if expect.get("origin_batch_idx") is not None]


@pytest.fixture(autouse=True)
def importable_cases(monkeypatch):
    monkeypatch.syspath_prepend(CASES[0].parent)


def built(name):
    for package in ("transformers", "torch_geometric"):
        if package in (CASES[0].parent / f"{name}.py").read_text():
            pytest.importorskip(package)
    return importlib.import_module(name).build()


def crashed(name, device, folder, **capture):
    model, fit, options = built(name)
    loaders = [fit.get(key) for key in ("train_dataloaders", "val_dataloaders", "datamodule")]
    return crash(folder, device, model, *loaders, capture=capture, **options)


def mark(name, bundle, **options):
    return compare(EXPECTED[name], json.loads(replay(bundle, **options).to_json()))


@pytest.mark.parametrize(("name", "device"), RUNS, indirect=["device"])
def test_case_is_solved(name, device, tmp_path):
    bundle = crashed(name, device, tmp_path)
    assert mark(name, bundle) == ([], [])
    if device == "gpu":
        wrong, unknown = mark(name, bundle, device="meta")
        assert (wrong, bool(unknown)) == ([], name in NEED_WEIGHTS), unknown


@pytest.mark.parametrize(("name", "device"), PLAIN, indirect=["device"])
def test_case_is_solved_as_a_plain_loop(name, device, tmp_path):
    with pytest.raises((RuntimeError, IndexError)):
        as_plain_loop.train(*built(name), device, dirpath=tmp_path / "bundles", diagnose=False)
    (bundle,) = (tmp_path / "bundles").iterdir()
    assert mark(name, bundle) == ([], [])


@pytest.mark.parametrize("every", [1, 10**6])
@pytest.mark.parametrize("name", POISONED)
def test_the_poisoning_step_is_found_whenever_snapshots_were_taken(name, every, device, tmp_path):
    trail_by(5)  # or no later snapshot would ever be committed
    assert mark(name, crashed(name, device, tmp_path, anchor_every=every)) == ([], [])
