import json

import pytest
from support import run_program

from lightning_cudasafe import BundleError, load_bundle, replay


def test_capture_needs_no_lightning_and_a_replay_needs_the_loops_runner(tmp_path):
    done = run_program("plain_loop", cwd=tmp_path, cold=True)
    folder, frameworks = done.stdout.splitlines()
    assert (frameworks, load_bundle(folder).batch[1][3]) == ("[]", 4)
    manifest = json.loads((load_bundle(folder).path / "manifest.json").read_text())
    assert manifest["steps"][-1]["feeds"][0]["indices"] == list(range(16, 24))
    with pytest.raises(BundleError, match=r"'plain' loop.*Upgrade"):
        replay(folder)
