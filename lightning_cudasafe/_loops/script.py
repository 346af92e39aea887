"""Under `cudasafe run`, keep the witness on for the script's whole life, and save a crash that no recorder has seen."""

import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from multiprocessing.util import Finalize

import torch
from torch import nn

from .. import _attach
from .._bundle import jobs
from .._bundle.manifest import BARE, NO_STEP
from .._bundle.pending import PendingBundle, TooManyBundles
from .._live.fault import find_fault, print_unsaved
from .._live.kernels import strict, witnessing
from .._record import crash
from .._record.crash_writer.link import CrashWriterLink, warn_of_no_crash_writer
from .._record.recent import Options, pending_bundle
from .._record.ring_buffer.index import RingBufferIndex
from .._report import announce
from .._util.assertions import listen_for_assertions
from .._util.device import Device, device_in_use, gpus_in_use
from .._util.errors import explained, leak
from .plain.parts import Parts
from .plain.session import agreed_with_command
from .plain.state import PlainState


@cache
def begin(process: int) -> "WholeScript":
    """Start watching the script, once for each process id."""
    return WholeScript()


class WholeScript:
    """Keeps the witness on until the process ends.

    It starts a crash writer once an op has run on a GPU outside any recorder.
    """

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._witness = self._resources.enter_context(witnessing())
        self._witness.on_unrecorded = self._watch_for_an_abort
        self._pending: PendingBundle | None = None
        if _attach.option("strict"):
            self._resources.enter_context(strict(pdb=bool(_attach.option("pdb"))))
        listen_for_assertions()
        Finalize(None, self._finish, exitpriority=90)  # after a loader's recorder, and in a spawned rank too

    def _prepare(self, device: torch.device) -> PendingBundle:
        state = PlainState(Parts({"": nn.Module()}), {}, device)
        state.loop = BARE
        options = agreed_with_command(Options(None, None, None), state)
        return replace(pending_bundle(state, options), witness_file=self._witness.ring.file)

    def _watch_for_an_abort(self, device: torch.device) -> None:
        try:
            self._pending = self._prepare(device)
            index = RingBufferIndex()
            self._resources.callback(index.close)
            if index.file is not None and self._pending.witness_file is not None:
                index.post(self._pending)
                self._resources.callback(CrashWriterLink(index.file, [self._pending.witness_file]).close)
        except Exception as error:
            warn_of_no_crash_writer(explained(error))

    def _finish(self) -> None:
        with self._resources:
            try:
                if not self._witness.has_saved_a_crash:
                    self._save_any_crash()
            except Exception as error:
                announce.insist(f"This crash could not be captured ({explained(error)}).")

    def _save_any_crash(self) -> None:
        """Save a crash, even if the script has caught the device's error and ended as if all were well."""
        raised = sys.exc_info()[1] or getattr(sys, "last_value", None)
        device = torch.device(self._pending.setup.device) if self._pending else device_in_use()
        sticky = next(filter(None, (Device(each).sticky_error(patience=0) for each in gpus_in_use())), None)
        error = raised if isinstance(raised, Exception) else sticky
        if error is None or not (sticky or isinstance(error, (RuntimeError, IndexError))):
            return
        leak(error)  # its frames may hold pinned memory
        pending = self._pending or self._prepare(device)
        cause = crash.cause_of(error, sticky, "between steps", NO_STEP, self._witness.witness_log(pending.run_id))
        if sticky or find_fault(cause, pending.setup):
            try:
                folder = pending.because(cause).save_evidence([], announce.say)
            except TooManyBundles as refusal:
                print_unsaved(cause, pending.setup)
                announce.say(str(refusal))
                return
            announce.say(f"The crash is saved in {folder}")
            with suppress(OSError):
                jobs.end_work(folder)
