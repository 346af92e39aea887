"""The small pieces of text that messages share."""

import os
import subprocess

import pytest

from lightning_cudasafe._report.model import Step, TensorSummary
from lightning_cudasafe._report.wording import command, counted, first_line, listed, number, position, printable, spread


def test_control_characters_are_spelt_out_and_letters_stay():
    assert printable("é 字\x1b[2J\n\u202e") == r"é 字\x1b[2J\n\u202e"


@pytest.mark.parametrize("word", ["", "two words", "it's", "$HOME *", "new\nline é'", os.fsdecode(b"\xff1")])
def test_bash_reads_a_command_back(word):
    line = command("printf", "%s|", word, "end")
    assert line.isprintable()
    assert subprocess.check_output(["bash", "-c", line]) == os.fsencode(f"{word}|end|")


@pytest.mark.parametrize(
    ("value", "text"),
    [(10**9, "1000000000"), (2.0, "2"), (1 / 3, "0.333333"), (1.0000001, "1.0000001"), (1e-9, "1e-09"), ("nan", "nan")],
)
def test_numbers_are_short_but_never_rounded_to_an_integer(value, text):
    assert number(value) == text


def test_counts_lists_and_first_lines():
    assert [counted(count, "step") for count in (0, 1, 2)] == ["0 steps", "1 step", "2 steps"]
    assert (listed([1, 2], 2), listed([1, 2, 3], 2)) == ("1, 2", "1, 2 and 1 more")
    assert first_line("\n first\nsecond") == "first"


def test_a_position_names_its_loader_and_rank_unless_they_are_the_first():
    assert position(Step("train", 1, 2, 0, 9, 0)) == "train, epoch 1, batch 2"
    assert position(Step("test", 1, 2, 3, 9, 4)) == "test, epoch 1, loader 3, batch 2, rank 4"


@pytest.mark.parametrize(
    ("shape", "facts", "text"),
    [
        ([9], (0, 1.5, 0, 0), "0..1.5"),
        ([9], (-1, 1, 2, 3), "-1..1, 2 NaN, 3 inf"),
        ([9], (None, None, 9, 0), "9 NaN"),
        ([9], (None, None, 0, 0), ""),
        ([0, 2], (None, None, 0, 0), "empty"),
    ],
)
def test_a_spread(shape, facts, text):
    assert spread(TensorSummary("x", shape, "float32", *facts)) == text
