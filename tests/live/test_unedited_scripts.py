"""`cudasafe run` on scripts that give no step, and one report from a witness and a replay."""

import json
import shutil
import subprocess

import pytest
import torch
from support import Classifier, copy_program, crash, cudasafe, loader, only_report, run_attached, trainer
from support.planted import bundles
from support.processes import environment
from support.rig.warm import COLD_PYTHON
from torch.utils.data import DataLoader, TensorDataset

from lightning_cudasafe import CudaSafeCallback, load_bundle, replay


@pytest.fixture
def crashed(gpu, tmp_path):
    def run(*arguments, cold=False):
        copy_program("unedited", tmp_path)
        done = run_attached("train.py", *arguments, cold=cold)
        return only_report(tmp_path), done.stderr

    return run


def test_a_record_is_found_behind_a_split_a_sort_and_a_prefetch(crashed):
    report, _ = crashed("record")
    assert (report["module"], report["value"], report["culprit"]["dataset_indices"]) == ("words", 25, [9])
    assert [record["index"] for record in report["culprit"]["records"]] == [11]
    assert report["culprit"]["samples"] is None  # the collate function has moved its row
    assert [field["high"] for field in report["batch"]] == [25]  # and not of the batch that was fetched ahead


def test_a_record_is_found_though_the_error_has_freed_the_loaders_iterator(crashed):
    assert crashed("for")[0]["culprit"]["dataset_indices"] == [11]


@pytest.mark.parametrize(("way", "value"), [("padding", -1), ("fixed padding", 20)])
def test_no_record_is_named_for_the_collate_functions_padding(way, value, crashed):
    report, _ = crashed(way)
    assert (report["value"], report["blame"], report["culprit"]["dataset_indices"]) == (value, "batch", None)
    assert "correct the data or the code that writes it" in report["fix"]


def test_no_record_is_named_for_a_position_that_is_also_an_id(crashed):
    report, printed = crashed("length")
    assert (report["module"], report["value"], report["culprit"], report["element"]) == ("positions", 8, None, [8])
    assert "    cudasafe bisect train.py\n" in printed and "    cudasafe run --pdb train.py\n" in printed
    assert "too long for a table of 8 positions" in report["fix"] and report["needed_size"] == 9


def test_the_count_and_a_scan_cover_each_column_that_the_table_was_seen_to_be_given(crashed, tmp_path):
    report, printed = crashed("triples")
    assert ([each["dataset_index"] for each in report["triggers"]], report["needed_size"]) == ([30, 50, 55], 10)
    assert "Checked: batch[..., [0, 2]] in the train loader" in " ".join(printed.split())
    assert "needs 10 rows, and" in report["fix"]
    cudasafe("scan", report["bundle"], "train.py", "triples")
    assert json.loads((tmp_path / "bad.json").read_text())["by_loader"] == {"train": [30, 50, 55]}


def test_a_crash_in_the_first_step_says_that_later_lines_were_not_seen(crashed):
    report, _ = crashed("triples at once")
    assert "lower_bound" in [caveat["code"] for caveat in report["caveats"]] and "9 rows or more" in report["fix"]


def test_a_value_that_the_step_may_mask_is_not_counted_without_a_replay(crashed):
    report, _ = crashed("clamped")
    assert ([each["dataset_index"] for each in report["triggers"]], report["blame"]) == ([20, 50], "sample")
    assert (report["prevalence"], report["other_values"]) == ({"records": 2, "of": 41, "complete": False}, [-1])
    assert "a value like -1: 19 records of train" in cudasafe("scan", report["bundle"], "train.py", "clamped").stdout


def test_one_batchs_length_is_not_taken_for_the_range_of_all_labels(crashed):
    report, _ = crashed("spans")
    assert (report["culprit"]["dataset_indices"], report["prevalence"], report["blame"]) == ([10], None, "sample")


def test_no_record_is_named_for_one_number_that_matches_by_chance(crashed):
    report, _ = crashed("coincide")
    assert (report["module"], report["value"], report["culprit"]) == ("positions", 8, None)


def test_a_compiled_function_may_iterate_a_loader(gpu, tmp_path):
    copy_program("unedited", tmp_path)
    done = cudasafe("run", "train.py", "compiled", cold=True)
    assert (done.returncode, done.stdout, "lightning_cudasafe" in done.stderr) == (0, "28.0\n", False)


def test_a_crash_past_max_bundles_is_still_explained(capfd):
    for _ in range(2):
        with pytest.raises(IndexError):
            trainer("cpu", CudaSafeCallback(diagnose=False, max_bundles=1, strict=True)).fit(
                Classifier(), loader(bad=[19])
            )
    assert "nll_loss: label 4" in capfd.readouterr().err.partition("is saved in")[2].partition("was not saved")[0]


@pytest.mark.parametrize("ending", ["raise", "abort"])
def test_a_script_with_no_loader(ending, crashed, tmp_path):
    report, _ = crashed("generate", ending, cold=ending == "abort")
    assert (report["verdict"], report["op"], report["module"]) == ("witnessed", "embedding", "positions")
    assert (report["value"], report["element"], report["step"]) == (8, [8], None)
    assert report["source"]["code"] == "return self.words(ids) + self.positions(positions)"
    assert "too long" in report["fix"] and "loader" not in str(report["advice"])
    assert "bisect" not in str(report["advice"])
    if ending == "abort":  # again, past max_bundles
        (bundle,) = bundles(tmp_path)
        for number in range(9):
            shutil.copytree(bundle, f"{bundle}-{number}")
        printed = cudasafe("run", "train.py", "generate", ending, cold=True).stderr
        assert "embedding: id 8" in printed and "This crash was not saved" in printed


def test_a_custom_kernels_fault_accuses_nothing_and_says_what_to_run(standin, crashed):
    report, printed = crashed("kernel")
    assert (report["op"], report["source"], report["culprit"]) == (None, None, None)
    assert "    CUDA_LAUNCH_BLOCKING=1 python train.py\n" in printed


def test_the_debugger_stops_at_the_line_with_the_device_alive(gpu, tmp_path):
    copy_program("unedited", tmp_path)
    command = [COLD_PYTHON, "-m", "lightning_cudasafe", "run", "--pdb", "train.py", "record"]
    typed = "p ids.is_cuda, ids.max().item()\nc\n"
    done = subprocess.run(command, input=typed, env=environment(), capture_output=True, text=True, timeout=300)
    assert "-> return self.words(ids)" in done.stdout and "(True, 25)" in done.stdout
    assert "OperandError: embedding: id 25" in done.stderr and "device-side assert" not in done.stderr
    assert (done.returncode, only_report(tmp_path)["culprit"]["dataset_indices"]) == (1, [9])


def test_quitting_the_debugger_ends_the_script_quietly(gpu, tmp_path):
    copy_program("unedited", tmp_path)
    command = [COLD_PYTHON, "-m", "lightning_cudasafe", "run", "--pdb", "train.py", "record"]
    done = subprocess.run(command, input="q\n", env=environment(), capture_output=True, text=True, timeout=300)
    assert "embedding: id 25" in done.stderr and "Traceback" not in done.stderr
    assert (done.returncode, bundles(tmp_path)) == (1, [])


@pytest.mark.parametrize("diagnose", [False, True])
@pytest.mark.parametrize("lowest", [0, 1])
def test_subtracting_1_is_advised_only_if_no_batch_had_a_label_of_0(lowest, diagnose, gpu):
    labels = torch.tensor([lowest, 1, 2, 3, 1, 2, 3, 3, 1, 2, 4, 3])
    callback = CudaSafeCallback(diagnose=diagnose)
    with pytest.raises(RuntimeError):
        trainer(gpu, callback).fit(Classifier(), DataLoader(TensorDataset(torch.randn(12, 6), labels), 4))
    assert ("subtract 1" in callback.report.fix) == (lowest == 1)


class Gathers(Classifier):
    def loss(self, batch):
        return self.net(batch["nodes"][batch["edges"]]).sum()


def join_graphs(graphs):
    starts = torch.tensor([0, *(len(nodes) for nodes, _ in graphs)]).cumsum(0)
    edges = [edges + start for (_, edges), start in zip(graphs, starts, strict=False)]
    return {"nodes": torch.cat([nodes for nodes, _ in graphs]), "edges": torch.cat(edges)}


@pytest.mark.parametrize("diagnose", [False, True])
def test_no_size_is_advised_for_an_index_into_the_batch_itself(diagnose, gpu):
    graphs = [(torch.randn(3 + at, 6), torch.tensor([0, 999 if at == 9 else 2])) for at in range(12)]
    callback = CudaSafeCallback(diagnose=diagnose)
    with pytest.raises(RuntimeError):
        trainer(gpu, callback).fit(Gathers(), DataLoader(graphs, 4, collate_fn=join_graphs))
    assert "as batch['nodes'] has in this batch" in callback.report.fix and callback.report.needed_size is None


def test_the_witness_reports_when_the_replay_is_switched_off(gpu):
    callback = CudaSafeCallback(diagnose=False)
    with pytest.raises(RuntimeError):
        trainer(gpu, callback).fit(Classifier(), loader(bad=[19]))
    report, culprit = callback.report, callback.report.culprit
    assert (report.verdict, report.module, report.step.batch_idx) == ("witnessed", "criterion", 2)
    assert (culprit.samples, culprit.dataset_indices, culprit.confirmed) == ([3], [19], None)
    assert replay(report.bundle).culprit.confirmed
    assert load_bundle(report.bundle).report.verdict == "reproduced"


class Unrepeatable(Classifier):
    """What a replay does with it is up to a file."""

    def loss(self, batch):
        with open("mode") as file:
            mode = file.read()
        if mode == "cannot run":
            raise OSError
        if mode == "fails elsewhere":
            torch.zeros(4, device=self.device)[batch[1]]
        return super().loss(batch)


@pytest.mark.parametrize("mode", ["cannot run", "fails elsewhere"])
def test_the_witness_stands_against_a_replay_that(mode, gpu, tmp_path):
    (tmp_path / "mode").write_text("")
    bundle = crash(tmp_path, gpu, Unrepeatable(), loader(bad=[19]))
    (tmp_path / "mode").write_text(mode)
    done = cudasafe("replay", "--json", bundle)
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"], report["op"], report["value"]) == (3, "witnessed", "nll_loss", 4)
    assert (report["culprit"]["dataset_indices"], report["culprit"]["confirmed"]) == ([19], None)
    assert ("A replay failed elsewhere" in report["explanation"]) == (mode == "fails elsewhere")
    assert load_bundle(bundle).report.verdict == "witnessed"
