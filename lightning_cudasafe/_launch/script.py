"""Run the user's script for `scan` or `bisect`. Imports no torch."""

import os
import subprocess
from collections.abc import Callable
from contextlib import suppress

from .._report.announce import say

_TIME_TO_END = 2  # seconds
_POLL = 1


def run_script(command: list[str], variables: dict[str, str], is_late: Callable[[], bool] = lambda: False) -> int:
    """Run the script with its output on stderr, apart from the result. Raises TimeoutExpired once it `is_late`."""
    say("This is a trial run of the script. It changes none of your files, and what it prints is not of real training.")
    with subprocess.Popen(command, env=os.environ | variables, stdout=2, close_fds=False) as script:
        try:
            while not is_late():
                with suppress(subprocess.TimeoutExpired):
                    return script.wait(_POLL)
            raise subprocess.TimeoutExpired(command, 0)
        finally:
            script.terminate()  # first, so that Lightning passes it on to its ranks
            with suppress(subprocess.TimeoutExpired):
                script.wait(_TIME_TO_END)
            script.kill()
