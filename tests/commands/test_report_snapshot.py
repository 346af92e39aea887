"""The whole report of a real crash, to the letter."""

from support import cudasafe, run_program
from support.snapshots import assert_matches_snapshot


def test_the_report_as_text_and_as_json(tmp_path):
    crashed = run_program("snapshot_crash", cwd=tmp_path, NO_COLOR="1")
    (bundle,) = tmp_path.glob("cudasafe/*")

    def normalised(text):
        return text.replace(str(tmp_path), "/project").replace(bundle.name, "BUNDLE").strip()

    shown = cudasafe("show", bundle, cwd=tmp_path, NO_COLOR="1").stdout
    assert crashed.stderr.endswith(shown)
    assert_matches_snapshot(normalised(shown), "crash_report.txt")
    assert_matches_snapshot(normalised(cudasafe("show", bundle, "--json", cwd=tmp_path).stdout), "crash_report.json")
