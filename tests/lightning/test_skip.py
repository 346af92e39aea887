"""`skip=` keeps records out, and refuses a list that is not for this data."""

import json
from collections import defaultdict

import pytest
import torch
from support import trainer
from support.recovery_cases import BAD, BATCH, SIZE, Model, Records, shuffled
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SubsetRandomSampler, random_split

from lightning_cudasafe import CudaSafeCallback, bisect_epoch


class Notes(Model):
    def __init__(self):
        super().__init__()
        self.seen = defaultdict(list)

    def training_step(self, batch, batch_idx):
        parts = batch if "x" not in batch else {self.current_epoch: batch}
        for name, part in parts.items():
            self.seen[name] += part["index"].tolist()
        return sum(map(self.loss, parts.values()))

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen[f"validate {dataloader_idx}"] += batch["index"].tolist()


def fit(skip, *loaders, **options):
    trainer("cpu", CudaSafeCallback(skip=skip), **options).fit(model := Notes(), *loaders)
    return model.seen


LOADERS = {
    "shuffled": shuffled,
    "persistent_workers": lambda data: shuffled(data, num_workers=2, persistent_workers=True),
    "batch_sampler": lambda data: DataLoader(data, batch_sampler=BatchSampler(RandomSampler(data), BATCH, False)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_listed_records_stay_out_of_every_epoch_and_others_take_their_places(kind, said, tmp_path):
    (tmp_path / "bad.json").write_text(json.dumps({"by_loader": {"train": BAD}}))
    seen = fit("bad.json", LOADERS[kind](Records(bad=BAD)), max_epochs=2)
    for epoch in (0, 1):
        assert (len(seen[epoch]), set(seen[epoch])) == (SIZE, set(range(SIZE)) - set(BAD))
    assert said() == ["cudasafe: Skipping 3 records (train: 17, 101, 150)."]


def test_each_list_applies_to_its_own_loader():
    loaders = {"a": shuffled(Records()), "b": shuffled(Records(seed=1))}
    validation = [shuffled(Records(48, seed=seed), shuffle=False) for seed in (2, 3)]
    seen = fit({"by_loader": {"train batch['b']": [5], "validate 1": [7]}}, loaders, validation)
    assert [5 in seen[name] for name in "ab"] == [True, False]
    assert [7 in seen[f"validate {number}"] for number in (0, 1)] == [True, False]


def test_no_replacement_comes_from_outside_the_samplers_share():
    seen = fit({"by_loader": {"train": [3]}}, DataLoader(Records(), BATCH, sampler=SubsetRandomSampler(range(16))))
    assert set(seen[0]) == set(range(16)) - {3}


def test_a_loader_gives_its_records_again_afterwards():
    fit({"by_loader": {"train": [3]}}, data := shuffled(Records()))
    assert 3 in torch.cat([batch["index"] for batch in data])


def test_the_list_of_a_bisect_serves_its_split_and_no_other(tmp_path):
    def split(seed, share=0.75):
        return shuffled(random_split(Records(bad=BAD), [share, 1 - share], torch.Generator().manual_seed(seed))[0])

    result = bisect_epoch(Model(), split(0), find_all=True, trainer_kwargs={"accelerator": "cpu"})
    (tmp_path / "bad.json").write_text(result.to_json())
    assert result.by_loader["train"]
    assert set(fit("bad.json", split(0))[0]).isdisjoint(BAD)
    with pytest.raises(ValueError, match="the split differs"):
        fit("bad.json", split(1))
    with pytest.raises(ValueError, match="that had 144 records, and this has 96"):
        fit("bad.json", split(0, 0.5))


class Stream(IterableDataset):
    def __iter__(self):
        return (Records()[index] for index in range(16))


@pytest.mark.parametrize(
    ("by_loader", "dataset", "message"),
    [
        ({"train": [SIZE]}, Records, "different dataset: it has index 192"),
        ({"train batch['a']": [1]}, Records, "no loader of that name, only 'train'"),
        ({"train": [1]}, Stream, "not a DataLoader over a dataset with indices"),
        ({"train": list(range(SIZE))}, Records, "every record"),
    ],
)
def test_a_list_that_cannot_apply_is_refused(by_loader, dataset, message):
    with pytest.raises(ValueError, match=message):
        fit({"by_loader": by_loader}, DataLoader(dataset(), BATCH))


def test_a_missing_or_malformed_file_is_named_with_the_cause(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"bad\.json does not exist"):
        CudaSafeCallback(skip="bad.json")
    for text, message in {
        "{": "is not valid JSON",
        "[17]": 'has no mapping under "by_loader"',
        '{"by_loader": {"val": [1]}}': "names the loader 'val'",
        '{"by_loader": {"train": 17}}': "where a list of dataset indices should be",
        '{"by_loader": {"train": [-1]}}': "an integer from 0 up",
        '{"by_loader": {"train": ["17"]}}': "an integer from 0 up",
    }.items():
        (tmp_path / "bad.json").write_text(text)
        with pytest.raises(ValueError, match=rf"bad\.json.* {message}"):
            CudaSafeCallback(skip="bad.json")
