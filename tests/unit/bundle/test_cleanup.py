"""What killed writers have left is removed. What a living one is writing, and what is not ours, stays."""

import os
import shutil
import signal
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from support import TESTS, Classifier, loader, trainer

from lightning_cudasafe import CudaSafeCallback
from lightning_cudasafe._bundle import jobs, saving
from lightning_cudasafe._bundle.cleanup import remove_partial_files
from lightning_cudasafe._bundle.manifest import read_manifest
from lightning_cudasafe._bundle.saving import extend, holding, put_file, save_bundle

FOLDER = Path("cudasafe")
BUNDLE = FOLDER / "bundle"
STATE = FOLDER / ".recovery" / "job"
USERS = [".partial-download", ".partial-12-notes.txt", ".claim-form", ".cudasafe-settings/a", ".bisect-log", ".at-work"]
USERS += ["anchor-00000009.safetensors", "bundle/best.safetensors", "other/manifest.json", "other/frozen.safetensors"]


@pytest.fixture(autouse=True)
def folder(in_scratch_folder):
    shutil.copytree(TESTS / "fixtures" / "bundle-v2", BUNDLE, copy_function=shutil.copyfile)
    STATE.mkdir(parents=True)
    for name in USERS:
        (FOLDER / name).parent.mkdir(exist_ok=True)
        (FOLDER / name).write_text("{}")
    (FOLDER / ".claim-0badcafe").symlink_to("other")


def listing():
    return set(FOLDER.rglob("*"))


def age(seconds):
    then = time.time() - seconds
    for path in listing():
        os.utime(path, (then, then))


def write_everything_half():
    """Each write is held up by the next, and the last one stops the process."""

    def chunks(then):
        yield b"half"
        then()

    def stop():
        os.kill(os.getpid(), signal.SIGSTOP)

    def write_state():
        put_file(STATE, "job.json", chunks(stop))

    def write_snapshot():
        put_file(BUNDLE, "anchor-00000007.safetensors", chunks(write_state))

    manifest = extend(BUNDLE, read_manifest(BUNDLE), {})
    jobs.begin_work(BUNDLE)
    put_file(BUNDLE, "items-00000003.safetensors", [b"whole, but not listed"])
    with jobs.claiming_lead(FOLDER, "0123abcd", time.time()):
        save_bundle(FOLDER, replace(manifest, run_id="f" * 32), {"step-00000000.safetensors": chunks(write_snapshot)})


@contextmanager
def writer():
    """It is killed at the end of the block."""
    process = os.fork()
    if process == 0:
        try:
            write_everything_half()
        finally:
            os._exit(1)
    try:
        assert os.WIFSTOPPED(os.waitpid(process, os.WUNTRACED)[1])
        yield
    finally:
        os.kill(process, signal.SIGKILL)
        os.waitpid(process, 0)


def test_the_next_run_removes_what_a_killed_writer_has_left_and_nothing_else():
    before = listing()
    with writer():
        during = listing()
        assert len(during - before) == 8
        age(10**7)
        remove_partial_files(FOLDER)
        assert listing() == during
    age(0)
    trainer("cpu", CudaSafeCallback(FOLDER)).fit(Classifier(), loader())
    assert listing() == before


def test_the_files_of_another_machine_stay_until_they_have_long_been_unchanged(monkeypatch):
    before = listing()
    with monkeypatch.context() as patch:
        patch.setattr(saving, "_machine", lambda: "e" * 12)
        with writer():
            during = listing()
    age(1200)
    remove_partial_files(FOLDER)
    assert listing() == during
    age(7200)
    remove_partial_files(FOLDER)
    assert listing() == before


def test_a_bundle_that_a_crash_writer_is_finishing_for_a_dead_process_keeps_its_new_files():
    with writer():
        pass
    with holding(BUNDLE):
        remove_partial_files(FOLDER)
    assert (BUNDLE / "items-00000003.safetensors").exists()


def test_what_earlier_releases_have_left_goes_once_it_is_old():
    before = listing()
    for name in (f".partial-{'a' * 32}-x1y2z3_4", ".claim-0123abcd", ".cudasafe-x1y2z3_4"):
        (FOLDER / name).mkdir()
    (FOLDER / ".cudasafe-x1y2z3_4" / "rescue.pickle").touch()
    for name in (".partial-77-anchor-00000007.safetensors", ".at-work", "census-0.safetensors"):
        (BUNDLE / name).touch()
    left = listing()
    remove_partial_files(FOLDER)
    assert listing() == left
    age(7200)
    remove_partial_files(FOLDER)
    assert listing() == before


def test_a_folder_that_is_not_there_is_not_made():
    remove_partial_files(Path("absent"))
    assert not Path("absent").exists()
