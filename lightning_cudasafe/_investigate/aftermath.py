"""What a training process does once its crash is sealed: diagnose it, and hand the report to all who should have it."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .._base import secrets
from .._base.errors import explained
from .._base.signals import Terminated
from .._bundle import jobs
from .._bundle.bundle import read_report, save_report
from .._bundle.manifest import BundleError, read_manifest
from .._bundle.upload import upload
from .._report import delivery
from .._report.announce import say
from .._report.report import Report
from .._report.wording import command, printable
from .launch import replay, witnessed_report

_TIME_FOR_LEADER = 600  # seconds for its weights and its imports, on top of the time limit
_TIME_TO_PRINT = 3


@dataclass(frozen=True)
class Aftermath:
    """`listeners` get the report, in this order."""

    diagnose: bool
    time_limit: float
    url: str | None
    listeners: Sequence[Callable[[Report], object]]
    is_last_word: bool = True  # if not, another process is going to report this crash

    def __call__(self, folder: Path, error: BaseException) -> None:
        try:
            if leader := read_manifest(folder).follows:
                self._follow(folder.with_name(leader))
            elif self.diagnose:
                self._diagnose(folder, error)
            elif self.is_last_word and (report := witnessed_report(folder)):
                self._hand_out(_without_secrets(report, folder), error)
            else:
                error.add_note(f"To find out why, run: {printable(command('cudasafe', 'replay', str(folder)))}")
            if self.url:
                say(upload(folder, self.url))
        finally:
            jobs.end_work(folder)

    def _follow(self, leader: Path) -> None:
        say(f"Another rank failed first. Its bundle has the weights and gets the diagnosis: {leader}")
        jobs.wait_for(leader, self.time_limit + _TIME_FOR_LEADER)
        if self.diagnose:
            time.sleep(_TIME_TO_PRINT)

    def _diagnose(self, folder: Path, error: BaseException) -> None:
        try:
            report = replay(folder, time_limit=self.time_limit)
        except (Terminated, KeyboardInterrupt):
            with suppress(BundleError):
                if so_far := read_report(folder):
                    self._hand_out(_without_secrets(so_far, folder), error)
                    delivery.print_waiting()  # the process may not live to print a traceback
                    if self.url:
                        upload(folder, self.url, with_data=False)
            raise
        self._hand_out(_without_secrets(report, folder), error)

    def _hand_out(self, report: Report, error: BaseException) -> None:
        for listener in (lambda report: delivery.deliver(report, error), *self.listeners):
            try:
                listener(report)
            except Exception as failure:  # the user must get the crash's exception, and the others their report
                say(f"The report could not be handed on ({explained(failure)}).")


def _without_secrets(report: Report, folder: Path) -> Report:
    """Only this process knows the values that the bundle lacks, and a line of the user's may quote one."""
    scrubbed = secrets.known().scrub_fields(report)
    if scrubbed != report:
        save_report(folder, scrubbed, None)
    return scrubbed
