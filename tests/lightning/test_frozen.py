"""Weights that no optimizer moves are copied once, and yet every snapshot has the weights of its own step."""

import json
import warnings

import pytest
import pytorch_lightning as pl
import torch
from support import Classifier, crash, cudasafe, loader, run_program, trainer
from support.frozen_cases import CHANGES, FineTuned, snapshots
from support.rig.gpu import trail_by
from torch import nn

from lightning_cudasafe import BundleError, CudaSafeCallback, replay

BACKBONE = 256 * 256 * 4  # bytes


def test_frozen_weights_leave_the_device_once_and_add_no_synchronisation_per_snapshot(standin):
    trail_by(5)

    def traffic(steps):
        before = standin.counters()
        trainer("gpu", CudaSafeCallback(anchor_every=2)).fit(FineTuned(), loader(8 * steps))
        return standin.counters() - before

    _, short, long = map(traffic, (1, 4, 24))
    assert 10 * 256 * 4 < long.bytes_to_host - short.bytes_to_host < 2 * BACKBONE  # ten snapshots, without one layer
    assert long.syncs == short.syncs


@pytest.mark.parametrize("how", ["requires_grad", "not in the optimizer"])
def test_a_fault_that_needs_the_frozen_weights_is_diagnosed_from_their_one_copy(how, device, tmp_path):
    class LooksUp(Classifier):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.zeros(2**15), requires_grad=how != "requires_grad")
            self.table.data[7] = 99

        def loss(self, batch):
            return self.criterion(self.net(batch[0]), self.table.detach()[batch[1]].long())

        def configure_optimizers(self):
            return torch.optim.Adam(self.net.parameters())

    bundle = crash(tmp_path, device, LooksUp(), loader(bad=[43], label=7), capture={"anchor_every": 2})
    assert all("table" not in own and "table" in whole for _, own, whole in snapshots(bundle))
    report = replay(bundle)
    assert (report.verdict, report.value, report.culprit.dataset_indices) == ("reproduced", 99, [43])
    (bundle / "frozen.safetensors").unlink()
    with pytest.raises(BundleError, match=r"frozen\.safetensors"):
        replay(bundle)


@pytest.mark.parametrize("change", CHANGES)
def test_no_snapshot_has_a_stale_weight(change, device, tmp_path):
    class Spy(pl.Callback):
        """On disk, or its copies would be a part of each snapshot."""

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            weights = {name: weight.detach().cpu() for name, weight in module.named_parameters()}
            torch.save(weights, tmp_path / f"{batch_idx}.pt")

    trail_by(5)
    model, data = FineTuned(CHANGES[change]), loader(400, bad=[399])
    saved = list(snapshots(crash(tmp_path, device, model, data, callbacks=[Spy()], capture={"anchor_every": 3})))
    assert saved[-1][0]["batch_idx"] > 42
    for step, own, whole in saved:
        seen = torch.load(tmp_path / f"{step['batch_idx']}.pt")
        assert all(torch.equal(whole[name], weight) for name, weight in seen.items())
        assert "net.2.weight" not in own


def test_weights_that_are_loaded_and_frozen_after_the_sanity_check_are_shared_too(device, tmp_path):
    class Late(FineTuned):
        def on_train_start(self):
            self.net[1].weight.data.fill_(0.5)
            self.net[2].requires_grad_(False)

    model = Late()
    model.net[2].requires_grad_(True)
    for _, own, whole in snapshots(crash(tmp_path, device, model, loader(bad=[43]), loader(16))):
        assert own.keys().isdisjoint({"net.1.weight", "net.2.weight"})
        assert whole["net.1.weight"].unique().tolist() == [0.5]


def test_a_frozen_model_needs_room_for_one_copy(device, tmp_path):
    capture = {"memory_budget": 4 * BACKBONE, "anchor_every": 2}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "cudasafe.*few past batches")
        bundle = crash(tmp_path, device, FineTuned(), loader(bad=[60]), capture=capture)
    assert {snapshot["contents"] for snapshot in json.loads((bundle / "manifest.json").read_text())["anchors"]} == {
        "full"
    }
    assert sum(path.stat().st_size for path in bundle.iterdir()) < 4 * BACKBONE


def test_the_copy_of_a_weight_that_has_changed_does_not_crowd_the_weights_out(gpu, tmp_path):
    class Distils(FineTuned):
        def on_train_batch_end(self, *args):
            self.teacher.data.mul_(0.9)

    model = Distils()
    model.teacher = nn.Parameter(torch.ones(8 * BACKBONE), requires_grad=False)
    trail_by(5)
    capture = {"memory_budget": int(3.6 * model.teacher.nbytes * 4 / 3), "anchor_every": 2}  # three copies fit
    bundle = crash(tmp_path, "gpu", model, loader(160, bad=[159]), capture=capture)
    ((step, own, _),) = snapshots(bundle)
    assert step["batch_idx"] > 10 and {"teacher", "net.2.weight"} <= own.keys()


def test_the_crash_writer_saves_them_and_a_bisect_passes_them_on(tmp_path):
    assert "died of SIGABRT" in run_program("frozen_aborts", cwd=tmp_path).stderr
    (bundle,) = tmp_path.glob("cudasafe/*")
    result = json.loads(cudasafe("bisect", "--json", bundle, cwd=tmp_path).stdout)
    assert result["dataset_indices"] == result["report"]["culprit"]["dataset_indices"] == [43]
    assert (bundle / "frozen.safetensors").read_bytes() == (
        tmp_path / result["bundle"] / "frozen.safetensors"
    ).read_bytes()
