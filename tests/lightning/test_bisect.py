"""`bisect_epoch`. Each call starts a process, so one test checks several things."""

import copy
import json
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from support import Classifier, Computes, labelled, loader, trainer
from support.bisect_cases import (
    Fickle,
    Jittered,
    Positional,
    Rooted,
    Shifting,
    Stream,
    Tagger,
    padded,
    sentences,
    shifting_data,
    steps_run,
    tagged,
)
from support.bisect_cases import one_thread as one_thread
from support.markers import marker_for_trials
from torch.utils.data import DataLoader

from lightning_cudasafe import BisectError, bisect_epoch, load_bundle, replay

CPU = {"accelerator": "cpu"}


def batch_numbers(result):
    return [step.batch_idx for step in result.steps]


def test_one_bad_sample_in_512_steps_takes_at_most_12_trials(tmp_path):
    model = Tagger()
    weights, draws = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    result = bisect_epoch(model, DataLoader(tagged(512 * 64, bad_labels=[32_063]), 64), trainer_kwargs=CPU)

    assert (batch_numbers(result), result.dataset_indices) == ([500], [32_063])
    assert result.minimal and not result.flaky
    assert result.trials <= 12
    assert (result.report.verdict, result.report.module) == ("reproduced", "criterion")
    assert (result.report.culprit.dataset_indices, result.report.culprit.confirmed) == ([32_063], True)
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
    assert torch.equal(draws, torch.get_rng_state()) and model._trainer is None
    assert [path.name for path in tmp_path.iterdir()] == ["cudasafe"]
    assert list((tmp_path / "cudasafe").iterdir()) == [Path(result.bundle)]
    assert load_bundle(result.bundle).batch[1][63] == 4


def test_a_pair_in_512_steps_is_found_exactly_and_its_bundle_replays():
    data = DataLoader(shifting_data(4096, mover=301, reacher=4077), 8)

    result = bisect_epoch(Shifting(), data, trainer_kwargs=CPU)

    assert (batch_numbers(result), result.dataset_indices) == ([37, 509], [301, 4077])
    assert result.minimal and result.trials <= 80
    assert len(load_bundle(result.bundle).steps) <= 4
    report = replay(result.bundle)
    assert (report.verdict, report.op, report.step.batch_idx) == ("reproduced", "embedding", 509)
    assert result.report.culprit.dataset_indices == report.culprit.dataset_indices


def test_find_all_lists_7_of_4096_by_failure_in_about_one_pass(gpu, tmp_path):
    words, labels = [0, 1500, 1503, 4095], [700, 1501, 3000]  # one batch holds both kinds
    data = DataLoader(tagged(4096, words, labels), 16)

    result = bisect_epoch(Tagger(marker_for_trials("tally")), data, trainer_kwargs={"accelerator": gpu}, find_all=True)

    assert result.dataset_indices == result.by_loader["train"] == sorted(words + labels)
    assert {fault.module: fault.dataset_indices for fault in result.faults} == {"words": words, "criterion": labels}
    assert result.minimal
    assert steps_run(tmp_path / "tally") < 2 * len(data)  # starting again at each fault would take more
    assert torch.ones((), device="cuda").item() == 1  # the device lives on here


def test_the_sample_that_poisons_the_weights_is_named_and_the_next_batch_is_not():
    data = labelled(128)
    data.tensors[0][42] = 0

    result = bisect_epoch(Rooted(), DataLoader(data, 8), trainer_kwargs=CPU)

    assert (batch_numbers(result), result.dataset_indices) == ([5, 6], [42])


def test_find_all_lists_two_samples_whose_gradients_were_accumulated_together():
    data = labelled(128)
    data.tensors[0][[18, 27]] = 0

    result = bisect_epoch(
        Rooted(), DataLoader(data, 8), trainer_kwargs=CPU | {"accumulate_grad_batches": 4}, find_all=True
    )

    assert result.dataset_indices == [18, 27] and result.minimal


def test_find_all_does_not_accuse_samples_by_draws_that_the_run_never_made():
    data = shifting_data(128, mover=0, reacher=0)
    _, labels, _, rows = data.tensors
    rows[:] = 0
    labels[1], rows[11::8] = 4, 3  # one bad label, and in each later batch a row with no room to be jittered

    result = bisect_epoch(Jittered(), DataLoader(data, 8), trainer_kwargs=CPU, find_all=True, seed=1)

    assert result.dataset_indices == [1]
    assert len(result.steps) < 8  # each step has a draw of its own


class Data(pl.LightningDataModule):
    def __init__(self, bad):
        super().__init__()
        self.bad = bad

    def train_dataloader(self):
        return loader(256, self.bad, shuffle=True)

    def val_dataloader(self):
        return loader(16)


class Witness(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batch_idx, self.inputs = batch_idx, batch[0]


def test_a_checkpoint_and_a_seed_recreate_a_later_epochs_order(tmp_path):
    class Spoil(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 1:
                trainer.train_dataloader.dataset.tensors[1][99] = 4

    witness, model = Witness(), Classifier()
    saver = pl.callbacks.ModelCheckpoint(tmp_path / "saved")
    run = trainer("cpu", Spoil(), witness, saver, max_epochs=5, enable_checkpointing=True)
    pl.seed_everything(7)
    with pytest.raises(IndexError):
        run.fit(model, Data(bad=[]))

    result = bisect_epoch(model, datamodule=Data([99]), trainer_kwargs=CPU, ckpt_path=saver.best_model_path, seed=7)

    assert [(step.epoch, step.batch_idx) for step in result.steps] == [(2, witness.batch_idx)]
    assert result.steps[0].global_step == run.global_step
    assert torch.equal(load_bundle(result.bundle).batch[0], witness.inputs)
    assert result.dataset_indices == [99]


def test_validation_is_covered_at_a_given_epoch():
    validation = [loader(16), loader(32, bad=[21])]

    result = bisect_epoch(Classifier(), loader(), val_dataloaders=validation, trainer_kwargs=CPU, epoch=3)

    assert [(s.stage, s.epoch, s.dataloader_idx, s.batch_idx) for s in result.steps] == [("validate", 3, 1, 2)]
    assert result.by_loader == {"validate 1": [21]}


def test_a_ragged_stream_gives_a_position_and_a_label_but_no_index():
    result = bisect_epoch(Tagger(), DataLoader(Stream(40, bad=29), 8, collate_fn=padded), trainer_kwargs=CPU)

    (sample,) = result.faults[0].samples
    assert (sample.step.batch_idx, sample.position, result.dataset_indices) == (3, 5, None)
    assert "line 29" in str(result) and "\x1b" not in str(result)


def test_find_all_names_overlong_sentences_in_neighbouring_batches():
    data = DataLoader(sentences(40, too_long=[10, 19]), 8, collate_fn=padded)

    assert bisect_epoch(Positional(), data, trainer_kwargs=CPU, find_all=True).dataset_indices == [10, 19]


def test_no_sample_is_accused_when_the_model_fits_none():
    result = bisect_epoch(Classifier(), loader(16, bad=range(16)), trainer_kwargs=CPU, find_all=True)

    assert (batch_numbers(result), result.dataset_indices, result.report.blame) == ([0, 1], [], "mismatch")


def test_a_flaky_failure_accuses_nobody(tmp_path):
    result = bisect_epoch(Fickle(marker_for_trials("visits")), loader(), trainer_kwargs=CPU)

    assert result.flaky and not result.minimal
    assert (batch_numbers(result), result.dataset_indices, result.report.culprit) == ([3], [], None)
    assert "Flaky" in str(result)


def test_a_spent_budget_gives_the_best_so_far():
    data = DataLoader(shifting_data(512, mover=3, reacher=510), 8)

    result = bisect_epoch(Shifting(), data, trainer_kwargs=CPU, max_trials=5)

    assert result.trials == 5 and not result.minimal
    assert {0, 63} < set(batch_numbers(result)) and len(result.steps) < 32
    assert result.dataset_indices == []
    assert json.loads(Path(result.bundle, "bisect.json").read_text())["minimal"] is False


def test_with_no_time_at_all_nothing_is_claimed():
    result = bisect_epoch(Classifier(), loader(4096, bad=[4000]), trainer_kwargs=CPU, time_limit=1e-6)

    assert (result.verdict, result.minimal, result.dataset_indices) == ("replay_failed", False, [])


def test_an_epoch_past_the_disk_limit_is_refused(tmp_path):
    with pytest.raises(BisectError, match="Raise disk_limit"):
        bisect_epoch(Classifier(), loader(4096), trainer_kwargs=CPU, disk_limit=100_000)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("wrong", [{"epoch": -1}, {"max_trials": 0}, {"time_limit": 0}, {"disk_limit": -1}])
def test_senseless_arguments_are_refused(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        bisect_epoch(Classifier(), loader(), **wrong)


def test_diverged_weights_accuse_nobody_as_in_the_report():
    model = Computes(lambda self, x: (x * self.scale * 59.4).exp().multinomial(1) * 0)
    data = torch.rand(400, 2, generator=torch.Generator().manual_seed(3)) + 0.5

    result = bisect_epoch(model, DataLoader(data, 8), trainer_kwargs=CPU)

    assert (result.verdict, result.report.blame) == ("reproduced", "model")
    assert (result.dataset_indices, result.by_loader, result.report.culprit) == ([], {}, None)


def test_samples_that_only_meet_what_an_earlier_one_did_are_not_listed():
    data = shifting_data(64, mover=13, reacher=40)
    data.tensors[3][[41, 42, 60]] = 3

    for find_all in (False, True):
        result = bisect_epoch(Shifting(), DataLoader(data, 8), trainer_kwargs=CPU, find_all=find_all)
        assert result.dataset_indices == result.report.culprit.dataset_indices == [13]


def test_a_fault_that_builds_up_over_many_steps_is_no_samples():
    def step(self, amounts):
        self.total += amounts.sum()
        return self.table(self.total)

    model = Computes(step, table=torch.nn.Embedding(50, 2))
    model.register_buffer("total", torch.tensor(0))
    amounts = torch.ones(80, dtype=torch.long)
    amounts[43] = 3

    result = bisect_epoch(model, DataLoader(amounts, 8), trainer_kwargs=CPU)

    assert (len(result.steps), result.dataset_indices, result.report.culprit) == (6, [], None)


def test_a_bad_first_batch_is_the_datas_fault_if_a_later_one_passes():
    result = bisect_epoch(Classifier(), loader(16, bad=[0, 1, 2, 9], batch_size=4), trainer_kwargs=CPU, find_all=True)

    assert (result.dataset_indices, result.report.culprit.dataset_indices) == ([0, 1, 2, 9], [0, 1, 2])


def test_a_part_of_the_batch_that_cannot_be_saved_does_not_stop_a_bisect():
    class Hostile:
        def __reduce_ex__(self, protocol):
            raise ZeroDivisionError

    data = loader(bad=[43], collate_fn=lambda rows: [*torch.utils.data.default_collate(rows), Hostile()])
    assert bisect_epoch(Classifier(), data, trainer_kwargs=CPU).dataset_indices == [43]
