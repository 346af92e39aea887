"""Run a script as if we were not in between: it gets each signal that is meant for it, and gets it once."""

import ctypes
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import partial

from .._util.signals import handling

_NAMES = ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "XCPU", "ALRM", "URG")  # how schedulers warn, preempt and end
_FORWARDED = [getattr(signal, f"SIG{name}") for name in _NAMES if hasattr(signal, f"SIG{name}")]
_PR_SET_PDEATHSIG = 1
_POLL = 0.1  # seconds

# A terminal or a scheduler may signal every process of the job, or only us. This helper process tells the two apart.
# Nobody signals it alone, so if it got a signal too, so did the script.
_SIGNAL_PROBE = """
import signal, sys, time
for number in map(int, sys.stdin):
    time.sleep(0.1)
    print(int(number in signal.sigpending() and signal.sigwait([number]) == number), flush=True)
"""


def run_script(command: list[str], variables: dict[str, str]) -> tuple[int, set[int]]:
    """Run a command to its end. Return its exit status, and the signals that we received meanwhile."""
    received: list[int] = []
    with ExitStack() as stack:
        probe = stack.enter_context(_start_probe()) if os.name == "posix" else None
        stack.enter_context(handling(_FORWARDED, received.append))
        child = stack.enter_context(_start_script(command, variables))
        handled = 0
        while child.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_POLL)
            for number in received[handled:]:
                handled += 1
                if probe is not None and not _was_sent_to_all(probe, number):
                    child.send_signal(number)
    return child.returncode, set(received)


def _start_script(command: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
    """Start the script with the descriptors that we inherited, as from `<(...)` or `3>&1`.

    Those that we have opened ourselves are not inheritable.
    """
    end_with_us = None
    if sys.platform == "linux":  # SIGKILL cannot be passed on, so the kernel is asked to send it once we are gone.
        end_with_us = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
    return subprocess.Popen(command, env=os.environ | variables, close_fds=False, preexec_fn=end_with_us)


def _start_probe() -> subprocess.Popen[bytes]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)  # the helper inherits this mask
    try:
        command = [sys.executable, "-IS", "-c", _SIGNAL_PROBE]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _was_sent_to_all(probe: subprocess.Popen[bytes], number: int) -> bool:
    assert probe.stdin and probe.stdout
    with suppress(OSError):
        probe.stdin.write(b"%d\n" % number)
    return probe.stdout.readline() == b"1\n"
