"""The CPU's imitation of CUDA's autocast."""

import re
from pathlib import Path

import torch

from lightning_cudasafe._replay import autocast


def test_the_lists_are_those_of_torchs_header():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", "")
    lists = {
        "LOWER_PRECISION_FP": autocast.LOWER,
        "FP32": autocast.FLOAT32,
        "FP32_SET_OPT_DTYPE": autocast.FLOAT32_UNLESS_TOLD,
        "PROMOTE": autocast.WIDEST,
    }
    for macro, ours in lists.items():
        (body,) = re.findall(rf"#define AT_FORALL_{macro}\(_\)(.*)", header)
        assert set() < set(re.findall(r"\b_\((\w+)", body)) <= set(ours.split())
