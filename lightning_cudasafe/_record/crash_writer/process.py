"""The process that saves the ring buffers when training crashes without raising. Standard library only.

`faulthandler` writes to a socket whose buffer is too small for its text, so the crashing thread waits until
the crash writer reads it. That tells a crash from a kill, and keeps a launcher or container alive during saving.
"""

import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._bundle import jobs
from ..._bundle.manifest import NO_STEP, Cause, StepInfo, read_manifest
from ..._bundle.pending import BundleParts, PendingBundle, TooManyBundles, add_model, add_the_rest
from ..._bundle.saving import remove_partial
from ..._live import ring
from ..._report.wording import command, printable
from ..._util.bugs import PACKAGE
from ..place import unpack
from ..ring_buffer.index import Entry, RingBufferIndex, loop_events_in
from ..ring_buffer.split_snapshots import SplitSnapshot, with_snapshots_joined

_LONGEST_HOLD = 30  # seconds; then the process may die, and saving goes on
_WAIT_FOR_WRITES = 1  # seconds, for slots that another thread is still filling
_PRINT_UNSAVED = f"""
import pickle, sys
from {PACKAGE}._live.fault import print_unsaved
print_unsaved(*pickle.load(sys.stdin.buffer))
"""
_SIGNALS = {
    b"Aborted": "SIGABRT",
    b"Segmentation": "SIGSEGV",
    b"Bus error": "SIGBUS",
    b"Illegal": "SIGILL",
    b"Floating": "SIGFPE",
}


def main(training_process: int, index_file: int, socket_file: int, forward_to: int) -> None:
    """Wait for a crash, and save a bundle. `forward_to` is where the user's own faulthandler wrote, or -1."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a scheduler may signal every process of a job that then goes on
    connection = socket.socket(fileno=socket_file)
    connection.setblocking(True)
    poller = select.poll()  # `select.select` fails in a process that has more than 1024 files open.
    poller.register(connection, select.POLLIN)
    while not poller.poll(1000):
        if not _exists(training_process):  # killed, while a process forked from C holds the socket open
            return
    if not connection.recv(1, socket.MSG_PEEK):
        return
    index = RingBufferIndex(index_file)
    entries = index.begin_reading()
    saving = threading.Thread(target=_save_bundle, args=(index, entries, _signal_name(connection)))
    saving.start()
    saving.join(_LONGEST_HOLD)
    connection.settimeout(1)
    with suppress(OSError):
        while text := connection.recv(2**16):
            if forward_to >= 0:
                os.write(forward_to, text)
    connection.close()


def _exists(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError:
        return False
    return True


def _signal_name(connection: socket.socket) -> str:
    time.sleep(0.02)  # the name comes in the second write
    text = connection.recv(256, socket.MSG_PEEK)
    return next((name for words, name in _SIGNALS.items() if words in text), "a fatal signal")


def _save_bundle(index: RingBufferIndex, entries: list[Entry], name: str) -> None:
    try:
        pending: PendingBundle = index.notice()
        deadline = time.monotonic() + _WAIT_FOR_WRITES
        while not all(entry.is_whole for entry in entries) and time.monotonic() < deadline:
            time.sleep(0.01)
        parts = _parts(entries)
        steps = [info for info, _ in parts if isinstance(info, StepInfo)]
        # NCCL's watchdog aborts the healthy ranks too, once their peer is gone.
        leader = None if pending.cause else jobs.leader_of(pending.dirpath, pending.setup.job, pending.started)
        if leader:
            jobs.wait_for(leader, _LONGEST_HOLD)
        witness_log = None if pending.witness_file is None else ring.read_file(pending.witness_file, pending.run_id)
        if leader or not (steps or (witness_log and witness_log.witnesses)):
            return
        who = f"Rank {pending.rank}" if pending.setup.world_size > 1 else "Training"
        if pending.cause is None:  # otherwise the process died while it was saving, and has left the real cause
            message = "the process died without raising an exception"
            step = steps[-1].step if steps else NO_STEP
            cause = Cause("abort", name, message, index.phase, step, None, witness_log=witness_log)
            pending = pending.because(cause, index.history())
        _save_in_stages(pending, parts, f"{who} died of {name}.")
    except Exception as error:
        _say(f"The process died of {name}, and that could not be captured ({type(error).__name__}: {error}).")
    finally:
        index.end_reading()


def _save_in_stages(pending: PendingBundle, parts: BundleParts, news: str) -> None:
    try:
        folder = pending.save_evidence(parts, lambda message: _say(f"{news} {message}"))
    except TooManyBundles as refusal:
        if pending.cause and pending.cause.witness_log and pending.cause.witness_log.witnesses:
            _run_python("-c", _PRINT_UNSAVED, input=pickle.dumps((pending.cause, pending.setup)))
        _say(f"{news} {refusal}")
        return
    _say(f"{news} To find out why, run: {command('cudasafe', 'replay', str(folder))}")
    has_room = add_model(folder, parts, _say)
    _upload(folder, pending.url, stderr=subprocess.DEVNULL)
    if has_room:
        add_the_rest(folder, parts, _say)
    remove_partial(folder, pending.run_id)
    _upload(folder, pending.url, stderr=None)
    jobs.end_work(folder)
    if leader := read_manifest(folder).follows:
        jobs.wait_for(folder.with_name(leader), _LONGEST_HOLD)


def _upload(folder: Path, url: str | None, stderr: int | None) -> None:
    if url:
        _run_python("-m", f"{PACKAGE}._bundle.upload", str(folder), url, stderr=stderr)


def _run_python(*arguments: str, **options: Any) -> None:
    """Run a Python that, unlike this one, has its site packages, and that `cudasafe run` does not record."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), sys.path[-1]]))
    variables = {name: value for name, value in os.environ.items() if name != "CUDASAFE_ATTACH"}
    subprocess.run([sys.executable, "-B", *arguments], env=variables | {"PYTHONPATH": path}, **options)


def _parts(entries: list[Entry]) -> BundleParts:
    """Return the steps and snapshots that were written in full."""
    latest = {}  # by file name: a step that fetches its own batches is written again with each
    for entry in entries:
        if not entry.is_whole:
            continue
        info = entry.info()
        if isinstance(info, tuple):  # a PackedStep
            then = loop_events_in(entry.then)
            info = replace(unpack(info), suspect=not entry.confirmed, finite_loss=entry.finite_loss, then=then)
        file = info.info.file if isinstance(info, SplitSnapshot) else info.file
        latest[file] = info, entry.data()
    steps = [(info, data) for info, data in latest.values() if isinstance(info, StepInfo)]
    if steps:  # if the crash came between two steps, a replay still needs one to try
        last, data = steps[-1]
        latest[last.file] = replace(last, suspect=True), data
    return with_snapshots_joined(list(latest.values()))


def _say(message: str) -> None:
    with suppress(OSError):  # whoever read our stderr may be gone
        sys.stderr.write(f"\ncudasafe: {printable(message)}\n")  # a progress bar leaves its line unfinished
        sys.stderr.flush()
