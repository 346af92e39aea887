"""What becomes of a sampler's draws, and which lists and datasets are taken for each other."""

import itertools
import random
from collections import UserDict
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from lightning_cudasafe._data.datasets import difference, mark_of
from lightning_cudasafe._data.draws import left_out, left_out_in_step, substituted
from lightning_cudasafe._data.skip_list import read_skip_list


def cases():
    for seed in range(300):
        rng = random.Random(seed)
        drawn = rng.sample(range(60), rng.randint(2, 30))
        size = rng.choice([1, 2, 3, 8])
        batches = [drawn[at : at + size] for at in range(0, len(drawn), size)]
        yield batches, rng.sample(drawn, rng.randint(1, len(drawn) - 1))


def flat(batches):
    return [index for batch in batches for index in batch]


def test_substitutes_keep_the_sizes_and_are_records_that_were_drawn():
    for batches, skipped in cases():
        given = list(substituted(iter(batches), skipped))
        assert list(map(len, given)) == list(map(len, batches))
        assert set(flat(given)) == set(flat(batches)) - set(skipped)


def test_a_longer_list_changes_no_batch_before_the_new_record_is_first_used():
    for batches, skipped in cases():
        before, after = (list(substituted(iter(batches), each)) for each in (skipped[1:], skipped))
        first = next(number for number, batch in enumerate(before) if skipped[0] in batch)
        assert before[:first] == after[:first]


def test_a_damaged_run_of_records_does_not_put_its_weight_on_one_other():
    given = list(substituted(iter(range(100)), range(50, 100)))
    assert sorted(given) == sorted([*range(50), *range(50)])


def test_an_endless_sampler_of_skipped_records_is_refused():
    with pytest.raises(ValueError, match="every record"):
        next(substituted(itertools.repeat([3]), {3}))


def test_evaluation_has_each_other_record_once_and_ranks_keep_their_steps_while_they_can():
    for batches, skipped in cases():
        others = [index for index in flat(batches) if index not in skipped]
        alone, in_step = list(left_out(batches, skipped)), list(left_out_in_step(batches, skipped))
        assert flat(alone) == flat(in_step) == others
        assert all(alone) and all(in_step) and len(in_step) <= len(batches)
    assert list(left_out_in_step([[0, 1], [2, 3], [4]], {4})) == [[0, 1], [2], [3]]
    assert list(left_out_in_step([[0, 1], [2, 3], [4]], {0, 1})) == [[2], [3], [4]]


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor])
def test_a_draw_keeps_its_form(form):
    (given,) = substituted(iter([form([1, 2])]), {2})
    assert (type(given), list(given)) == (type(form([1, 2])), [1, 1])


MASK = torch.tensor([False, True, False])


@pytest.mark.parametrize(
    "given", [MASK, list(MASK), MASK.numpy(), list(MASK.numpy()), MASK[:, None], [MASK[1:2]], MASK.byte()]
)
def test_a_mask_is_not_read_as_the_indices_0_and_1(given):
    with pytest.raises(ValueError, match="mask"):
        read_skip_list({"train": given})


def test_indices_may_be_tensors():
    for given in (MASK.nonzero(), list(MASK.nonzero()), list(MASK.nonzero().flatten())):
        assert read_skip_list({"train": given}).by_loader == {"train": [1]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"by_loader": {"train": [1], "train": [2]}}', "'train' twice"),
        ('{"by_loader": {"train": [1]}, "by_loader": {}}', "'by_loader' twice"),
        ('{"by_loader": {"train": [1]}, "validate": [2]}', "'validate' beside"),
    ],
)
def test_no_part_of_a_file_is_dropped(text, message, tmp_path):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_skip_list(tmp_path / "bad.json")


class Holds(Dataset):
    def __init__(self, table):
        self.table = table

    def __len__(self):
        return 40


@dataclass
class Row:
    label: int


class Frame:
    """What is read of a DataFrame."""

    def __init__(self, rows):
        self._rows = np.array(rows)[:, None]

    def __len__(self):
        return len(self._rows)

    @property
    def iloc(self):
        return self._rows


TABLES = {
    "dict": lambda rows: {"x": np.array(rows), "same": [0] * 40},
    "tokenizer": lambda rows: UserDict(input_ids=[[0, row] for row in rows]),
    "nested": lambda rows: SimpleNamespace(splits={"train": torch.tensor(rows)}),
    "dataset": lambda rows: TensorDataset(torch.tensor(rows)),
    "subset": lambda rows: Subset(TensorDataset(torch.arange(100)), rows),
    "dataclasses": lambda rows: list(map(Row, rows)),
    "frame": Frame,
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_mark_sees_columns_below_the_dataset(table):
    rows = list(range(40))
    mark = mark_of(Holds(table(rows)))
    assert difference(Holds(table(rows)), mark) is None
    assert difference(Holds(table([*rows[:2], 99, *rows[3:]])), mark) is None
    assert difference(Holds(table(rows[::-1])), mark) == "the records that it stores are others"


@pytest.mark.parametrize("empty", [None, 0])
def test_a_cache_that_fills_makes_no_other_dataset(empty):
    dataset = Holds({"labels": list(range(40)), "cache": [empty] * 40})
    mark = mark_of(dataset)
    dataset.table["cache"] = list(range(40))
    assert difference(dataset, mark) is None


def test_a_list_that_an_earlier_scan_wrote_is_checked_as_it_was():
    def data(shift):
        labels = torch.arange(48) % 4
        labels[[5, 21]] = 99
        return TensorDataset(torch.arange(288.0).reshape(48, 6) / 256 + shift, labels)

    skips = read_skip_list(Path(__file__).parents[2] / "fixtures" / "skip-list-ff24aaf.json")
    assert skips.by_loader == {"train": [5, 21]}
    assert difference(data(0), skips.datasets["train"]) is None
    assert difference(data(1), skips.datasets["train"]) == "the records that it stores are others"
