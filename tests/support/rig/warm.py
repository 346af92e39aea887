"""A Python that has already imported torch and Lightning, which takes longer than most tests.

`serving` gives a program to use as `sys.executable`. It hands its arguments, files, folder and environment to a
server, which runs them in a fork of itself. That fork ends as any Python does, with exit hooks and finalisers.
"""

import atexit
import builtins
import ctypes
import gc
import importlib.util
import io
import marshal
import os
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import types
from collections.abc import Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

COLD_PYTHON = sys.executable
WITH_STARTUP_CODE = "WARM_WITH_STARTUP_CODE"  # a variable, so that a command's script inherits it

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
    "lightning_cudasafe._loops.bare",
    "lightning_cudasafe._loops.script",
    "lightning_cudasafe._loops.trial_run.bisect",
    "lightning_cudasafe._loops.trial_run.scan",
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
    sysconfig.get_paths()  # the first call reads Python's build settings
    gc.freeze()  # or each fork's first full collection would copy every page
    _use_huge_pages()


def _check_requirements():
    """Lightning looks up the versions of optional packages when they are first asked for, which is in every fork."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("lightning.", "lightning_fabric.", "pytorch_lightning.")):
            for value in list(vars(module).values()):
                # One that names a module imports it. Every Trainer asks for XLA's anyway.
                if type(value).__name__ == "RequirementCache" and value.module in (None, "torch_xla"):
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
    jobs = []
    while True:
        ready, _, _ = select.select([listener, sys.stdin, *(each for job in jobs for each in job.files)], [], [])
        if sys.stdin in ready:  # the input ends when pytest does
            os._exit(0)
        jobs = [job for job in jobs if job.goes_on(ready)]
        if listener not in ready:
            continue
        line, _ = listener.accept()
        files, request = _receive(line)
        if request and (pid := os.fork()) == 0:
            for each in (listener, line, *(each for job in jobs for each in job.files)):
                each.close()
            os.setsid()
            for number, file in enumerate(files):
                os.dup2(file, number)
                os.close(file)
            return request
        for file in files:
            os.close(file)
        if request:
            jobs.append(_Job(pid, line))
        else:
            line.close()


def _receive(line):
    """The client's standard files, and its request. That is None if the client was killed before it had sent it."""
    _, files, _, _ = socket.recv_fds(line, 1, 3)
    with suppress(EOFError, OSError), line.makefile("rb") as sent:
        return files, marshal.load(sent)
    return files, None


class _Job:
    """Tells a client how its process ended, or ends that process if the client is killed first."""

    def __init__(self, pid, line):
        self._pid = pid
        self._line = line
        self._ending = io.FileIO(os.pidfd_open(pid))
        self.files = [line, self._ending]  # those to wait for
        self._tell(pid)

    def goes_on(self, ready):
        if self._line in ready:
            self.files.remove(self._line)
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)  # it may not have its group yet
                os.killpg(self._pid, signal.SIGKILL)
            self._line.close()
        if self._ending not in ready:
            return True
        self._tell(os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1]))
        self._line.close()
        self._ending.close()
        return False

    def _tell(self, number):
        with suppress(OSError):
            self._line.sendall(b"%d\n" % number)


def _run_startup_code():
    """Import `sitecustomize`. That of `cudasafe run` waits for imports that are done here, so its taps are called."""
    attach = importlib.import_module("lightning_cudasafe._attach")
    is_attached = str(attach.STARTUP) in sys.path
    sys.modules.pop("sitecustomize", None)
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    if is_attached:
        for name, tap in attach._TAPS.items():
            if name in sys.modules:
                tap(sys.modules[name])


def _run_our_command():
    """Tearing the modules down takes longer than most commands, so that is left to the cold tests."""
    try:
        runpy._run_module_as_main("lightning_cudasafe")
    except SystemExit as ending:
        is_simple = type(ending.code) is int and threading.active_count() == 1
        if not is_simple or sys.modules["torch"].cuda.is_initialized():
            raise
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(ending.code)


def _run(request):
    os.chdir(request["folder"])
    os.environ.clear()
    os.environb.update(request["environment"])
    tempfile.tempdir, sys.dont_write_bytecode = None, True
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    if request["unbuffered"]:
        sys.stdout = io.TextIOWrapper(io.FileIO(1, "w", closefd=False), write_through=True)
    arguments, given_path = request["arguments"], os.environ.get("PYTHONPATH", "").split(os.pathsep)
    is_module = arguments[0] == "-m"
    script = None if is_module else os.path.abspath(arguments[0])
    sys.path[:0] = [os.getcwd() if is_module else os.path.dirname(script), *filter(None, given_path)]
    sys.argv = arguments[is_module:]
    if os.environ.get(WITH_STARTUP_CODE) or sys.modules["lightning_cudasafe._attach"].option("scratch"):
        _run_startup_code()
    sys.modules["the server"] = sys.modules["__main__"]  # keeps this function's globals alive
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__builtins__ = builtins
    if arguments[:2] == ["-m", "lightning_cudasafe"]:
        _run_our_command()
    elif is_module:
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
