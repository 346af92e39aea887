"""Print what a script can see of its own process. It imports nothing of ours, and nothing heavy."""

import json
import os
import signal
import sys
from contextlib import suppress

inherited = {}
for descriptor in range(3, 64):
    with suppress(OSError):
        inherited[descriptor] = os.read(descriptor, 100).decode()
view = {
    "argv": sys.argv,
    "path": sys.path,
    "name": __name__,
    "flags": list(sys.flags),
    "options": [sys.warnoptions, sys._xoptions, sys.stdout.write_through],
    "stdin": sys.stdin.read(),
    "inherited": inherited,
    "handlers": [str(signal.getsignal(number)) for number in sorted(signal.valid_signals())],
    "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "group": os.getpgrp(),
}
print(json.dumps(view))
sys.exit(5)
