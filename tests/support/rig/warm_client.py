"""warm_client.py SOCKET ARGUMENTS: stand for the process that warm.py forks, and end as it does."""

import json
import os
import signal
import socket
import sys

address, *given = sys.argv[1:]
arguments = given[given[0] == "-B" :]
folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
has_startup_code = any(os.path.exists(f"{folder}/sitecustomize.py") for folder in folders)
is_unbuffered = arguments[0] == "-u" and not has_startup_code  # as torchrun starts its ranks
if is_unbuffered:
    arguments = arguments[1:]
if arguments[0] != "-m" and not arguments[0].endswith(".py"):  # other options need an interpreter of their own
    os.execv(sys.executable, [sys.executable, *given])

line = socket.socket(socket.AF_UNIX)
line.connect(address)
socket.send_fds(line, [b"."], [0, 1, 2])
request = {"arguments": arguments, "folder": os.getcwd(), "environment": {**os.environ}, "unbuffered": is_unbuffered}
line.sendall(json.dumps(request).encode() + b"\n")
answers = line.makefile()
pid = int(answers.readline())
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda sent, frame: os.kill(pid, sent))
status = int(answers.readline())
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
sys.exit(status)
