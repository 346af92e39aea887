"""awaits_signals.py NAME [ARGS]: a script with its own signal handlers. It imports no torch, so it starts at once."""

import signal
import sys
import time
from pathlib import Path


def await_signal(name):
    signal.signal(signal.Signals[name], lambda *_: sys.exit(7))
    Path("ready").touch()
    time.sleep(200)


def count_signals():
    received = []
    signal.signal(signal.SIGUSR1, lambda *_: received.append(1))
    Path("ready").touch()
    while not received:
        time.sleep(0.01)
    time.sleep(1.5)
    sys.exit(len(received))


globals()[sys.argv[1]](*sys.argv[2:])
