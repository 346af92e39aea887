import pytest
from support import Computes, crash
from support.rule_cases import CASES, values
from torch.utils.data import DataLoader

from lightning_cudasafe import replay


@pytest.mark.parametrize("name", CASES)
def test_rule_names_the_value_its_valid_range_and_its_sample(name, gpu, tmp_path):
    case = CASES[name]
    model = Computes(lambda self, batch: case.function(batch))
    report = replay(crash(tmp_path, "gpu", model, DataLoader(values(case), batch_size=4)))
    assert (report.verdict, report.op, report.rule, report.step.batch_idx) == ("reproduced", case.op, case.rule, 1)
    assert report.value == (None if case.rule in ("count_mismatch", "failed_assertion") else case.bad)
    assert case.valid in report.problem and report.fix
    assert (report.culprit.inputs, report.culprit.dataset_indices) == (["batch"], [6])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("nll_loss", "ignore_index=255"),
        ("embedding", "the embedding table needs"),
        ("gather", "the indexed tensor needs"),
        ("one_hot", "Raise num_classes"),
    ],
)
def test_the_fix_is_in_plain_words(name, words, tmp_path):
    model = Computes(lambda self, batch: CASES[name].function(batch))
    assert words in replay(crash(tmp_path, "cpu", model, DataLoader(values(CASES[name]), batch_size=4))).fix
