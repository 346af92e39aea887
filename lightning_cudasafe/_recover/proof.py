"""Prove the record of a crash that has no step to replay, by feeding its batch to the script again."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from .._bundle.bundle import save_report
from .._bundle.manifest import Manifest
from .._report.announce import say
from .policy import needs_proof
from .rescue import diagnosed

_SECONDS = 240  # of which most go to counting the other records


def prove(command: Sequence[str], skip: str | None, max_skipped: int | None, bundle: Path, manifest: Manifest) -> None:
    """Add what the trials find to the bundle's report. `skip` is the file that lists the records to leave out."""
    report = diagnosed(bundle)
    if not needs_proof(manifest, report):
        return
    from .._diagnose.bisect.record_result import result_of
    from .._diagnose.bisect.records import RecordSearch
    from .._launch.feeding import ScriptSearch, as_in_the_crash

    if (failing := as_in_the_crash(manifest, report)) is None:
        return
    say("To prove the record, the script is run with trial batches.")
    is_counted = report.prevalence is not None
    state = RecordSearch(find_all=not is_counted, enough=max_skipped, failures=[failing], is_given=True)
    with tempfile.TemporaryDirectory(prefix="cudasafe-", ignore_cleanup_errors=True) as scratch:
        search = ScriptSearch(command, Path(scratch), state, _SECONDS, skip=skip)
        stopped = search.finish()
    result = result_of(search.state, stopped, report)
    say(result.explanation)
    if result.report is not None:
        save_report(bundle, result.report, None)
