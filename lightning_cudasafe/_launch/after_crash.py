"""What a training process does once its crash is saved: diagnose it, and hand the report to all who should have it."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from .._bundle import jobs
from .._bundle.bundle import read_report, save_report
from .._bundle.manifest import BARE, BundleError, read_manifest
from .._bundle.upload import upload
from .._data.indices import Loaders
from .._report import delivery
from .._report.announce import say
from .._report.report import Report
from .._report.terminal import print_report
from .._report.wording import command, printable
from .._util import secrets
from .._util.errors import explained
from .._util.signals import Terminated
from .datasets import Datasets
from .replay import diagnose_bundle, witnessed_report

_TIME_FOR_LEADER = 600  # seconds for its weights and its imports, on top of the time limit
_TIME_TO_PRINT = 3


@dataclass(frozen=True)
class CrashHandler:
    """Diagnoses a saved crash, and gives the report to the `listeners` in their order."""

    diagnose: bool
    time_limit: float
    url: str | None
    listeners: Sequence[Callable[[Report], object]]
    is_last_word: bool = True  # if not, another process is going to report this crash

    def __call__(self, folder: Path, error: BaseException, loaders: Loaders) -> None:
        """Handle the crash in `folder`. The run's `loaders` serve to count the records that share the fault."""
        try:
            manifest = read_manifest(folder)
            datasets = Datasets(loaders, folder, partial(_show_first_report, folder))
            if manifest.follows:
                self._follow(folder.with_name(manifest.follows))
            elif self.diagnose:
                self._diagnose(folder, error, datasets if loaders else None)
            else:
                self._report_without_replay(folder, error, datasets, manifest.setup.loop)
            if self.url:
                say(upload(folder, self.url))
        finally:
            jobs.end_work(folder)

    def _follow(self, leader: Path) -> None:
        say(f"Another rank failed first. Its bundle has the weights and gets the diagnosis: {leader}")
        jobs.wait_for(leader, self.time_limit + _TIME_FOR_LEADER)
        if self.diagnose:
            time.sleep(_TIME_TO_PRINT)

    def _report_without_replay(self, folder: Path, error: BaseException, datasets: Datasets, loop: str) -> None:
        report = witnessed_report(folder) if self.is_last_word else None
        if report:
            self._deliver(report, folder, error)
            return
        error.add_note(f"To find out why, run: {printable(command('cudasafe', 'replay', str(folder)))}")
        # `cudasafe run` reports later, when the dataset is gone. So the records are counted now.
        if loop == BARE and witnessed_report(folder):
            with closing(datasets):
                witnessed_report(folder, datasets, self.time_limit)

    def _diagnose(self, folder: Path, error: BaseException, datasets: Datasets | None) -> None:
        try:
            with closing(datasets) if datasets else nullcontext():
                report = diagnose_bundle(folder, "cpu", None, self.time_limit, datasets)
        except (Terminated, KeyboardInterrupt):
            with suppress(BundleError):
                if so_far := read_report(folder):
                    self._deliver(so_far, folder, error)
                    delivery.print_waiting()  # the process may not live to print a traceback
                    if self.url:
                        upload(folder, self.url, with_data=False)
            raise
        self._deliver(report, folder, error)

    def _deliver(self, report: Report, folder: Path, error: BaseException) -> None:
        report = _without_secrets(report, folder)
        for listener in (lambda report: delivery.deliver(report, error), *self.listeners):
            try:
                listener(report)
            except Exception as failure:  # the user must get the crash's exception, and the others their report
                say(f"The report could not be handed on ({explained(failure)}).")


def _show_first_report(folder: Path, report: Report) -> None:
    from rich.console import Console

    from .._diagnose.witnessed import with_witness

    if report.verdict != "witnessed":
        report = with_witness(report, folder, read_manifest(folder))
    with suppress(OSError, ValueError):
        print_report(secrets.known().scrub_fields(replace(report, caveats=[])), Console(stderr=True))
    say("That is the report so far. The records that share the fault are still being counted.")


def _without_secrets(report: Report, folder: Path) -> Report:
    """Scrub the report, and save it again if that changed it.

    Only this process knows the secrets that the bundle lacks, and a line of the user's may quote one.
    """
    scrubbed = secrets.known().scrub_fields(report)
    if scrubbed != report:
        save_report(folder, scrubbed, None)
    return scrubbed
