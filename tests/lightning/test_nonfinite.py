"""`stop_on_nonfinite`."""

import pytest
import torch
from support import Classifier, crash, loader, trainer
from support.rig.gpu import trail_by

from lightning_cudasafe import CudaSafeCallback, load_bundle, replay

STOP = {"stop_on_nonfinite": True}


def with_feature(value, index, size=64):
    data = loader(size)
    data.dataset.tensors[0][index] = value
    return data


def test_a_nan_in_the_data_stops_the_run_and_is_traced_to_its_sample(device, tmp_path):
    model = Classifier()
    bundle = crash(tmp_path, device, model, with_feature(torch.nan, 43, 4000), capture=STOP, accumulate_grad_batches=2)
    assert model.trainer.fit_loop.epoch_loop.batch_idx < 100
    report = replay(bundle)
    assert (report.verdict, report.rule, report.value) == ("reproduced", "nonfinite_loss", "nan")
    assert (report.step.batch_idx, report.module, report.op) == (5, "criterion", "nll_loss")
    assert (report.culprit.inputs, report.culprit.dataset_indices, report.culprit.confirmed) == (
        ["batch[0]"],
        [43],
        True,
    )


def test_the_batch_that_poisoned_the_weights_is_named_not_the_one_whose_loss_showed_it(gpu, tmp_path):
    class Roots(Classifier):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + (batch[0] @ self.net.weight.T).square().sum(1).sqrt().mean()

    report = replay(crash(tmp_path, "gpu", Roots(), with_feature(0, 43), capture=STOP))
    assert (report.step.batch_idx, report.origin.op, report.origin.step.batch_idx) == (6, "sqrt", 5)
    assert (report.culprit.step.batch_idx, report.culprit.dataset_indices) == (5, [43])


def test_the_first_of_two_losses_of_the_very_last_step_counts(device, tmp_path):
    class TwoLosses(Classifier):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            self.manual_backward(self.net.bias.sum())

    bundle = crash(tmp_path, device, TwoLosses(), with_feature(torch.inf, 63), capture=STOP)
    assert load_bundle(bundle).batch[0][7].isinf().all()


def test_it_is_off_by_default(device, tmp_path):
    (run := trainer(device, CudaSafeCallback())).fit(model := Classifier(), with_feature(torch.nan, 3))
    assert run.global_step == 8 and model.net.weight.isnan().all()
    assert list(tmp_path.iterdir()) == []


def test_a_gradient_scalers_routine_overflows_do_not_stop_the_run(gpu):
    run = trainer("gpu", CudaSafeCallback(**STOP), precision="16-mixed")
    run.precision_plugin.scaler = torch.amp.GradScaler("cuda", init_scale=2.0**20)
    run.fit(Classifier(), loader())
    assert run.global_step == 8 and run.precision_plugin.scaler.get_scale() < 2**20


@pytest.mark.parametrize("steps", [5, 40])
def test_it_adds_no_synchronisation(standin, steps):
    trail_by(50)
    counts = []
    for options in ({}, STOP):
        before = standin.counters()
        trainer("gpu", CudaSafeCallback(**options)).fit(Classifier(), loader(8 * steps))
        counts.append((standin.counters() - before).syncs)
    assert counts[0] == counts[1]
