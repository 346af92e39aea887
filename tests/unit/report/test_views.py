"""A report with every field set: as text, JSON and Markdown, and redacted."""

from dataclasses import asdict, replace

import pytest
from support.snapshots import assert_matches_snapshot

from lightning_cudasafe._report import model
from lightning_cudasafe._report.model import Caveat
from lightning_cudasafe._report.redaction import redacted
from lightning_cudasafe._report.report import Report, markdown, parse_report

EARLIER, FAILING, SURFACED = (model.Step("validate", 2, batch, 1, 40, 3) for batch in (4, 5, 7))
FULL = Report(
    verdict="reproduced",
    bundle="/home/ada/my run/cudasafe/bundle",
    error="AcceleratorError: CUDA error: unspecified launch failure near 7701",
    step=FAILING,
    surfaced_step=SURFACED,
    suspects=[FAILING, SURFACED],
    module="decoder.table",
    op="embedding",
    rule="index_out_of_range",
    value=7701,
    problem="index 7701 is outside [0, 50)",
    fix="Give the table 7702 rows, or clamp the index before it is looked up, so that it stays inside the table.",
    source=model.Source("/project/model.py", 31, "return self.table(bins)"),
    origin=model.Origin(
        "encoder", "sqrt", EARLIER, model.Source("/project/layers.py", 12, "x = x.sqrt()"), True, "the divisor was 0"
    ),
    blame="sample",
    culprit=model.Culprit(
        EARLIER,
        ["batch['pitch']", "batch['gain']"],
        [1, 6],
        [8801, 8806],
        True,
        [{"id": "ada"}, {"id": "b\x1b[2J"}],
        [model.Record(index, "loader.dataset.dataset", {"path": f"ada/{index}.wav"}) for index in (9901, 9906)],
    ),
    chain=[model.Link("batch['pitch'][1, 2]", 7700.5), model.Link("div", "inf"), model.Link("to", 7701)],
    picture=model.Picture("indices", [2, 4], ["..#.", "#..."]),
    explanation="With samples 1, 6 replaced, the step passes.",
    comparisons=[
        model.Comparison(
            model.TensorSummary("bins", [8], "float32", -1.5, 7701.0, 1, 2),
            model.TensorSummary("bins", [8], "float32", 0.25, 49.0, 0, 0),
        )
    ],
    batch=[model.TensorSummary("batch['pitch']", [8, 4], "float16", -7703.0, 7700.5, 3, 4)],
    caveats=[model.Caveat("one_rank", "Only rank 3 was replayed."), model.Caveat("versions", "Torch has changed.")],
    advice=[model.Advice("To try it on the device:", "cudasafe replay /home/ada/bundle --device cuda")],
    device_error="an illegal memory access was encountered",
    error_code=700,
    hook="Histogram.on_validation_batch_end",
    token="<ada>",
    leads=[model.Lead(SURFACED, "batch['gain']", [2], [8802], "batch['gain'] reaches 7702 in sample 2.")],
    divergence=model.Divergence("loss", 38, [37, 38, 39, 40], [1.0, 4.0, 90.0, "inf"], [0.1, 0.1, 0.2, None]),
    forward_stack=[model.Source("/project/model.py", 28, "bins = self.encoder(pitch)")],
    resume=model.Resume(30, 10),
    prevalence=model.Prevalence(3, 1200, False),
    triggers=[model.Trigger(index, 6601) for index in (5501, 5506, 5507)],
    model_fix="Give the table 6601 rows.",
    element=[1, 2],
    valid=model.ValidRange(0, 49, -100),
    needed_size=6601,
    in_backward=True,
    other_values=[-1],
    checked_fields=[model.BatchField("batch['ids']", [0, 2]), model.BatchField("batch['negatives']")],
)
# The suspects and the batch are printed only when nothing better is known.
UNSOLVED = Report("not_reproduced", FULL.bundle, FULL.error, suspects=FULL.suspects, batch=FULL.batch)


def test_the_full_report_sets_every_field():
    assert [name for name, value in asdict(FULL).items() if not value] == []


def test_as_text():
    assert_matches_snapshot(str(FULL), "full_report.txt")
    assert_matches_snapshot(str(UNSOLVED), "unsolved_report.txt")


def test_as_json_and_back():
    assert_matches_snapshot(FULL.to_json(), "full_report.json")
    assert parse_report(FULL.to_json()) == FULL


def test_markdown_is_the_text_and_the_versions_in_one_fence():
    expected = f"### lightning_cudasafe report\n\n```text\n{FULL}\n\ntorch 2.6, python 3\\n\n```"
    assert markdown(FULL, {"torch": "2.6", "python": "3\n"}) == expected


def test_no_text_in_the_report_can_close_the_fence():
    lines = markdown(replace(FULL, module="`````")).splitlines()
    assert (lines[2], lines[-1]) == ("``````text", "``````")


@pytest.mark.parametrize("secret", ["7700", "7701", "7702", "7703", "8801", "8802", "9901", "5501", "6601", "ada"])
def test_redaction_drops_values_indices_ids_and_folders(secret):
    assert secret in FULL.to_json()
    assert secret not in redacted(FULL).to_json()


def test_redaction_keeps_code_shapes_and_positions():
    left = redacted(FULL)
    for name in ("verdict", "step", "module", "op", "rule", "source", "valid", "picture", "explanation", "caveats"):
        assert getattr(left, name) == getattr(FULL, name)
    assert left.origin == replace(FULL.origin, given=None)
    assert (left.error, left.culprit.samples, left.batch[0].shape) == ("AcceleratorError", [1, 6], [8, 4])


def test_redaction_drops_the_error_of_a_hook_that_could_not_run():
    caveat = Caveat("hooks", "on_train_batch_end could not run in the replay (KeyError: 'ada').")
    (left,) = redacted(replace(FULL, caveats=[caveat])).caveats
    assert left == Caveat("hooks", "A hook could not run in the replay.")


def test_free_text_goes_only_where_it_could_quote_the_data():
    assert redacted(replace(FULL, value=None, fix="Clamp it.")).fix == "Clamp it."
    assert redacted(replace(FULL, verdict="replay_failed", explanation="KeyError: 'ada'")).explanation is None
