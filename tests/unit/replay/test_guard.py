"""Under the guard, code goes on as if it had worked, and nothing outside changes. Each test has its own process."""

import ctypes
import io
import logging
import multiprocessing
import os
import shelve
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing, contextmanager
from multiprocessing.shared_memory import SharedMemory
from os import remove
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from support.rig.warm import COLD_PYTHON

from lightning_cudasafe._replay import guard, spawn
from lightning_cudasafe._replay.guard import caches, commands, landlock, refusals, view
from lightning_cudasafe._replay.isolation import isolated
from lightning_cudasafe._util.errors import Refused
from lightning_cudasafe._util.patches import Patches

needs_landlock = pytest.mark.skipif(landlock.version() < 6, reason="it needs Landlock, as of Linux 6.12")


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    folder = tmp_path / "project"
    (folder / "out" / "deep").mkdir(parents=True)
    (folder / "out" / "old.txt").write_text("old")
    (folder / "out" / "deep" / "older.txt").write_text("older")
    (folder / "log.txt").write_text("run\n")
    (folder / "latest").symlink_to("out")
    with closing(sqlite3.connect(folder / "runs.db")) as base, base:
        base.execute("create table steps (step primary key)")
        base.execute("insert into steps values (0)")
    np.save(folder / "table.npy", np.arange(4))
    monkeypatch.chdir(folder)
    return folder


def state_of(folder):
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mtime_ns, path.lstat().st_mode)
        for path in [folder, *folder.rglob("*")]
    }


@contextmanager
def untouched(project):
    """Without Landlock, so that the view alone must hold."""
    before = state_of(project)
    with guard.guarded(project.parent / "scratch"):
        yield
    assert state_of(project) == before


def appends(root):
    with open(root / "log.txt", "a") as file:
        file.write("step\n")
    assert file.name == str(root / "log.txt")
    assert (root / "log.txt").read_text() == "run\nstep\n"


def logs(root):
    logging.FileHandler(root / "log.txt", "w").emit(logging.makeLogRecord({"msg": "new"}))
    assert (root / "log.txt").read_text() == "new\n"


def clears_a_folder(root):
    shutil.rmtree(root / "out")
    assert not (root / "out" / "deep").exists()
    os.makedirs(root / "out" / "a" / "b")
    (root / "latest" / "a" / "new").touch()
    assert sorted(path.name for path in (root / "out").rglob("*")) == ["a", "b", "new"]


def moves_and_copies(root):
    shutil.copytree(root / "out", root / "copy", symlinks=True)
    shutil.move(root / "out", root / "moved")
    remove(root / "log.txt")
    (root / "runs.db").chmod(0o600)
    assert (root / "copy/deep/older.txt").read_text() == (root / "moved/deep/older.txt").read_text() == "older"
    assert sorted(os.listdir(root)) == ["copy", "latest", "moved", "runs.db", "table.npy"]


def replaces_atomically(root):
    for folder in (None, root / "out"):
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            file.write(str(folder))
        os.replace(file.name, root / "log.txt")
        assert (root / "log.txt").read_text() == str(folder)


def repeats_what_the_run_did(root):
    os.makedirs(root / "out")
    os.remove(root / "removed-by-the-run")
    with open(root / "log.txt", "x") as file:
        file.write("again")
    assert (root / "out" / "old.txt").exists()


def changes_folder(root):
    os.mkdir(root / "new")
    os.chdir(root / "new")
    Path("file").write_text("here")
    os.chdir("..")
    assert Path("new/file").resolve().read_text() == "here"


def inserts(root):
    for step in (1, 2):
        with closing(sqlite3.connect(root / "runs.db")) as base, base:
            base.execute("pragma journal_mode=wal")
            base.execute("insert into steps values (?)", [step])
    with closing(sqlite3.connect(f"file:{root}/runs.db?mode=ro", uri=True)) as base:
        assert base.execute("select step from steps").fetchall() == [(0,), (1,), (2,)]


def saves_tensors(root):
    from safetensors.torch import load_file, save_file

    torch.save(torch.ones(2), root / "weights.pt")
    save_file({"a": torch.ones(2)}, root / "out" / "weights.safetensors")
    np.savez(root / "arrays", a=np.ones(2))
    assert torch.load(root / "weights.pt").sum() == load_file(root / "out" / "weights.safetensors")["a"].sum() == 2
    assert np.load(root / "arrays.npz")["a"].sum() == 2


def maps(root):
    table = np.load(root / "table.npy", mmap_mode="r+")
    table[0] = 7
    table.flush()
    assert np.load(root / "table.npy").tolist() == [7, 1, 2, 3]


def maps_a_tensor(root):
    torch.from_file(str(root / "log.txt"), shared=True, size=4, dtype=torch.uint8).fill_(ord("a"))
    assert (root / "log.txt").read_text() == "aaaa"


def changes_modes_through_descriptors(root):
    with open(root / "log.txt") as users, open(root / "new", "w") as own:
        for file in (users, own):
            os.fchmod(file.fileno(), 0o600)
            os.chmod(file.fileno(), 0o400)
            os.utime(file.fileno(), (1, 1))
    assert ((root / "new").stat().st_mode & 0o777, (root / "new").stat().st_mtime) == (0o400, 1)


def shelves(root):
    for key in "ab":
        with shelve.open(str(root / "shelf")) as shelf:
            shelf[key] = len(shelf)
    with shelve.open(str(root / "shelf")) as shelf:
        assert dict(shelf) == {"a": 0, "b": 1}


def draws_and_archives(root):
    from PIL import Image

    Image.new("L", (3, 2)).save(root / "out" / "image.png")
    with tarfile.open(root / "out.tar", "w") as archive:
        archive.add(root / "out" / "image.png", "image.png")
    with tarfile.open(root / "out.tar") as archive:
        assert Image.open(archive.extractfile("image.png")).size == (3, 2)


def runs_commands(root):
    subprocess.run(["touch", root / "log.txt"], check=True, capture_output=True)
    subprocess.run(["tee", root / "log.txt"], check=True, input=bytes(2**20))
    assert os.system(f"echo step >> {root}/log.txt") == 0
    assert subprocess.check_output(f"cat {root}/log.txt 2>/dev/null | wc -c", shell=True).strip() == b"4"


ACTIONS = [
    appends,
    logs,
    clears_a_folder,
    moves_and_copies,
    replaces_atomically,
    repeats_what_the_run_did,
    changes_folder,
    inserts,
    saves_tensors,
    maps,
    maps_a_tensor,
    changes_modes_through_descriptors,
    shelves,
    draws_and_archives,
    runs_commands,
]


@pytest.mark.parametrize("act", ACTIONS)
def test_code_goes_on_as_if_it_had_worked(project, act):
    for root in (Path(), project):
        os.chdir(project)
        with untouched(project):
            act(root)


def test_the_view_agrees_with_a_real_folder(project, tmp_path):
    def play(root, seed):
        random = Random(seed)
        seen = []
        for turn in range(30):
            paths = sorted(root.rglob("*"))
            files = [path for path in paths if path.is_file()]
            folders = [path for path in paths if path.is_dir()]
            new = random.choice([root, *folders]) / f"{turn}"
            old = random.choice(paths or [root])
            action = random.choice(["write", "write", "mkdir", "append", "rename", "replace", "remove"])
            if action == "write":
                new.write_text(str(turn))
            elif action == "mkdir":
                new.mkdir()
            elif action == "append" and old in files:
                with old.open("a") as file:
                    file.write("more")
            elif action == "rename" and not new.is_relative_to(old):
                old.rename(new)
            elif action == "replace" and old in files:
                old.replace(random.choice(files))
            elif action == "remove" and old != root:
                old.unlink() if old in files else shutil.rmtree(old)
            seen.append({path.relative_to(root): path.is_file() and path.read_text() for path in root.rglob("*")})
        return seen

    for seed in range(3):
        expected = play(shutil.copytree(project / "out", tmp_path / f"real-{seed}"), seed)
        with untouched(project):
            assert play(project / "out", seed) == expected


def test_a_huge_file_is_not_copied(project, monkeypatch):
    monkeypatch.setattr(view, "LARGEST_COPY", 2)
    with untouched(project):
        with open("log.txt", "a") as file:
            file.write("dropped")
        table = np.load("table.npy", mmap_mode="r+")
        table[0] = 7
        assert table.tolist() == [7, 1, 2, 3]
        assert sqlite3.connect("runs.db").execute("select step from steps").fetchall() == [(0,)]
        assert Path("log.txt").read_text() == "run\n"
    assert [file.name for file in (project.parent / "scratch").rglob("*") if file.is_file()] == ["log.txt"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it is no file")
@pytest.mark.parametrize("largest_copy", [2, 100])
def test_named_shared_memory_is_copied_on_write(largest_copy, project, monkeypatch):
    monkeypatch.setattr(view, "LARGEST_COPY", largest_copy)
    block, tracked = SharedMemory(create=True, size=4), []
    block.buf[:] = b"run!"
    try:
        with monkeypatch.context() as patches, untouched(project):
            patches.setattr(multiprocessing.resource_tracker, "register", lambda *entry: tracked.append(entry))
            attached = SharedMemory(block.name)
            attached.buf[:1] = b"f"
            assert bytes(attached.buf) == b"fun!"
            attached.unlink()
        assert (Path("/dev/shm", block.name).read_bytes(), tracked) == (b"run!", [])
    finally:
        block.unlink()


def test_a_trial_that_leaves_a_process_behind_is_not_waited_for():
    def trial():
        if os.fork() == 0:
            os.close(writing)
            os.read(reading, 1)
            os._exit(0)
        return "done"

    reading, writing = os.pipe()
    assert isolated(trial, 10) == "done"


def test_nor_is_an_investigation(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", COLD_PYTHON)
    (tmp_path / "forks.py").write_text("import os, time\nif os.fork() == 0: time.sleep(20); open('outlived', 'w')")
    assert spawn.run_child("forks", tmp_path, 60) == (0, None, False)
    assert not (tmp_path / "outlived").exists()


def test_a_trial_does_not_see_what_the_one_before_wrote(project):
    def trial():
        with base:
            base.execute("insert into steps values (1)")
        with open("made-on-import", "a") as file:
            file.write("trial")
        return Path("made-on-import").read_text(), base.execute("select count(*) from steps").fetchone()

    with untouched(project):
        base = sqlite3.connect("runs.db")
        Path("made-on-import").write_text("import ")
        guard.end_imports()
        assert [isolated(trial) for _ in range(2)] == [("import trial", (2,))] * 2


def test_after_the_imports_a_step_finds_what_the_run_left(project):
    with untouched(project):
        guard.keep_readable(project / "out" / "deep")
        shutil.rmtree("out")
        assert Path("out/deep/older.txt").read_text() == "older"
        guard.end_imports()
        assert Path("out/old.txt").read_text() == "old"


def test_a_summary_writer_from_an_import_does_not_block_a_trial(project):
    from torch.utils.tensorboard import SummaryWriter

    def trial():
        for step in range(50):
            writer.add_scalar("loss", 1, step)
        writer.flush()
        return "done"

    with untouched(project):
        writer = SummaryWriter("board")
        assert isolated(trial, 60) == "done"


def test_a_write_that_gets_past_the_view_is_refused(project):
    with untouched(project), pytest.raises(Refused, match=r"change log.txt \(test_guard.py:\d+\)"):
        io.FileIO("log.txt", "w")


def test_services_and_other_processes_are_not_reached(project):
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(socket.AF_UNIX) as unix,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other,
    ):
        unix.bind("service")
        unix.listen()
        with untouched(project):
            for server in (tcp, unix):
                with socket.socket(server.family) as client, pytest.raises(Refused):
                    client.connect(server.getsockname())
            assert isolated(lambda: os.kill(other.pid, signal.SIGKILL)) is None
    assert other.returncode == 0


@needs_landlock
def test_landlock_stops_native_code_and_spares_our_own_work(project):
    libc = ctypes.CDLL(None)
    before = state_of(project)
    with socket.create_server(("127.0.0.1", 0)) as server, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        guard.install(project.parent / "scratch", project / "bundle")
        assert libc.open(b"log.txt", os.O_WRONLY | os.O_TRUNC) == libc.unlink(b"log.txt") == -1
        assert libc.kill(other.pid, signal.SIGKILL) == -1
        with guard.exempt(), pytest.raises(PermissionError) as denied:
            socket.create_connection(server.getsockname())
        assert refusals.refusal_behind(denied.value)
        assert libc.open(b"/dev/null", os.O_WRONLY) > 0
        assert torch.ones(2).share_memory_().is_shared()
    assert guard.unguarded(state_of, project) == before
    guard.unguarded(Path("report.json").write_text, "ours")
    assert guard.unguarded(Path("report.json").read_text) == "ours"


def test_a_compiler_that_torch_starts_runs(project):
    code = "import subprocess; subprocess.check_call(['cc', '-x', 'c', '-c', '/dev/null', '-o', output])"
    guard.install(project.parent / "scratch", project / "bundle")
    outputs = {name: Path(tempfile.mkdtemp(), "kernel.o") for name in ("torch.utils.cpp_extension", "settings")}
    for name, output in outputs.items():
        exec(compile(code, "file.py", "exec"), {"__name__": name, "output": output})
    assert [output.exists() for output in outputs.values()] == [True, False]


@pytest.mark.parametrize(
    ("line", "is_run"),
    [
        ("git rev-parse --short HEAD 2>/dev/null", True),
        ("nvidia-smi --query-gpu=name --format=csv | head -1", True),
        ("git commit -am run", False),
        ("git branch run-7", False),
        ("git diff > changes.patch", False),
        ("nvidia-smi --gpu-reset", False),
        ("echo $(rm log.txt)", False),
        ("ls && rm -r out", False),
    ],
)
def test_only_commands_that_ask_are_run(line, is_run):
    assert commands.is_query(["sh", "-c", line]) == is_run


def test_an_import_goes_on_after_a_refusal_and_not_after_its_own_error(project):
    server = socket.create_server(("127.0.0.1", 0))
    source = f"import socket\nRUN = socket.create_connection({server.getsockname()})\nNAME = RUN.x\nCLASSES = 4\n"
    Path("registers.py").write_text(source)
    Path("broken.py").write_text("1 / 0\n")
    sys.path.insert(0, str(project))
    with server, untouched(project):
        assert __import__("registers").CLASSES == 4
        with pytest.raises(ZeroDivisionError):
            __import__("broken")
    assert refusals.in_imports == ["a replay may not reach the network (registers.py:2)"]


@pytest.mark.parametrize(
    "check",
    [
        "if os.path.exists('out'): raise FileExistsError('out')",
        "assert not os.listdir('out') if os.path.isdir('out') else True",
        "for name in ('log.txt', 'out'):\n    if os.path.exists(name): sys.exit('not again')",
    ],
)
def test_an_import_that_refuses_what_the_run_has_made_does_not_find_it(check, project):
    Path("careful.py").write_text(f"import os, sys\n{check}\nos.makedirs('out')\nCLASSES = 4\n")
    Path("broken.py").write_text("import os\nassert os.path.exists('runs.db') and False\n")
    sys.path.insert(0, str(project))
    with untouched(project):
        assert __import__("careful").CLASSES == 4
        with pytest.raises(AssertionError):
            __import__("broken")
        assert Path("runs.db").exists()
        guard.end_imports()
        assert Path("out/old.txt").read_text() == "old"


def test_a_server_gets_another_port_than_the_runs(project):
    runs = socket.create_server(("127.0.0.1", 0))
    with runs, untouched(project), socket.create_server(runs.getsockname()) as replays:
        assert replays.getsockname() != runs.getsockname()


def test_a_cache_that_holds_the_runs_folder_is_not_shared(project, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(project.parent))
    with Patches() as patches:
        assert str(project.parent) not in caches.share_caches(str(project.parent / "scratch"), patches)
