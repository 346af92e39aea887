"""What recovery writes as JSON for another process to read."""

import json
from dataclasses import asdict

from lightning_cudasafe._data.skip_list import SkipList
from lightning_cudasafe._recover.job import Checkpoint, Job, Stop
from lightning_cudasafe._recover.scan import Findings
from lightning_cudasafe._report.from_json import from_plain


def test_a_jobs_checkpoint_and_stop_are_stored_as_lists_and_read_by_name(tmp_path):
    job = Job(tmp_path, "name")
    job.state.saved = Checkpoint("last.ckpt", 7)
    job.state.stopped = Stop("bundle", "why")
    job.save()

    stored = json.loads((job.folder / "job.json").read_text())
    assert (stored["saved"], stored["stopped"]) == (["last.ckpt", 7], ["bundle", "why"])
    state = Job(tmp_path, "name").state
    assert (state.saved.global_step, state.stopped.reason) == (7, "why")


def test_records_that_the_script_skips_already_are_not_newly_found():
    written = Findings({"train": [1, 2, 3]}, skipped=SkipList({"train": [2]}, {"train": {}}))
    assert from_plain(Findings, json.loads(json.dumps(asdict(written)))).newly_found == 2
