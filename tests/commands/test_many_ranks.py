"""What two ranks share: the steps of their snapshots, and one copy of the weights."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file
from support import run_program
from support.distributed_cases import BAD
from support.planted import assert_proves, bundles

from lightning_cudasafe import load_bundle, replay

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the ranks find each other in /proc")

WEIGHTS = 2**22


def test_ranks_snapshot_on_the_same_steps_and_one_keeps_the_weights(tmp_path):
    done = run_program("many_ranks", "healthy", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    local_rank_zero, other = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert sorted(set(local_rank_zero["anchors"])) == sorted(set(other["anchors"]))
    assert len(set(local_rank_zero["anchors"])) > 1
    assert sum(local_rank_zero["files"].values()) > 4 * WEIGHTS
    assert max(size for file, size in other["files"].items() if file not in local_rank_zero["files"]) < WEIGHTS


@pytest.mark.parametrize("job", ["raises", "aborts"])
def test_the_other_ranks_bundle_has_its_own_weights_whole(job, device, tmp_path):
    done = run_program("many_ranks", job, device, cwd=tmp_path, STANDIN_DEVICES="2")
    (bundle,) = (each for each in bundles(tmp_path) if "rank1" in each.name)
    snapshots = json.loads((bundle / "manifest.json").read_text())["anchors"]
    assert [(each["serial"], each["contents"]) for each in snapshots] == [(0, "full"), (3, "full")], done.stderr
    for serial in (0, 3):
        saved = load_file(bundle / f"anchor-{serial:08d}.safetensors")
        for name, weight in torch.load(tmp_path / f"weights-{serial}.pt", map_location="cpu").items():
            assert saved[name].equal(weight), name
    assert any("exp_avg" in name and each.nbytes == WEIGHTS for name, each in saved.items())
    assert_proves(replay(bundle), BAD[1])


def test_a_sharded_hugging_face_model_is_diagnosed_with_no_weights_anywhere(tmp_path):
    pytest.importorskip("transformers")
    done = run_program("many_ranks", "fsdp", cwd=tmp_path)
    (bundle,) = (each for each in bundles(tmp_path) if "rank1" in each.name)
    assert_proves(report := load_bundle(bundle).report, BAD[1])
    assert {"sharded", "shapes_only"} <= {caveat.code for caveat in report.caveats}, done.stderr
    assert not [name for file in bundle.glob("anchor-*") for name in load_file(file) if name.endswith("weight")]
