"""Compiled code accepts some values that eager kernels reject. A record that holds one is innocent."""

import pytest
import torch
import torch.nn.functional as F
from support import Computes, crash, trainer
from support.planted import accused, bundles
from torch import nn
from torch.utils.data import DataLoader

from lightning_cudasafe import CudaSafeCallback, replay
from lightning_cudasafe._bundle.manifest import read_manifest
from lightning_cudasafe._diagnose.leads import find_leads

INDUCTORS_OPS = "aot_eager_decomp_partition"  # This backend has Inductor's decompositions, and needs no C++ compiler.


def look_up(self, ids):
    return self.table.weight.index_select(0, ids)


def bundle_of(folder, device, step, planted):
    ids = torch.arange(48) % 10
    for index, value in planted.items():
        ids[index] = value
    return crash(folder, device, Computes(step, table=nn.Embedding(10, 2)), DataLoader(ids, batch_size=8))


def report_of(*arguments):
    return replay(bundle_of(*arguments))


@pytest.mark.parametrize(
    ("device", "harmless"), [("cpu", [25]), ("gpu", [3, 18])], ids=["same batch", "earlier steps"], indirect=["device"]
)
def test_a_negative_index_that_compiled_code_wraps_is_not_the_fault(device, harmless, tmp_path):
    step = torch.compile(look_up, backend=INDUCTORS_OPS)
    report = report_of(tmp_path, device, step, dict.fromkeys(harmless, -1) | {29: 99})
    assert (accused(report), report.culprit.confirmed, report.value) == ([29], True, 99), str(report)
    assert (report.op, report.step.batch_idx) == ("index_select", 3)
    assert "valid -10..9" in report.problem


def test_a_negative_index_is_the_fault_where_the_run_had_eager_kernels(gpu_or_cpu, tmp_path):
    squashed = torch.compile(F.softsign, backend="eager")
    halved = torch.compile(halve, backend=INDUCTORS_OPS)
    report = report_of(tmp_path, gpu_or_cpu, lambda self, ids: halved(squashed(look_up(self, ids))), {25: -1})
    assert (accused(report), report.culprit.confirmed, report.value) == ([25], True, -1), str(report)


def test_a_lead_gives_a_value_with_the_record_that_holds_it(tmp_path):
    bundle = bundle_of(tmp_path, "cpu", look_up, {25: -1, 29: 99})
    (lead,) = find_leads(bundle, read_manifest(bundle))
    assert "is 99 in dataset index 29, and unusual in 25 too" in lead.message


def halve(values):
    return values / 2


def takes_everything(self, ids):
    """Each op gets a value that its eager kernel rejects, and the fault comes last."""
    rows = look_up(self, ids.clamp(max=9))
    rows = rows + self.table.weight.index_add(0, ids.clamp(max=9), rows).sum()
    rows = rows + self.table.weight.index_copy(0, ids[:2].clamp(max=9), rows[:2]).sum()
    rows = rows + F.binary_cross_entropy(rows[:, 0].sigmoid(), ids.float()) + torch.bernoulli(ids.float()).sum()
    return rows + F.embedding(ids.abs(), self.table.weight)


def test_other_ops_that_compiled_code_does_not_check_accuse_nobody(tmp_path):
    report = report_of(tmp_path, "cpu", torch.compile(takes_everything, backend=INDUCTORS_OPS), {25: -1, 29: 99})
    assert (report.op, accused(report), report.culprit.confirmed) == ("embedding", [29], True), str(report)


def test_a_failure_to_compile_leaves_no_bundle_that_could_accuse_a_record(tmp_path):
    def broken_backend(graph, inputs):
        raise RuntimeError("no C++ compiler was found")

    model = Computes(torch.compile(look_up, backend=broken_backend), table=nn.Embedding(10, 2))
    with pytest.raises(RuntimeError, match="no C"):
        trainer("cpu", CudaSafeCallback(tmp_path)).fit(model, DataLoader(torch.tensor([1, -1, 2, 3]), batch_size=4))
    assert bundles(tmp_path) == []
