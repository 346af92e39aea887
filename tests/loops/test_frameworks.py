"""Fabric, Accelerate and the Hugging Face Trainer, beside the plain loop."""

import json
import socket
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import copy_program, cudasafe, run, run_attached
from support.frameworks import LOOPS, hugging_face_trainer, unwatched
from support.plain import Net, crashes, only_bundle
from support.planted import BAD, accused, assert_proves, bundles, labelled, loader
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_cudasafe import load_bundle, replay, watch


@pytest.mark.parametrize("loop", LOOPS)
def test_the_sample_is_named(loop, device):
    with crashes():
        LOOPS[loop](device, labelled(96, bad=[BAD]), watch)
    assert_proves(report := load_bundle(only_bundle()).report)
    assert "F.cross_entropy(" in report.source.code
    assert not any(step["on_device"] for step in json.loads((only_bundle() / "manifest.json").read_text())["steps"])


@pytest.mark.parametrize("loop", LOOPS)
def test_a_nan_is_traced_through_the_updates(loop):
    data = labelled(96)
    data.tensors[0][BAD] = torch.inf
    with crashes():
        LOOPS[loop]("cpu", data, partial(watch, stop_on_nonfinite=True, anchor_every=1000))
    assert_proves(load_bundle(only_bundle()).report)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_healthy_run_is_the_same_to_the_bit(loop, device):
    def ending(watching):
        weights = LOOPS[loop](device, labelled(96), watching).state_dict()
        return [each.tolist() for each in weights.values()], torch.get_rng_state().tolist()

    assert ending(partial(watch, anchor_every=2)) == ending(unwatched)
    assert bundles(".") == []


@pytest.mark.parametrize("loop", LOOPS)
def test_no_step_gains_a_synchronisation(loop, gpu, standin):
    def syncs(size, watching):
        before = standin.counters()
        LOOPS[loop](gpu, labelled(size), watching)
        return (standin.counters() - before).syncs

    syncs(16, unwatched)
    watching = partial(watch, anchor_every=2)
    assert syncs(160, watching) - syncs(160, unwatched) == syncs(32, watching) - syncs(32, unwatched)


@pytest.mark.parametrize(("loop", "aborts"), [("ranks", ""), ("ranks", "1"), ("fabric", ""), ("hugging_face", "")])
def test_under_torchrun(loop, aborts, tmp_path):
    copy_program("other_loops", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = run(*torchrun, "train.py", loop, "cpu", ABORTS=aborts)
    assert done.returncode == 1
    report = replay(only_bundle()) if aborts else load_bundle(only_bundle()).report
    assert_proves(report)
    assert "one_rank" in [caveat.code for caveat in report.caveats]


def test_what_the_loop_adds_to_a_moved_batch_is_kept(gpu):
    from lightning_fabric import Fabric

    fabric = Fabric(accelerator=gpu, devices=1)
    model, data = fabric.setup(Net()), fabric.setup_dataloaders(loader(bad=[BAD]))
    with crashes(), watch(model) as watched:
        for x, y in watched.batches(data):
            watched.step(lambda batch: F.cross_entropy(model(batch[0]) * batch[2], batch[1]).item(), (x, y, 7))
    assert_proves(watched.report)


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(labelled(bad=[BAD]))


@pytest.mark.parametrize("fault", ["record", "streamed record", "model"])
def test_with_a_loader_that_dispatches(fault):
    from accelerate import Accelerator, DataLoaderConfiguration

    x, y = labelled(96).tensors
    data = {"record": labelled(bad=[BAD]), "streamed record": Streamed(), "model": TensorDataset(x, y.sort().values)}
    data["model"].tensors[1][BAD] = 3
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=True))
    model, batches = accelerator.prepare(Net(classes=3 if fault == "model" else 4), DataLoader(data[fault], 8))
    with crashes(), watch(model) as watched:
        for batch in watched.batches(batches):
            watched.step(lambda batch: F.cross_entropy(model(batch[0]), batch[1]), batch)
    culprit = watched.report.culprit
    expected = {"record": ([5], [BAD], True), "streamed record": ([5], None, True), "model": ([5], [BAD], True)}
    assert (culprit and (culprit.samples, culprit.dataset_indices, culprit.confirmed)) == expected[fault]


def test_a_trainers_evaluation_is_diagnosed(device):
    trainer = hugging_face_trainer(device, labelled(32), labelled(bad=[BAD]), eval_strategy="epoch")
    with crashes(), watch(trainer) as watched:
        trainer.train()
    assert_proves(watched.report)
    assert (watched.report.step.stage, watched.report.step.epoch, watched.report.step.batch_idx) == ("validate", 0, 2)
    assert "training_step" not in vars(trainer)


def test_a_trainer_that_is_watched_without_a_block_is_told_so():
    trainer = hugging_face_trainer("cpu", labelled())
    with pytest.warns(UserWarning, match=r"with watch\(trainer\):"):
        watch(trainer)


def test_a_trainer_skips_records_and_gives_a_checkpoint():
    trainer = hugging_face_trainer(
        "cpu", labelled(96, bad=[BAD, 50]), labelled(bad=[3]), eval_strategy="steps", eval_steps=1
    )
    with crashes(), watch(trainer, skip={"train": [50], "validate": [3]}, anchor_every=1) as watched:
        trainer.train()
    assert_proves(watched.report)
    assert cudasafe("checkpoint", only_bundle(), "-o", "resume").returncode == 0
    resumed = hugging_face_trainer("cpu", labelled(96))
    resumed._load_from_checkpoint("resume")
    assert json.loads(Path("resume/trainer_state.json").read_text())["global_step"] == trainer.state.global_step
    torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)

    Path("resume/checkpoint-500").mkdir()  # a later run's
    assert cudasafe("checkpoint", only_bundle(), "-o", "resume").returncode == 2
    assert Path("resume/checkpoint-500").exists()


def test_a_peft_model_with_an_added_token(device):
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_layer=1, n_embd=8, n_head=2, bos_token_id=0, eos_token_id=0))
    tokens = torch.randint(50, (64, 7))
    tokens[BAD, 3] = 50
    arguments = TrainingArguments(".", gradient_accumulation_steps=3, report_to=[], use_cpu=device == "cpu")
    records = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Trainer(get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")), arguments, train_dataset=records)
    with crashes(), watch(trainer, anchor_every=1) as watched:
        trainer.train()
    assert_proves(watched.report)
    assert watched.report.module.endswith("transformer.wte") and "resize_token_embeddings" in watched.report.fix

    if device == "cpu":  # a dead device cannot resume
        assert cudasafe("checkpoint", watched.report.bundle, "-o", "resume").returncode == 0
        assert [file.name for file in Path("resume").glob("*.safetensors")] == ["adapter_model.safetensors"]
        tokens[BAD, 3] = 0
        assert trainer.train(resume_from_checkpoint="resume").global_step == 9


def test_the_command_attaches_to_an_unmodified_trainer(tmp_path, gpu_or_cpu):
    copy_program("other_loops", tmp_path)
    done = cudasafe("run", "--dirpath", "there", "train.py", "hugging_face", gpu_or_cpu, UNWATCHED="1", cold=True)
    assert (done.returncode, only_bundle().parent) == (1, Path("there").absolute())
    assert accused(load_bundle(only_bundle()).report) == [BAD]
    assert done.stderr.count("dataset index 21") == 1


def test_the_command_leaves_a_trainer_as_the_script_changes_copies_or_drops_it(tmp_path):
    copy_program("changed_trainers", tmp_path)
    plain, attached = (
        [line for line in done.stdout.splitlines() if line.startswith("result:")]
        for done in (run("train.py"), run_attached("train.py"))
    )
    assert attached == plain and plain[1].startswith("result: True")
    assert accused(load_bundle(only_bundle()).report) == [11]
