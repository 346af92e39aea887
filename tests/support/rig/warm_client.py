"""warm_client.py SOCKET ARGUMENTS: stand for the process that warm.py forks, and end as it does.

Every crash writer, script and replay starts with this, so it uses the C modules, which take half as long to import.
"""

import _signal as signal
import _socket as socket
import marshal
import posix as os
import sys

address, *given = sys.argv[1:]
arguments = given[given[0] == "-B" :]
is_unbuffered = arguments[0] == "-u"  # as torchrun starts its ranks
if is_unbuffered:
    arguments = arguments[1:]
folders = filter(None, os.environ.get(b"PYTHONPATH", b"").split(b":"))
has_startup_code = any(os.access(folder + b"/sitecustomize.py", os.F_OK) for folder in folders)
has_other_options = arguments[0] != "-m" and not arguments[0].endswith(".py")
if has_other_options or (is_unbuffered and has_startup_code):
    os.execv(sys.executable, [sys.executable, *given])

line = socket.socket(socket.AF_UNIX)
line.connect(address)
files = b"".join(number.to_bytes(4, sys.byteorder) for number in (0, 1, 2))
line.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, files)])
request = {"arguments": arguments, "folder": os.getcwd(), "environment": os.environ, "unbuffered": is_unbuffered}
line.sendall(marshal.dumps(request))
answers = open(line.fileno(), "rb", closefd=False)  # noqa: SIM115
pid = int(answers.readline())
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda sent, frame: os.kill(pid, sent))
status = int(answers.readline())
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
sys.exit(status)
