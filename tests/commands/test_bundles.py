"""Showing, moving and damaging bundles, and trying a new model on them."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading

import pytest
import torch
from support import CLASSES, TESTS, Classifier, Computes, copy_program, crash, cudasafe, labelled, loader, run
from support.rig.forks import in_fork
from torch import nn
from torch.utils.data import DataLoader, default_collate
from typer.testing import CliRunner

from lightning_cudasafe import BundleError, load_bundle, replay
from lightning_cudasafe.cli import app

NASTY = "[red]x[/red] \x1b[2J ``` # <b>|\n"


def invoke(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "160"}, catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr


def collate(rows):
    return default_collate(rows)


@pytest.fixture(scope="module")
def diagnosed(tmp_path_factory):
    return in_fork(crash_and_diagnose, tmp_path_factory.mktemp("crash"))


def crash_and_diagnose(folder):
    rows = [
        (*row, {"id": NASTY if index == 19 else f"fine {index}"})
        for index, row in enumerate(labelled(bad=[19], label=77))
    ]
    bundle = crash(folder, "cpu", Classifier(), DataLoader(rows, 8, collate_fn=collate))
    assert replay(bundle).culprit.labels == [{"id": NASTY}]
    return bundle


@pytest.fixture
def bundle(diagnosed, tmp_path):
    return shutil.copytree(diagnosed, tmp_path / "it's moved" / diagnosed.name)


def test_json_has_the_contracts_keys(bundle):
    report = json.loads(invoke("show", bundle, "--json")[1])
    step = {"stage": "train", "epoch": 0, "batch_idx": 2, "dataloader_idx": 0, "global_step": 2, "rank": 0}
    facts = {"schema_version": 1, "verdict": "reproduced", "step": step, "surfaced_step": step, "module": "criterion"}
    facts |= {"op": "nll_loss", "rule": "label_out_of_range", "value": 77, "origin": None, "caveats": []}
    assert {key: report[key] for key in facts} == facts
    culprit = {"step": step, "inputs": ["batch[1]"], "samples": [3], "dataset_indices": [19], "confirmed": True}
    assert {key: report["culprit"][key] for key in culprit} == culprit
    assert report["source"]["file"] == str(TESTS / "support" / "training.py")


def test_the_failing_batch_loads_in_its_own_containers(bundle):
    opened = load_bundle(bundle)
    assert (opened.batch[1][3], opened.batch[2]["id"][3], len(opened.batches)) == (77, NASTY, 3)


def test_show_imports_no_torch(bundle, tmp_path):
    imported = run("-X", "importtime", "-m", "lightning_cudasafe", "show", bundle, cwd=tmp_path)
    assert "dataset index 19" in imported.stdout
    assert not {"torch", "numpy", "cloudpickle"} & {
        line.split("|")[-1].strip() for line in imported.stderr.splitlines()
    }


@pytest.mark.parametrize("flags", [["--json"], ["--redact", "--markdown"]])
def test_the_quick_way_into_show_answers_as_the_parser_does(bundle, flags, tmp_path):
    for path in (bundle, tmp_path / "absent"):
        result = cudasafe("show", *flags, path, cwd=tmp_path)
        assert (result.returncode, result.stdout, result.stderr) == invoke("show", *flags, path)


def test_a_hostile_id_stays_text_and_the_command_can_be_pasted(bundle):
    _, shown, _ = invoke("show", bundle)
    assert f"id={NASTY!r}" in shown and "\x1b" not in shown and "fine" not in shown
    assert shlex.split(shown.splitlines()[-1]) == ["cudasafe", "replay", str(bundle), "--pdb"]
    for text in (
        invoke("show", bundle, "--markdown")[1],
        load_bundle(bundle).report._repr_mimebundle_()["text/markdown"],
    ):
        before, inside, after = text.split("````")
        assert "[red]x[/red]" in inside and "[red]" not in before + after


def test_a_path_with_control_characters_gives_a_command_that_bash_reads_back(diagnosed, tmp_path):
    bundle = shutil.copytree(diagnosed, tmp_path / "new\nline é")
    command = invoke("show", bundle)[1].splitlines()[-1].replace("cudasafe replay", "printf '%s|'", 1)
    assert subprocess.check_output(["bash", "-c", command], text=True) == f"{bundle}|--pdb|"


@pytest.mark.parametrize("view", [[], ["--markdown"], ["--json"]])
def test_redaction_leaves_out_values_and_ids(bundle, view):
    plain, redacted = (invoke("show", bundle, *view, *flag)[1].replace(bundle.name, "") for flag in ([], ["--redact"]))
    for secret in ("77", "19", "[red]", "moved"):
        assert secret in plain
        assert secret not in redacted.replace(str(TESTS), "")
    assert "criterion" in redacted and "batch[1]" in redacted


def test_a_folder_of_bundles_is_listed_whatever_their_state(bundle):
    (shutil.copytree(bundle, bundle.with_name("undiagnosed")) / "report.json").unlink()
    (shutil.copytree(bundle, bundle.with_name("wrecked")) / "report.json").write_text("{")
    status, listing, _ = invoke("show", bundle.parent)
    assert status == 0
    summaries = listing.splitlines()[1::2]
    assert "dataset index 19" in summaries[0] and "Target 77" in summaries[1] and "cannot be read" in summaries[2]


def test_truncating_any_one_file_gives_a_clear_error_or_the_right_verdict(bundle):
    files = sorted(bundle.iterdir())
    assert {file.name.split("-")[0] for file in files} >= {"anchor", "step", "manifest.json", "items", "collate"}
    for file in files:
        whole = file.read_bytes()
        for length in (len(whole) // 2,) if file.name == "report.json" else (0, len(whole) // 2, len(whole) - 1):
            file.write_bytes(whole[:length])
            status, printed, message = invoke("replay", bundle, "--json")
            if file.name == "report.json":
                assert (status, json.loads(printed)["culprit"]["dataset_indices"]) == (3, [19])
            elif file.name.startswith(("items", "collate", "census")):  # a replay can do without these
                assert status == 3
                # Behind the user's collate function, only that and the step's items show whose row it is.
                is_needed = file.name.startswith(("collate", "items-00000002"))
                culprit = json.loads(printed)["culprit"]
                assert (culprit["samples"], culprit["dataset_indices"]) == ([3], None if is_needed else [19])
                continue
            else:
                assert (status, printed, message.count("\n"), file.name in message) == (2, "", 1, True)
            status, shown, message = invoke("show", bundle)
            assert (status, file.name in message) == (2, True)
            assert ("dataset index 19" in shown) == (file.name != "report.json")
        file.write_bytes(whole)


def edit_manifest(bundle, edit):
    manifest = json.loads((bundle / "manifest.json").read_text())
    edit(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def flip_a_byte(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def link_outside(file):
    file.symlink_to(file.rename(file.parent.parent / "elsewhere"))


STEP = "step-00000002.safetensors"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (shutil.rmtree, "is not a bundle"),
        (lambda bundle: (bundle / STEP).unlink(), "Copy the whole folder"),
        (lambda bundle: flip_a_byte(bundle / STEP), "has been altered"),
        (lambda bundle: link_outside(bundle / STEP), "outside its folder"),
        (lambda bundle: edit_manifest(bundle, lambda m: m.update(format_version=99)), "Upgrade"),
        (lambda bundle: edit_manifest(bundle, lambda m: m["steps"][0].update(serial="../x")), "cannot be read"),
        (lambda bundle: edit_manifest(bundle, lambda m: m.update(setup=None)), "cannot be read"),
        (lambda bundle: edit_manifest(bundle, lambda m: m["setup"].update(versions={})), "cannot be read"),
    ],
)
def test_a_bad_bundle_gives_one_message(bundle, damage, words):
    damage(bundle)
    status, printed, message = invoke("replay", bundle)
    assert (status, printed, message.count("\n")) == (2, "", 1)
    assert words in message


def test_bytecode_of_another_python_is_refused_but_importable_code_is_replayed(bundle, tmp_path):
    by_value = crash(tmp_path, "cpu", Computes(lambda self, batch: self.scale[None][batch[1]]), loader())
    for each in (bundle, by_value):
        edit_manifest(each, lambda manifest: manifest["setup"]["versions"].update(python="3.3.0", torch="1.0.0"))
    with pytest.raises(BundleError, match=r"Python 3\.3\.0"):
        replay(by_value)
    report = replay(bundle)
    assert (report.verdict, [caveat.code for caveat in report.caveats]) == ("reproduced", ["versions", "versions"])


def wide():
    model = Classifier()
    model.net = nn.Linear(6, CLASSES + 1)
    return model


def test_a_class_that_no_longer_imports_needs_a_new_model(tmp_path, monkeypatch):
    (tmp_path / "vanishing.py").write_text("import support\nclass Model(support.Classifier): pass")
    monkeypatch.syspath_prepend(tmp_path)
    bundle = crash(tmp_path, "cpu", __import__("vanishing").Model(), loader(bad=[9]))
    (tmp_path / "vanishing.py").unlink()
    del sys.modules["vanishing"]
    result = cudasafe("replay", bundle, cwd=tmp_path)
    assert (result.returncode, "Traceback" in result.stdout + result.stderr) == (2, False)
    assert "No module named 'vanishing'" in " ".join(result.stdout.split())
    assert replay(bundle, model=Classifier()).culprit.dataset_indices == [9]
    assert "does not import" in replay(bundle, model="nowhere:build").explanation


def test_a_bundle_is_a_regression_test_even_for_a_model_that_cannot_be_saved(tmp_path):
    class Stubborn(Classifier):
        def __init__(self):
            super().__init__()
            self.lock = threading.Lock()

        def __getstate__(self):
            raise TypeError("no")

    with pytest.warns(UserWarning, match="cannot be saved"):
        bundle = crash(tmp_path, "cpu", Stubborn(), loader(bad=[9]))
    without = replay(bundle)
    assert (without.verdict, without.batch[1].high) == ("replay_failed", CLASSES)
    assert replay(bundle, model=Stubborn()).culprit.dataset_indices == [9]
    assert replay(bundle, model=wide()).verdict == "not_reproduced"


def test_a_new_model_gets_the_saved_weights_that_fit(tmp_path):
    def build(offset):
        model = Computes(lambda self, batch: self.table(batch[1] + self.offset), table=nn.Embedding(CLASSES, 2))
        model.register_buffer("offset", torch.tensor(offset))
        return model

    bundle = crash(tmp_path, "cpu", build(100), loader())
    assert replay(bundle, model=build(0)).value >= 100


def test_once_runs_the_failing_step_in_the_commands_own_process(bundle, tmp_path):
    result = cudasafe("replay", bundle, "--once", cwd=tmp_path)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "IndexError: Target 77 is out of bounds.")


def test_code_that_reads_files_beside_it_when_imported_or_built(tmp_path, monkeypatch):
    (tmp_path / "classes.txt").write_text("5")
    copy_program("reads_a_file", tmp_path, "configured.py")
    monkeypatch.syspath_prepend(tmp_path)
    bundle = crash(tmp_path, "cpu", __import__("configured").Model(), loader(bad=[9]))
    assert replay(bundle).culprit.dataset_indices == [9]
    assert replay(bundle, model="configured:build").verdict == "not_reproduced"


def test_a_child_that_segfaults_outright_still_gives_a_report_of_the_batch(tmp_path):
    class Mine(Classifier):
        def __setstate__(self, state):
            os.kill(os.getpid(), signal.SIGSEGV)

    report = replay(crash(tmp_path, "cpu", Mine(), loader(bad=[9])))
    assert (report.verdict, report.culprit, "SIGSEGV" in report.explanation) == ("replay_failed", None, True)
    assert "batch[1] was 0..3" in str(report)
