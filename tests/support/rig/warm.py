"""A Python that has already imported torch and Lightning, which takes longer than most tests.

`serving` gives a program to use as `sys.executable`. It hands its arguments, files, folder and environment to a
server, which runs them in a fork of itself. That fork ends as any Python does, with exit hooks and finalisers.
"""

import atexit
import builtins
import ctypes
import gc
import importlib
import io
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
from collections.abc import Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

COLD_PYTHON = sys.executable

_IMPORTS = (
    "pytorch_lightning",
    "lightning",
    "torch._dynamo",
    "torch._subclasses.schema_check_mode",
    "torch.nn.attention.flex_attention",
    "torch.utils.serialization",
    "pytorch_lightning.plugins.environments",
    "typer",
    "pytest",
    "lightning_cudasafe.callback",
    "lightning_cudasafe.cli",
    "lightning_cudasafe._diagnose.bisect.result",
    "lightning_cudasafe._launch.replay",
    "lightning_cudasafe._diagnose.witnessed",
    "lightning_cudasafe._launch.runner",
    "lightning_cudasafe._loops.lightning.runner",
    "lightning_cudasafe._loops.plain.runner",
    "lightning_cudasafe._watch",
)
_MADV_COLLAPSE = 25  # since Linux 6.1
_HUGE_PAGE = 2**21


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


def make_forks_cheap():
    """Call when the imports are done. A diagnosis forks for each trial, so a test makes a dozen forks or more."""
    _check_requirements()
    _look_up_ops()
    _fill_abc_caches()
    gc.freeze()  # or each fork's first full collection would copy every page
    _use_huge_pages()


def _check_requirements():
    """Lightning looks up the versions of optional packages when they are first asked for, which is in every fork."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("lightning.", "lightning_fabric.", "pytorch_lightning.")):
            for value in list(vars(module).values()):
                if type(value).__name__ == "RequirementCache" and value.module is None:  # else it would be imported
                    bool(value)


def _look_up_ops():
    """Torch makes an op's Python objects when a dispatch mode first sees it, which is in every trial."""
    torch = importlib.import_module("torch")
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            with suppress(AttributeError):
                op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                torch._library.simple_registry.singleton.find(op.__qualname__)


def _fill_abc_caches():
    """The first `isinstance` of a type against one of these goes through all of its subclasses."""
    for kind in (importlib.import_module("torch").Tensor, bool, int, float, str, list, tuple, dict, type(None)):
        for base in (Mapping, Sequence):
            issubclass(kind, base)


def _use_huge_pages():
    """A fork and its exit then go through far fewer page tables. If the kernel refuses, they are only slower."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, _, _, inode, *_ = line.split()
        start, end = (int(address, 16) for address in addresses.split("-"))
        if permissions == "rw-p" and inode == "0" and end - start >= _HUGE_PAGE:
            madvise(start, end - start, _MADV_COLLAPSE)


def _skip_static_destructors():
    """Those of torch's C++ take half a second. Python's own exit hooks and finalisers all run before them.

    A process that has used the GPU keeps them, because what they free can abort it.
    """
    libc = ctypes.CDLL(None)
    if not sys.modules["torch"].cuda.is_initialized():
        libc.on_exit(libc._exit, None)  # C calls the newest handler first, and gives it the exit status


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
    if request["unbuffered"]:
        sys.stdout = io.TextIOWrapper(io.FileIO(1, "w", closefd=False), write_through=True)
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
    atexit.register(_skip_static_destructors)  # before any other hook is registered, so that it runs last
    for name in _IMPORTS:
        with suppress(ImportError):
            importlib.import_module(name)
    seed_torch()
    sys.executable = sys.argv[2]
    make_forks_cheap()
    _run(_next_request(socket.socket(fileno=int(sys.argv[1]))))
