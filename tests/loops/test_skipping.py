"""In every loop, a skipped record changes no result but by its absence, and no list is passed over in silence."""

import json
import socket
from collections import defaultdict
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import BasePredictionWriter
from pytorch_lightning.utilities import CombinedLoader
from support import copy_program, run, trainer
from support.frameworks import hugging_face_trainer
from support.plain import Net, crashes
from support.planted import labelled
from support.recovery_cases import Model, Records
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, Sampler, Subset, WeightedRandomSampler

from lightning_cudasafe import CudaSafeCallback, watch

RECORDS = range(21)
SKIPPED = [0, 4, 5, 6, 7, 20]  # the first record, a whole batch, and the last batch
OTHERS = [index for index in RECORDS if index not in SKIPPED]


class Notes(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = defaultdict(list)

    def training_step(self, batch, batch_idx):
        return self.weight * batch.sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen[dataloader_idx] += batch.tolist()
        self.log("mean", batch.float().mean(), batch_size=len(batch))

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.written = [each.tolist() for each in predictions], batch_indices[0]


def lightning(skip, *callbacks, **options):
    return trainer("cpu", CudaSafeCallback(skip=skip), *callbacks, **options)


@pytest.mark.parametrize(("size", "workers"), [(1, 0), (4, 0), (4, 1)])
def test_lightning_evaluates_and_predicts_the_other_records(size, workers):
    loader = DataLoader(RECORDS, size, num_workers=workers, persistent_workers=workers > 0)
    engine = lightning({"test": SKIPPED, "predict": SKIPPED}, writer := Writer("epoch"))
    (result,) = engine.test(model := Notes(), loader, verbose=False)
    assert (model.seen[0], result["mean"]) == (OTHERS, pytest.approx(sum(OTHERS) / len(OTHERS)))
    assert torch.cat(engine.predict(model, loader)).tolist() == OTHERS
    assert writer.written[0] == writer.written[1]


def test_no_batch_moves_up_past_the_limit_and_the_next_loader_is_whole():
    loaders = [DataLoader(RECORDS, 4) for _ in range(2)]
    lightning({"validate": SKIPPED}, limit_val_batches=2).validate(model := Notes(), loaders, verbose=False)
    assert model.seen == {0: [1, 2, 3], 1: list(range(8))}


class Parts(Notes):
    def training_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)
        return self.weight * 1

    def validation_step(self, batch, batch_idx):
        for name, part in batch.items():
            self.seen[name] += part.tolist()


@pytest.mark.parametrize(("mode", "workers"), [("max_size_cycle", 0), ("max_size", 0), ("min_size", 1)])
def test_combined_loaders_stay_in_pairs_or_the_list_is_refused(mode, workers):
    def validate(skip):
        loaders = {name: DataLoader(RECORDS, 4, num_workers=workers) for name in "ab"}
        lightning(skip).validate(model, CombinedLoader(loaders, mode), verbose=False)

    model = Parts()
    validate({"validate batch['a']": SKIPPED, "validate batch['b']": SKIPPED})
    assert model.seen == {"a": OTHERS, "b": OTHERS}
    model = Parts()
    with pytest.raises(ValueError, match="a whole batch would be left out"):
        validate({"validate batch['a']": SKIPPED})
    assert model.seen == {"a": [1, 2, 3], "b": [0, 1, 2, 3]}


def test_a_short_loader_beside_a_long_one_is_not_cut_to_its_own_limit():
    loaders = CombinedLoader({"a": DataLoader(range(8), 2), "b": DataLoader(range(16), 2)}, "max_size_cycle")
    lightning({"validate batch['a']": [0]}, limit_val_batches=0.5).validate(model := Parts(), loaders, verbose=False)
    assert model.seen["a"] == list(range(1, 8))


def test_a_list_without_marks_serves_only_the_first_dataset_of_its_name():
    callback, model = CudaSafeCallback(skip={"test": [3]}), Notes()
    for _ in range(2):
        trainer("cpu", callback).test(model, DataLoader(list(RECORDS), 4), verbose=False)
    assert 3 not in model.seen[0]
    with pytest.raises(ValueError, match="applied to a different dataset"):
        trainer("cpu", callback).test(model, DataLoader(list(reversed(RECORDS)), 4), verbose=False)

    class Reloads(Notes):
        def train_dataloader(self):
            return DataLoader(range(8 + self.current_epoch), 4)

    with pytest.raises(ValueError, match="that had 8 records, and this has 9"):
        lightning({"train": [3]}, max_epochs=2, reload_dataloaders_every_n_epochs=1).fit(Reloads())


@pytest.mark.parametrize("stage", ["train", "validate"])
def test_a_sampler_may_count_from_the_end(stage):
    with watch(Net(), skip={stage: SKIPPED}) as watching:
        batches = watching.batches(DataLoader(RECORDS, 4, sampler=range(-21, 0)), stage)
        assert set().union(*(watching.step(torch.Tensor.tolist, batch) for batch in batches)) == set(OTHERS)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_is_given_twice_has_the_list_of_each_name(workers):
    loader = DataLoader(RECORDS, 4, num_workers=workers)
    lightning({"validate 1": SKIPPED}).validate(model := Notes(), [loader, loader], verbose=False)
    assert model.seen == {0: list(RECORDS), 1: OTHERS}
    lightning({"train batch['b']": SKIPPED}).fit(model := Parts(), {"a": loader, "b": loader})
    assert (model.seen["a"], set(model.seen["b"])) == (list(RECORDS), set(OTHERS))


def test_a_loader_of_two_stages_has_the_list_of_each():
    class Estimates(Notes):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches  # It starts the training loader before the sanity check.
            return super().configure_optimizers()

        def on_train_batch_start(self, batch, batch_idx):
            self.seen["train"] += batch.tolist()

    loader = DataLoader(RECORDS, 4)
    lightning({"train": SKIPPED}, num_sanity_val_steps=1, val_check_interval=3).fit(
        model := Estimates(), loader, loader
    )
    assert (set(model.seen["train"]), model.seen[0]) == (set(OTHERS), [0, 1, 2, 3, *RECORDS, *RECORDS])


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("loop", ["plain", "fabric", "accelerate"])
def test_a_watched_evaluation_has_the_other_records(loop, size):
    from accelerate import Accelerator
    from lightning_fabric import Fabric

    loader, gather = DataLoader(RECORDS, size), torch.clone
    if loop == "fabric":
        loader = Fabric(accelerator="cpu").setup_dataloaders(loader)
    if loop == "accelerate":
        accelerator = Accelerator(cpu=True)
        loader, gather = accelerator.prepare(loader), accelerator.gather_for_metrics
    with watch(Net(), skip={"validate": SKIPPED}) as watching:
        for _ in range(2):
            assert (
                torch.cat([watching.step(gather, x) for x in watching.batches(loader, "validate")]).tolist() == OTHERS
            )


def test_a_trainer_gives_the_results_of_a_dataset_without_those_records():
    data = labelled(21)
    expected = hugging_face_trainer("cpu", data, Subset(data, OTHERS))
    skipping = hugging_face_trainer("cpu", data, data)
    with watch(skipping, skip={"validate": SKIPPED, "predict": SKIPPED}):
        assert skipping.evaluate()["eval_loss"] == expected.evaluate()["eval_loss"]
        predicted = skipping.predict(skipping.eval_dataset).predictions
    assert predicted.tolist() == expected.predict(expected.eval_dataset).predictions.tolist()


def test_two_ranks_count_each_other_record_once_and_never_wait_for_ever(tmp_path):
    copy_program("skipping_ranks", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = run(*torchrun, "train.py")
    assert "rank 1 has 9 batches to evaluate instead of 10" in done.stderr, done.stderr
    for rank in (0, 1):
        found = json.loads(Path(f"rank{rank}.json").read_text())
        assert (found.pop("count"), found.pop("mean")) == (18, pytest.approx((190 - 3) / 19))
        assert list(found.values()) == [[0, 1, *range(4, 20)]] * 6


class Once(Sampler):
    """A fold that says nothing of its records, and draws others each time that it is iterated."""

    starts = 0

    def __iter__(self):
        self.starts += 1
        yield from range(self.starts - 1, 14, 2)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"sampler": Once(), "batch_size": 1},
        lambda: {"sampler": Once(), "batch_size": 2, "num_workers": 1},
        lambda: {"batch_sampler": iter([[0], [4, 2], [6, 8, 10]])},
        lambda: {"sampler": RandomSampler(range(8)), "batch_size": 2},
        lambda: {"sampler": WeightedRandomSampler([1, 1e-30] * 10, 40), "batch_size": 2},
        lambda: {"sampler": DistributedSampler(RECORDS, 2, 0, shuffle=False), "batch_size": 2},
    ],
)
def test_training_has_only_records_that_its_own_sampler_drew(options):
    torch.manual_seed(0)
    drawn = [batch.tolist() for batch in DataLoader(RECORDS, **options())]
    torch.manual_seed(0)
    with watch(torch.nn.Identity(), skip={"train": [0, 4]}) as watching:
        given = [watching.step(torch.Tensor.tolist, x) for x in watching.batches(DataLoader(RECORDS, **options()))]
    assert list(map(len, given)) == list(map(len, drawn))
    assert set().union(*given) == set().union(*drawn) - {0, 4}


class Endless(DataLoader):
    """It starts one iterator for good, so that its workers are kept."""

    def __init__(self, *args):
        super().__init__(*args)
        self.iterator = super().__iter__()

    def __iter__(self):
        yield from self.iterator


def test_lightning_says_when_a_list_does_not_apply(said):
    loader = DataLoader(RECORDS, 4)
    with pytest.raises(ValueError, match="not one that torch starts"):
        lightning({"train": [3]}).fit(Notes(), Endless(RECORDS, 4))
    said()
    lightning({"train": [3], "test": [3]}).fit(Notes(), loader)
    assert len(said()) == 1
    lightning({"validate": [3]}).fit(Notes(), loader)
    assert any("has no validation" in line for line in said())
    lightning({"validate": [3]}).test(Notes(), loader, verbose=False)
    assert any("skips nothing" in line for line in said())


def test_watch_refuses_a_loop_without_batches_and_names_a_key_that_no_pass_had(said):
    loader = DataLoader(RECORDS, 4)
    with pytest.raises(ValueError, match=r"run\.batches"), watch(Net(), skip={"train": [3]}) as watching:
        for batch in loader:
            watching.step(pytest.fail, batch)
    with watch(Net(), skip={"train": [3], "test": [3]}) as watching:
        watching.step(len, torch.zeros(4))
        for stage in ("train", "validate"):
            for batch in watching.batches(loader, stage):
                watching.step(len, batch)
    (message,) = said()
    assert "'test' were not skipped" in message and "only 'train', 'validate'" in message


def test_a_trainer_refuses_before_it_trains_and_keeps_what_it_has_trained(said):
    engine = hugging_face_trainer("cpu", labelled(16), labelled(8), eval_strategy="epoch")
    with pytest.raises(ValueError, match="a Trainer's loaders"):
        watch(engine, skip={"test": [3]})
    with pytest.raises(ValueError, match="has index 8"), watch(engine, skip={"validate": [8]}):
        engine.train()
    assert engine.state.global_step == 0
    with watch(engine, skip={"train": [3], "validate 1": [3], "predict": [3]}):
        engine.train()
    (message,) = said()
    assert "'validate 1' were not skipped" in message


def test_a_job_that_recovers_from_neighbours_ends_as_one_that_skipped_them_from_the_start():
    def fit(bad, **options):
        torch.manual_seed(0)
        callback = CudaSafeCallback(anchor_every=1, **options)
        trainer("cpu", callback).fit(model := Model(), DataLoader(Records(16, bad=bad), 1))
        return [each.tolist() for each in model.parameters()]

    for _ in range(2):
        with crashes():
            fit([5, 6], recover=True)
    assert fit([5, 6], recover=True) == fit([5, 6], skip={"train": [5, 6]})


def test_a_validation_loader_that_is_made_again_keeps_its_list():
    data = Subset(RECORDS, RECORDS)
    with watch(Net(), skip={"validate": SKIPPED}) as watched:
        for _ in range(2):
            batches = watched.batches(DataLoader(data, 4), stage="validate")
            assert torch.cat([watched.step(torch.clone, batch) for batch in batches]).tolist() == OTHERS
