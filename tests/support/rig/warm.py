"""A Python that has already imported torch and Lightning, which takes longer than most tests.

`serving` gives a program to use as `sys.executable`. It hands its arguments, files, folder and environment to a
server, which runs them in a fork of itself. That fork ends as any Python does, with exit hooks and destructors.
"""

import builtins
import gc
import importlib
import json
import os
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import types
from contextlib import contextmanager, suppress
from pathlib import Path

COLD_PYTHON = sys.executable

_IMPORTS = (
    "pytorch_lightning",
    "lightning",
    "torch._dynamo",
    "typer",
    "pytest",
    "lightning_cudasafe.callback",
    "lightning_cudasafe._investigate.bisect.result",
)


@contextmanager
def serving():
    with tempfile.TemporaryDirectory(prefix="warm-") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        python = Path(folder, "python")
        client = [COLD_PYTHON, "-IS", str(Path(__file__).with_name("warm_client.py")), f"{folder}/socket"]
        python.write_text(f'#!/bin/sh\nexec {shlex.join(client)} "$@"\n')
        python.chmod(0o700)
        command = [COLD_PYTHON, "-P", __file__, str(listener.fileno()), str(python)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]) as server:
            try:
                yield str(python)
            finally:
                server.kill()


def seed_torch():
    """So that a failure can be had again. `torch.manual_seed` would also queue a call to CUDA."""
    importlib.import_module("torch").default_generator.manual_seed(int(os.environ.get("TEST_SEED", 0)))


def _next_request(listener):
    """Returns only in the process that is to run it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:  # the input ends when pytest does
        with listener.accept()[0] as line:
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return _start(line)
    os._exit(0)


def _start(line):
    _, files, _, _ = socket.recv_fds(line, 1, 3)
    with line.makefile() as text:
        request = json.loads(text.readline())
    if pid := os.fork():
        _watch(pid, line, files)
    os.setsid()
    for number, file in enumerate(files):
        os.dup2(file, number)
        os.close(file)
    return request


def _watch(pid, line, files):
    """Tell the client how the process ended, or end it if the client is killed first."""
    with suppress(OSError):
        for file in files:
            os.close(file)
        line.sendall(b"%d\n" % pid)
        if line in select.select([line, os.pidfd_open(pid)], [], [])[0]:
            os.killpg(pid, signal.SIGKILL)
        line.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _run(request):
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir, sys.dont_write_bytecode = None, True
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    importlib.invalidate_caches()
    arguments, given_path = request["arguments"], os.environ.get("PYTHONPATH", "").split(os.pathsep)
    is_module = arguments[0] == "-m"
    script = None if is_module else os.path.abspath(arguments[0])
    sys.path[:0] = [os.getcwd() if is_module else os.path.dirname(script), *filter(None, given_path)]
    sys.argv = arguments[is_module:]
    sys.modules["the server"] = sys.modules["__main__"]  # keeps this function's globals alive
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__builtins__ = builtins
    if is_module:
        runpy._run_module_as_main(arguments[1])
    else:
        main.__file__ = script
        exec(compile(Path(script).read_bytes(), script, "exec"), vars(main))


if __name__ == "__main__":
    for name in _IMPORTS:
        with suppress(ImportError):
            importlib.import_module(name)
    seed_torch()
    sys.executable = sys.argv[2]
    gc.freeze()  # or each fork's first full collection would copy every page
    _run(_next_request(socket.socket(fileno=int(sys.argv[1]))))
