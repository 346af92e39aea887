import json

import pytest
from support import run_script
from support.planted import bundles

from lightning_cudasafe import BundleError, replay

SCRIPT = """
import sys, torch
from lightning_cudasafe import watch
table = torch.nn.Embedding(4, 2)
try:
    with watch(table, diagnose=False) as run:
        run.step(table, torch.tensor([1, 4]))
finally:
    print(sorted({"lightning", "pytorch_lightning", "lightning_fabric"} & sys.modules.keys()))
"""


def test_watch_needs_no_lightning_and_a_replay_needs_the_loops_runner(tmp_path):
    assert run_script(tmp_path, SCRIPT, cold=True).stdout == "[]\n"
    (folder,) = bundles(tmp_path)
    assert replay(folder).value == 4
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["setup"]["loop"] = "future"
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(BundleError, match=r"'future' loop.*Upgrade"):
        replay(folder)
