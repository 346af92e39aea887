"""The record behind an index, the advice, divergence, the forward stack, and leads."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import Computes, crash
from support.planted import BAD, CLASSES, Classifier, accused, labelled, loader
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, default_collate, random_split

from lightning_cudasafe import load_bundle, replay
from lightning_cudasafe._report.redaction import redacted


class Photos(Dataset):
    def __init__(self, bad=()):
        self.data, self.paths = labelled(bad=bad), [f"photos/{at:03}.jpg" for at in range(48)]

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return *self.data[index], {"image_id": torch.tensor([9000 + index]), "class_id": 7}


def without_the_rest(items):
    return default_collate([item[:2] for item in items])


def test_the_record_is_the_innermost_index_with_its_file_and_id(tmp_path):
    part, _ = random_split(ConcatDataset([Photos(), Photos([BAD])]), [90, 6], torch.Generator().manual_seed(0))
    data = DataLoader(part, 8, collate_fn=without_the_rest)
    describe = {"describe": lambda dataset, index: {"batch_no": len(dataset.paths[:index])}}
    report = replay(bundle := crash(tmp_path, "cpu", Classifier(), data, capture=describe))
    (record,) = report.culprit.records
    assert accused(report) == [part.indices.index(48 + BAD)]
    assert (record.index, record.dataset) == (BAD, "loader.dataset.dataset.datasets[1]")
    assert record.fields == {"batch_no": BAD, "paths[21]": "photos/021.jpg", "image_id": 9021}
    assert str(report).index("photos/021.jpg") < str(report).index("dataset index")
    assert load_bundle(bundle).report == report
    assert not re.search(r"photos/|9021|index 21", str(redacted(report)) + redacted(report).to_json())


def test_the_innermost_index_is_known_without_reading_the_dataset_again(tmp_path):
    class ReadOnce(Photos):
        def __getitem__(self, index):
            self.paths[index] = None if self.paths[index] else 1 / 0
            return self.data[index]

    report = replay(crash(tmp_path, "cpu", Classifier(), DataLoader(Subset(ReadOnce([BAD]), range(10, 48)), 8)))
    assert (accused(report), report.culprit.records[0].index) == ([BAD - 10], BAD)


@pytest.mark.parametrize("rows", [range(8, 48), [*range(47, 7, -1)]], ids=["range", "list"])
def test_the_record_behind_a_hugging_face_selection(tmp_path, rows):
    datasets = pytest.importorskip("datasets")
    x, y = (part.tolist() for part in labelled(bad=[BAD]).tensors)
    table = datasets.Dataset.from_dict({"x": x, "y": y, "url": [f"page{at}" for at in range(48)]})
    model = Computes(lambda self, batch: F.one_hot(batch["y"], CLASSES))
    (record,) = replay(crash(tmp_path, "cpu", model, DataLoader(table.select(rows), 8))).culprit.records
    assert (record.index, record.fields) == (BAD, {"url": f"page{BAD}"})


class Tokenizer:
    def __len__(self):
        return 11

    def convert_ids_to_tokens(self, number):
        return "<image>" if number == 10 else "word"


def test_the_token_is_decoded_and_a_plain_table_is_not_told_to_resize(tmp_path):
    ids = torch.arange(48) % 10
    ids[BAD] = 10
    model = Computes(lambda self, batch: self.table(batch), table=nn.Embedding(10, 2))
    model.tokenizer = Tokenizer()
    report = replay(crash(tmp_path, "cpu", model, DataLoader(ids, 8)))
    assert report.token == "<image>" and "'<image>'" in str(report)
    assert report.fix.startswith("If this record is wrong, correct or skip it.") and "needs 11 rows" in report.fix
    assert not re.search("resize_token|clamp", report.fix, re.IGNORECASE)
    assert report.caveats == []


def test_a_nan_that_becomes_an_index_is_advised_on_as_a_nan(tmp_path):
    pitch = torch.rand(48) * 9
    pitch[BAD] = torch.nan
    model = Computes(lambda self, batch: self.table(batch.long()), table=nn.Embedding(10, 2))
    report = replay(crash(tmp_path, "cpu", model, DataLoader(pitch, 8)))
    assert accused(report) == [BAD]
    assert "nan" in report.fix and "rows" not in report.fix


def test_ignore_index_is_not_advised_when_other_batches_use_the_present_one(tmp_path):
    data = labelled()
    data.tensors[1][2], data.tensors[1][BAD] = -100, -1
    assert "replace it by -100" in replay(crash(tmp_path, "cpu", Classifier(), DataLoader(data, 8))).fix


def test_a_label_that_the_step_shifts_below_0_is_not_taken_for_a_marker(tmp_path):
    labels = torch.arange(48) % 3 + 1
    labels[BAD] = 0
    model = Computes(lambda self, batch: F.cross_entropy(torch.zeros(8, 3), batch - 1))
    report = replay(crash(tmp_path, "cpu", model, DataLoader(labels, 8)))
    assert accused(report) == [BAD] and "ignore_index" not in report.fix


def test_no_record_is_confirmed_or_counted_for_the_padding_that_its_collate_function_gives_it(tmp_path):
    rows = [torch.ones(3 if at == BAD else 5, dtype=torch.long) for at in range(48)]
    data = DataLoader(rows, 8, collate_fn=partial(nn.utils.rnn.pad_sequence, batch_first=True, padding_value=-1))
    report = replay(crash(tmp_path, "cpu", Computes(lambda self, x: self.table(x), table=nn.Embedding(4, 2)), data))
    assert (report.culprit.confirmed, report.prevalence) == (None, None)
    assert "collate function" in report.fix and "correct the data" not in report.fix


def test_a_loss_that_falls_below_0_has_not_diverged(tmp_path):
    def likelihood(self, batch):
        F.binary_cross_entropy((batch / batch).sigmoid(), torch.ones(8))
        return torch.tensor(0.1 - 2.0 * self.global_step)

    values = torch.ones(96)
    values[85] = 0
    report = replay(crash(tmp_path, "cpu", Computes(likelihood), DataLoader(values, 8)))
    assert (accused(report), report.divergence) == ([85], None)


class Regresses(Classifier):
    def loss(self, batch):
        scores = self.net(batch[0])
        return 9 * scores.square().sum() + F.binary_cross_entropy(scores.sigmoid(), torch.ones_like(scores))


def test_divergence_is_said_with_its_start_and_a_plot(tmp_path, device):
    torch.manual_seed(0)
    report = replay(crash(tmp_path, device, Regresses(), loader(4800), capture={"anchor_every": 10**6}))
    assert (report.blame, report.culprit, report.divergence.growing) == ("model", None, "loss")
    assert report.divergence.since < 8 < report.step.global_step
    assert set(report.divergence.learning_rates) == {0.01}
    assert re.search(r"growing since step \d+.*\|\*.*learning rate 0\.01", " ".join(str(report).split()))
    assert report.fix.startswith("Lower the learning rate")


def length_of(vectors):
    return vectors.square().sum(1).sqrt()


def test_a_nan_from_the_backward_pass_shows_the_forward_calls(tmp_path):
    class Model(Regresses):
        def loss(self, batch):
            scores = self.net(batch[0])
            shrink = length_of(scores * batch[0][:, :1])
            return shrink.mean() + F.binary_cross_entropy(scores.sigmoid(), torch.ones_like(scores))

    data = labelled()
    data.tensors[0][BAD, 0] = 0
    report = replay(crash(tmp_path, "cpu", Model(), DataLoader(data, 8)))
    assert accused(report) == [BAD] and report.origin.backward
    calls = ["return self.loss(batch)", "shrink = length_of(scores * batch[0][:, :1])"]
    assert [frame.code for frame in report.forward_stack] == [*calls, "return vectors.square().sum(1).sqrt()"]
    assert "shrink = length_of" in str(report)


def test_without_a_replay_there_are_leads_and_no_fix(tmp_path):
    report = replay(crash(tmp_path, "cpu", Classifier(), loader(bad=[BAD])), time_limit=1e-9)
    (lead,) = report.leads
    assert (lead.input, lead.samples, lead.dataset_indices, lead.step.batch_idx) == ("batch[1]", [5], [BAD], 2)
    assert lead.message == "batch[1] was 0..3 in 2 healthy steps, and is 99 in dataset index 21."
    assert (report.culprit, report.fix) == (None, None)
    assert "lead" in str(report)


def test_a_streamed_sample_is_shown_with_its_own_ids_and_offsets(tmp_path):
    class Stream(IterableDataset):
        def __iter__(self):
            for at in range(48):
                yield {
                    "y": 99 if at == BAD else 0,
                    "kind": 2,
                    "doc_id": 7000 + at,
                    "offset": 512 * at,
                    "shard": "a.tar",
                }

    model = Computes(lambda self, batch: F.one_hot(batch["y"], CLASSES))
    report = replay(crash(tmp_path, "cpu", model, DataLoader(Stream(), 8)))
    assert report.culprit.labels == [{"doc_id": "7021", "offset": "10752", "shard": "a.tar", "kind": "2"}]
    assert "doc_id='7021', offset='10752'" in str(report) and "record" not in report.fix


@pytest.mark.parametrize(
    ("make_nan", "given", "fix"),
    [
        (lambda x: x / x, "the divisor was 0, and so was the dividend", "Keep the divisor away from 0"),
        (lambda x: (x - 0.5).sqrt(), "it was given -0.5", "A root needs"),
        (
            lambda x: torch.zeros(len(x), 3).masked_fill(x[:, None] == 0, -torch.inf).softmax(1),
            "row was -inf",
            "unmasked",
        ),
    ],
)
def test_a_nan_is_explained_by_what_its_op_was_given(make_nan, given, fix, tmp_path):
    def step(self, batch):
        probability = make_nan(batch).sigmoid()
        return F.binary_cross_entropy(probability, torch.ones_like(probability))

    values = torch.ones(48)
    values[BAD] = 0
    report = replay(crash(tmp_path, "cpu", Computes(step), DataLoader(values, 8)))
    assert (accused(report), given in report.origin.given, fix in report.fix) == ([BAD], True, True), str(report)


@pytest.mark.parametrize("outputs", [CLASSES, 20])
def test_a_head_that_is_large_enough_is_not_simply_called_too_small(tmp_path, outputs):
    class Slices(Classifier):
        def loss(self, batch):
            return F.cross_entropy(self.net(batch[0])[:, :CLASSES], batch[1])

    report = replay(crash(tmp_path, "cpu", Slices(outputs), loader(bad=[BAD])))
    assert ("sliced or transposed" in report.fix) == (outputs > CLASSES)
