"""A failure must be able to explain how the device died, and a device that cannot be used is reported as that."""

import json
import os
import time

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from standin import DEVICE_ASSERT, ECC_ERROR, ILLEGAL_ACCESS, LAUNCH_FAILURE, launch_fatal_kernel
from support import (
    CLASSES,
    PROGRAMS,
    Classifier,
    Computes,
    crash,
    cudasafe,
    labelled,
    loader,
    only_report,
    run_program,
    unwitnessed,
)
from support.markers import marker_for_trials
from support.rig.warm import WITH_STARTUP_CODE
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_cudasafe import replay


class Glitch(pl.Callback):
    """Kills the device in batch 5. It does not happen again in a replay."""

    def __init__(self, code):
        self.code, self.home = code, os.getpid()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 5 and os.getpid() == self.home:
            launch_fatal_kernel(self.code)


class StricterOnCpu(Classifier):
    """Label -1 is padding, which only its CUDA branch knows."""

    def __init__(self, is_on_gpu=lambda self, labels: labels.is_cuda):
        super().__init__()
        self.is_on_gpu = is_on_gpu

    def loss(self, batch):
        return super().loss([batch[0], batch[1].clamp(min=0) if self.is_on_gpu(self, batch[1]) else batch[1]])


def replay_without_a_gpu(bundle):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return replay(bundle)


def words(report):
    return " ".join(str(report).split())


@pytest.mark.parametrize(("code", "message"), [(ECC_ERROR, "ECC error"), (ILLEGAL_ACCESS, "illegal memory access")])
def test_an_index_check_explains_no_other_error(code, message, standin, tmp_path):
    bundle = crash(tmp_path, "gpu", StricterOnCpu(), loader(bad=[43], label=-1), callbacks=[Glitch(code)])
    with_gpu, without = replay(bundle), replay_without_a_gpu(bundle)
    assert (with_gpu.verdict, without.verdict) == ("not_reproduced", "different_failure")
    for report in (with_gpu, without):
        assert (report.culprit, report.error_code) == (None, code)
        assert message in words(report)
        assert ("nvidia-smi" in words(report)) == (code == ECC_ERROR)


def test_the_devices_own_error_is_asked_for_when_cublas_hides_it(standin, tmp_path):
    class Multiplies(StricterOnCpu):
        def loss(self, batch):
            if self.global_step == 5 and os.getpid() == self.home:
                launch_fatal_kernel(ILLEGAL_ACCESS)
                for _ in range(300):
                    batch[0] @ self.net.weight.t()
            return super().loss(batch)

    model = Multiplies()
    model.home = os.getpid()
    report = replay_without_a_gpu(crash(tmp_path, "gpu", model, loader(bad=[43], label=-1)))
    assert (report.verdict, report.culprit, report.error_code) == ("different_failure", None, ILLEGAL_ACCESS)
    assert "CUBLAS_STATUS" in words(report) and "illegal memory access" in words(report)


@pytest.mark.parametrize("code", [DEVICE_ASSERT, LAUNCH_FAILURE])
def test_what_may_be_an_assert_is_explained_by_a_rule_and_other_words_are_printed(code, standin, tmp_path):
    report = replay(crash(tmp_path, "gpu", Classifier(), loader(bad=[43]), callbacks=[Glitch(code)]))
    assert (report.verdict, report.culprit.dataset_indices) == ("reproduced", [43])
    assert (
        ("crash" in words(report).split()) == ("unspecified launch failure" in words(report)) == (code != DEVICE_ASSERT)
    )


def test_a_fault_of_the_hardware_that_recurs_in_trials_accuses_nobody(standin, tmp_path):
    def step(self, batch):
        if batch[1].device != torch.device("cpu") and batch[1].max() == CLASSES:
            launch_fatal_kernel(ECC_ERROR)
        return batch[0]

    report = replay(crash(tmp_path, "gpu", Computes(step), loader(bad=[43])))
    assert (report.verdict, report.culprit) == ("different_failure", None)


CPU = torch.device("cpu")
ASKS = {
    "is_cuda": lambda self, x: x.is_cuda,
    "is_cpu": lambda self, x: not x.is_cpu,
    "a tensor's type": lambda self, x: x.device.type in ("cuda", "xpu"),
    "the module's type": lambda self, x: self.device.type != "cpu",
    "on_gpu": lambda self, x: self.on_gpu,
    "the name": lambda self, x: "cuda" in str(x.device),
    "the number": lambda self, x: x.get_device() >= 0,
    "a device": lambda self, x: x.device != torch.device("cpu"),
    "a constant": lambda self, x: x.device != CPU,
}


@pytest.mark.parametrize("name", ASKS)
def test_the_device_decides_about_a_step_that_asks_where_it_is(name, gpu, tmp_path):
    data = labelled(bad=[45])
    data.tensors[1][43] = -1
    bundle = crash(tmp_path, gpu, StricterOnCpu(ASKS[name]), DataLoader(data, 8))
    assert replay(bundle).culprit.dataset_indices == [45]
    assert "cuda_branch" in [caveat.code for caveat in replay_without_a_gpu(bundle).caveats]


def test_the_users_code_is_told_that_cuda_is_available_as_it_was_in_the_run(gpu, tmp_path):
    data = labelled(bad=[45])
    data.tensors[1][43] = -1
    model = StricterOnCpu(lambda self, x: torch.cuda.is_available())
    assert replay_without_a_gpu(crash(tmp_path, gpu, model, DataLoader(data, 8))).culprit.dataset_indices == [45]


def test_a_bisect_on_the_cpu_asks_the_device_too(gpu, tmp_path):
    data = labelled(bad=[45])
    data.tensors[1][43] = -1
    bundle = crash(tmp_path, gpu, StricterOnCpu(), DataLoader(data, 8))
    assert (
        43
        not in json.loads(cudasafe("bisect", "--device=cpu", "--json", bundle, cwd=tmp_path).stdout)["dataset_indices"]
    )


def test_a_device_trial_that_hangs_is_ended_and_the_cpus_answer_is_kept(gpu, tmp_path):
    def hangs(self, x, home=os.getpid()):  # noqa: B008
        return x.is_cuda and os.getpid() != home and time.sleep(600)

    report = replay(unwitnessed(crash(tmp_path, gpu, StricterOnCpu(hangs), loader(16, bad=[9]))), time_limit=16)
    assert (report.culprit.dataset_indices, report.culprit.confirmed) == ([9], None)
    assert [caveat.code for caveat in report.caveats] == ["cuda_branch", "time_limit"]


def test_where_the_device_agrees_the_cpus_answer_stands(gpu, tmp_path):
    report = replay(unwitnessed(crash(tmp_path, gpu, StricterOnCpu(), loader(bad=[45]))))
    assert (report.verdict, report.culprit.dataset_indices, report.caveats) == ("reproduced", [45], [])


def test_where_the_witness_agrees_no_device_is_needed(gpu, tmp_path):
    bundle = crash(tmp_path, gpu, StricterOnCpu(), loader(bad=[45]))
    report = replay_without_a_gpu(bundle)
    assert (report.culprit.dataset_indices, report.culprit.confirmed, report.caveats) == ([45], True, [])
    assert replay_without_a_gpu(unwitnessed(bundle)).culprit.confirmed is None


def test_the_witness_says_nothing_of_a_model_that_is_mended_on_the_device(gpu, tmp_path):
    bundle = crash(tmp_path, gpu, StricterOnCpu(lambda self, x: False), loader(bad=[45], label=-1))
    assert replay(bundle, model=StricterOnCpu()).culprit is None


def test_a_value_that_the_device_ignored_is_not_taken_for_the_one_that_the_witness_saw(gpu, tmp_path):
    class IgnoresAnother(Classifier):
        def loss(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1], ignore_index=255 if self.on_gpu else -1)

    data = labelled(bad=[45], label=-1)
    data.tensors[1][43] = 255
    report = replay_without_a_gpu(crash(tmp_path, gpu, IgnoresAnother(), DataLoader(data, 8)))
    assert (report.value, report.culprit.dataset_indices) == (-1, [45])


def test_nor_if_the_witness_saw_only_the_extremes_of_a_large_operand(gpu, tmp_path):
    class Segments(Classifier):
        def loss(self, batch):
            logits = self.net(batch[0])[..., None].expand(-1, -1, batch[1].shape[1])
            return nn.functional.cross_entropy(logits, batch[1], ignore_index=255 if self.on_gpu else -1)

    masks = torch.zeros(16, 2**14, dtype=torch.long)
    masks[11, 0], masks[13, 0] = 255, -1
    data = DataLoader(list(zip(torch.ones(16, 6), masks, strict=True)), 8)
    report = replay_without_a_gpu(crash(tmp_path, gpu, Segments(), data))
    assert (report.value, report.culprit.dataset_indices) == (-1, [13])


def test_the_witness_does_not_vouch_for_a_later_sample_that_only_the_cpu_rejects(gpu, tmp_path):
    data = labelled(bad=[43])
    data.tensors[1][45] = -1
    bundle = crash(tmp_path, gpu, StricterOnCpu(), DataLoader(data, 8))
    assert replay(bundle).culprit.dataset_indices == [43]
    assert not replay_without_a_gpu(bundle).culprit.confirmed


CAUGHT_ON_THE_HOST = {
    "an attribute": lambda self, rare: self.names[rare.cpu()],
    "a new tensor": lambda self, rare: torch.arange(3)[rare.to("cpu")],
    "a copy of a weight": lambda self, rare: self.net.bias.cpu()[rare.cpu()],
    "one_hot": lambda self, rare: F.one_hot(rare.cpu(), 3),
    "bincount, on any device": lambda self, rare: (-rare).bincount(),
}


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("name", CAUGHT_ON_THE_HOST)
def test_an_error_that_the_host_raised_and_the_step_caught_killed_nothing(name, place, gpu, tmp_path):
    class Forgives(Classifier):
        def loss(self, batch):
            try:  # noqa: SIM105
                self.look_up(self, batch[2])
            except (IndexError, RuntimeError):
                pass
            return super().loss(batch)

    model, rare = Forgives(), torch.zeros(64, dtype=torch.long)
    model.look_up, model.names, rare[41] = CAUGHT_ON_THE_HOST[name], torch.arange(3), 9
    data = DataLoader(TensorDataset(*labelled(bad=[45]).tensors, rare), 8)
    report = replay(crash(tmp_path, gpu, model, data), device=place)
    assert (report.op, report.culprit.dataset_indices, report.culprit.confirmed) == ("nll_loss", [45], True)


class Extension(nn.Module):
    def forward(self, x):
        if x.is_cuda and x.max() > 100:
            launch_fatal_kernel()
        return x


def bundle_of_a_custom_kernel(folder):
    x = torch.rand(48, 4)
    x[29, 1] = 500
    return crash(folder, "gpu", Computes(lambda self, b: self.extension(b), extension=Extension()), DataLoader(x, 8))


@pytest.mark.parametrize(
    ("setting", "value", "word"), [("STANDIN_EXCLUSIVE", "1", "busy"), ("STANDIN_MEMORY_MIB", "400", "free memory")]
)
def test_a_device_that_the_crashed_process_still_holds(setting, value, word, standin, tmp_path):
    os.environ[setting] = value
    report = replay(bundle_of_a_custom_kernel(tmp_path))
    assert (report.verdict, report.culprit) == ("not_reproduced", None)
    assert word in report.explanation and word in report.advice[0].text
    assert "has exited" in report.advice[0].text and report.advice[0].command.endswith("--device cuda")


ON_IMPORT = {
    "starts CUDA": "FAST = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8",
    "starts only the driver": "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)",
    "makes a tensor": "ONES = torch.ones(2, device='cuda'); assert torch.cuda.get_device_properties(0).major == 8",
    "asks for a GPU": "assert torch.cuda.is_available()",
    "exits without a driver": "import ctypes, sys; ctypes.CDLL('libcuda.so.1').cuInit(0) and sys.exit('no GPU')",
}


@pytest.mark.parametrize(("bad", "verdict"), [("y", "reproduced"), ("x", "device_only")])
@pytest.mark.parametrize("name", ON_IMPORT)
def test_an_import_that_touches_cuda_stops_neither_kind_of_trial(name, bad, verdict, standin, tmp_path):
    model = (PROGRAMS / "two_faults_model.py").read_text()
    (tmp_path / "my_model.py").write_text(f"import torch\n{ON_IMPORT[name]}\n{model}")
    done = run_program("two_faults_train", bad, cwd=tmp_path)
    report = only_report(tmp_path)
    assert (report["verdict"], report["culprit"]["dataset_indices"]) == (verdict, [29]), done.stderr
    assert report["culprit"]["confirmed"]


def test_device_trials_work_where_every_python_starts_cuda(standin, tmp_path):
    (tmp_path / "site").mkdir()
    starts = tmp_path / "starts.txt"
    startup_code = "import ctypes, sys, torch; ctypes.CDLL('libcuda.so.1').cuInit(0)\n"
    startup_code += f"with open({str(starts)!r}, 'a') as file: print(sys.argv[0], file=file)"
    (tmp_path / "site" / "sitecustomize.py").write_text(startup_code)
    bundle = crash(tmp_path, "gpu", Classifier(), loader(bad=[1], batch_size=1))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    report = json.loads(run_program("replay_on_device", bundle, cwd=tmp_path, **{WITH_STARTUP_CODE: "1"}).stdout)
    assert (report["verdict"], report["culprit"]["dataset_indices"]) == ("device_only", [1])
    assert starts.read_text().count("_replay.worker") > 1  # A worker that could fork would have served every trial.


def test_cpu_trials_see_no_gpu_by_any_vendors_variable_and_device_trials_see_the_runs(gpu, tmp_path):
    class Tells(Classifier):
        def loss(self, batch):
            seen = [os.environ.get(f"{vendor}_VISIBLE_DEVICES") for vendor in ("CUDA", "HIP", "ROCR")]
            (tmp_path / f"{batch[0].device.type}.json").write_text(json.dumps(seen))
            return super().loss(batch)

    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    marker_for_trials("cpu.json")
    on_device = marker_for_trials("cuda.json")
    bundle = crash(tmp_path, gpu, Tells(), loader(bad=[1]))
    os.remove(on_device)
    assert [replay(bundle, device=place).culprit.samples for place in ("cpu", "cuda")] == [[1], [1]]
    assert [json.loads((tmp_path / f"{place}.json").read_text()) for place in ("cpu", "cuda")] == [
        ["", "", ""],
        ["0", None, None],
    ]
