"""Strict mode raises before the kernel, so the device lives and the loop can go on."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from support import Classifier, loader, trainer
from support.rule_cases import CASES, values

from lightning_cudasafe import CudaSafeCallback, OperandError, strict, watch


def test_each_rule_is_raised_and_the_device_goes_on(gpu):
    for name in CASES.keys() - {"bincount"}:
        case = CASES[name]
        healthy, bad, _ = values(case).cuda().split(4)
        with strict():
            with pytest.raises(OperandError) as caught:
                case.function(bad)
            case.function(healthy)
        torch.cuda.synchronize()
        report = caught.value.report
        assert (report.verdict, case.op in report.op.split(), case.valid in report.problem) == ("witnessed", True, True)


def test_the_error_is_of_both_kinds_and_travels_with_its_report():
    with strict(), pytest.raises(IndexError) as caught:
        F.cross_entropy(torch.zeros(3, 4), torch.tensor([0, 4, 1]))
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, RuntimeError)
    assert (error.report.value, error.report.element, error.report.source.file) == (4, [1], __file__)
    assert "needs 5 outputs" in " ".join(str(error.report).split())
    assert "cudasafe replay" not in str(error.report)


def test_a_watched_loop_skips_the_batch_and_leaves_no_bundle(gpu, tmp_path):
    model, skipped = torch.nn.Linear(6, 4).cuda(), []
    with watch(model, strict=True) as run:
        for number, batch in enumerate(run.batches(loader(bad=[19, 50]))):
            try:
                run.step(lambda batch: F.cross_entropy(model(batch[0].cuda()), batch[1].cuda()).backward(), batch)
            except OperandError:
                skipped.append(number)
    assert (skipped, run.report, list(tmp_path.iterdir())) == ([2, 6], None, [])


def test_one_that_is_not_caught_is_replayed_and_proved(gpu):
    callback = CudaSafeCallback(strict=True)
    with pytest.raises(OperandError):
        trainer(gpu, callback).fit(Classifier(), loader(bad=[19]))
    culprit = callback.report.culprit
    assert (callback.report.verdict, culprit.dataset_indices, culprit.confirmed) == ("reproduced", [19], True)
    assert torch.ones(1, device="cuda").item() == 1


def test_the_size_that_is_advised_takes_the_whole_batch_but_for_its_markers():
    with strict(), pytest.raises(OperandError) as caught:
        F.cross_entropy(torch.zeros(4, 4), torch.tensor([0, 4, 255, 6]))
    assert "needs 7 outputs or more" in caught.value.report.fix
