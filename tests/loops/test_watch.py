"""`watch` around loops as people write them."""

import argparse
import copy
import gc
import itertools
import json
import os
import sys
import threading
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import cudasafe, run, run_program
from support.plain import Net, crashes, on, only_bundle, training
from support.planted import BAD, CLASSES, accused, assert_proves, bundles, labelled, loader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from tqdm import tqdm

from lightning_cudasafe import load_bundle, replay, watch


def crash(device, data=None, **options):
    model, optimizer, train_step = training(device)
    with crashes() as caught, watch(model, optimizer, **options) as watched:
        for batch in watched.batches(data or loader(bad=[BAD])):
            watched.step(train_step, batch)
    return watched, caught.value


def test_the_first_crash_names_the_sample(device):
    reports, (train, _) = [], random_split(labelled(64, bad=[BAD]), [60, 4], torch.Generator().manual_seed(0))
    data = DataLoader(train, 8, shuffle=True, num_workers=2)
    watched, error = crash(device, data, on_report=reports.append, describe=lambda _, index: f"row {index}")
    assert_proves(watched.report, train.indices.index(BAD))
    assert reports == [watched.report] == [load_bundle(only_bundle()).report]
    assert [(record.index, *record.fields.values()) for record in watched.report.culprit.records] == [(BAD, "row 21")]
    assert "F.cross_entropy(model(x), y)" in watched.report.source.code
    assert "label out of range in the step" in "".join(error.__notes__)


def test_the_commands_work_on_its_bundle(gpu_or_cpu):
    crash(gpu_or_cpu, loader(bad=[37]), anchor_every=1, diagnose=False)
    bundle = only_bundle()
    assert "dataset index 37" in cudasafe("replay", bundle).stdout
    assert "dataset index 37" in cudasafe("show", bundle).stdout
    assert "dataset index 37" in cudasafe("bisect", bundle).stdout
    done = run("-c", DEBUG, bundle)
    assert "tensor(99)" in done.stdout, done.stderr


DEBUG = """
import io, sys
from lightning_cudasafe.cli import main
sys.stdin, sys.argv = io.StringIO("p y.max()\\nq\\n"), ["cudasafe", "replay", sys.argv[1], "--pdb"]
main()
"""


def test_a_checkpoint_has_the_state_dicts_from_before_the_culprit():
    model, optimizer, train_step = training("cpu")
    scheduler, states = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), []
    with crashes(), watch(model, optimizer, scheduler, anchor_every=1) as watched:
        for batch in watched.batches(loader(bad=[37])):
            states.append(copy.deepcopy([each.state_dict() for each in (model, optimizer, scheduler)]))
            watched.step(train_step, batch)
            scheduler.step()
    assert cudasafe("checkpoint", only_bundle(), "-o", "resume.pt").returncode == 0
    saved = torch.load("resume.pt")
    assert (saved["epoch"], saved["batch_idx"], saved["global_step"]) == (0, 4, 4)
    torch.testing.assert_close(saved["models"]["model"], states[4][0], rtol=0, atol=0)
    torch.testing.assert_close(saved["optimizers"][0]["state"], states[4][1]["state"], rtol=0, atol=0)
    assert saved["schedulers"] == [states[4][2]]


def test_a_fix_is_tried_with_a_new_model():
    crash("cpu", diagnose=False)
    assert replay(only_bundle(), model=Net(classes=100)).verdict == "not_reproduced"
    assert_proves(replay(only_bundle(), model=Net(classes=5)))


def test_listed_records_are_skipped_in_their_own_loader():
    model, optimizer, train_step = training("cpu")
    seen = {"test": [], "validate": []}
    with watch(model, optimizer, skip={"by_loader": {"train": [BAD], "validate": [3]}}) as watched:
        for batch in watched.batches(tqdm(loader(bad=[BAD]))):
            watched.step(train_step, batch)
        for stage, indices in seen.items():
            for batch in watched.batches(DataLoader(range(24), 4), stage=stage):
                indices += batch.tolist()
    assert [sorted(set(range(24)) - set(each)) for each in seen.values()] == [[], [3]]


def test_the_record_that_takes_a_skipped_ones_place_is_named_as_itself():
    substitute = int(drawn({"train": [2]})[2])
    culprit = crash("cpu", loader(bad=[2, substitute]), skip={"train": [2]})[0].report.culprit
    assert (culprit.samples, set(culprit.dataset_indices), culprit.confirmed) == ([substitute, 2], {substitute}, True)


def drawn(skip):
    with watch(Net(), skip=skip) as watched:
        return [index for batch in watched.batches(DataLoader(range(48), 8)) for index in watched.step(list, batch)]


def test_a_list_that_cannot_be_applied_is_refused():
    model = Net()
    with pytest.raises(ValueError, match="cannot be skipped"), watch(model, skip={"train": [1]}) as watched:
        list(watched.batches(zip(loader(), loader(), strict=True)))
    with pytest.raises(ValueError, match="different dataset"), watch(model, skip={"train": [999]}) as watched:
        list(watched.batches(loader()))
    with pytest.raises(ValueError, match="a `stage`"), watch(model, skip={"train": [1]}) as watched:
        list(watched.batches(loader())), list(watched.batches(loader(16)))


class Engine:
    """A class of the user's own, with two models, accumulation, a scaler, and things that cannot be saved."""

    def __init__(self, place):
        self.encoder, self.decoder = nn.Linear(6, 6).to(place), Net().to(place)
        self.optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (self.encoder, self.decoder)]
        self.scaler = torch.amp.GradScaler(place.type)
        self.place, self.lock, self.log = place, threading.Lock(), Path("log.txt").absolute()
        self.corpus = [bytes([at % 256]) * 2**16 for at in range(400)]
        self.args = argparse.Namespace(window=3)

    def step(self, batch):
        x, y = batch[0].to(self.place), batch[1].to(self.place)
        with torch.autocast(self.place.type):
            loss = F.cross_entropy(self.decoder(self.encoder(x)), y)
        self.scaler.scale(loss).backward()
        if (self.index + 1) % self.args.window == 0:
            for optimizer in self.optimizers:
                self.scaler.step(optimizer)
                optimizer.zero_grad()
            self.scaler.update()
        self.bar.set_postfix(records=len(self.corpus))
        with self.lock, self.log.open("a") as file:
            print(self.index, file=file)

    def fit(self, data):
        models = {"encoder": self.encoder, "decoder": self.decoder}
        with crashes(), watch(models, self.optimizers, self.scaler, diagnose=False) as self.run:
            self.bar = tqdm(self.run.batches(data))
            for index, batch in enumerate(self.bar):
                self.index = index
                self.run.step(self.step, batch)


def test_a_method_with_all_that_it_refers_to(device):
    (engine := Engine(on(device))).fit(loader(bad=[37]))
    logged = engine.log.read_text()
    assert_proves(replay(only_bundle()), 37)
    assert engine.log.read_text() == logged
    assert sum(file.stat().st_size for file in only_bundle().iterdir()) < 2**20


def shifted(model, batch, shift):
    return F.cross_entropy(model(batch[0]), batch[1] + shift).backward()


@pytest.mark.parametrize("form", ["closure", "partial", "default", "attribute", "key"])
def test_a_variable_of_the_loop_is_replayed_and_no_sample_pays_for_it(form):
    model, settings, plain = Net(), argparse.Namespace(), {}
    with crashes(), watch(model, anchor_every=1000) as watched:
        for index, batch in enumerate(watched.batches(loader())):
            shift = settings.shift = plain["shift"] = 50 * (index == 4)
            forms = {
                "closure": lambda batch: shifted(model, batch, shift),  # noqa: B023
                "partial": partial(shifted, model, shift=shift),
                "default": lambda batch, shift=shift: shifted(model, batch, shift),
                "attribute": lambda batch: shifted(model, batch, settings.shift),
                "key": lambda batch: shifted(model, batch, plain["shift"]),
            }
            watched.step(forms[form], batch)
    assert (watched.report.verdict, watched.report.step.batch_idx, accused(watched.report)) == ("reproduced", 4, None)


def test_a_step_that_reads_the_batch_from_the_loops_variables():
    model = Net()
    with crashes(), watch(model, anchor_every=1000) as watched:
        for x, y in watched.batches(loader(bad=[BAD])):
            watched.step(lambda _: F.cross_entropy(model(x), y).backward(), (x, y))  # noqa: B023
    assert_proves(watched.report)


@pytest.mark.parametrize("change", ["moved", "reversed"])
def test_a_batch_that_the_loop_has_worked_on_still_names_the_right_record(change, gpu_or_cpu):
    model, optimizer, train_step = training(gpu_or_cpu)
    with crashes(), watch(model, optimizer) as watched:
        for x, y in watched.batches(loader(bad=[BAD])):
            x, y = (x.flip(0), y.flip(0)) if change == "reversed" else (x, y)
            watched.step(train_step, (x.to(on(gpu_or_cpu)), y.to(on(gpu_or_cpu))))
    assert_proves(watched.report)


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_value_that_the_loop_has_made_confirms_no_record(is_sound):
    model, optimizer, train_step = training("cpu")
    data = labelled(bad=[] if is_sound else [BAD])
    data.tensors[1].add_(1)  # counted from 1, so that sound records fail without the loop's work
    with crashes(), watch(model, optimizer) as watched:
        for index, (x, y) in enumerate(watched.batches(DataLoader(data, 8))):
            watched.step(train_step, (x, y - 1 + 50 * (is_sound and index == 2) * (torch.arange(8) == 5)))
    report = watched.report
    assert (accused(report), report.culprit.confirmed) == ([BAD], None)
    assert "may be sound" in report.explanation and "drop" not in report.fix


@pytest.mark.parametrize(("length", "samples"), [(5, [5]), (8, None)])
def test_time_first_chunks_with_a_hidden_state_name_the_row_or_nobody(length, samples):
    model, tokens = (
        nn.ModuleDict({"words": nn.Embedding(10, 4), "rnn": nn.GRU(4, 3, 2)}),
        torch.randint(10, (64, 2 * length)),
    )
    tokens[45, length + 2] = 77

    def train_step(batch):
        states, hidden = model["rnn"](model["words"](batch[0]), batch[1])
        states.sum().backward()
        return hidden.detach()

    with crashes(), watch(model) as watched:
        for batch in watched.batches(DataLoader(tokens, 8)):
            hidden = torch.zeros(2, 8, 3)
            for chunk in batch.split(length, 1):
                hidden = watched.step(train_step, (chunk.t(), hidden))
    assert (watched.report.value, watched.report.culprit.samples, accused(watched.report)) == (77, samples, None)


def test_two_step_functions_for_each_batch_and_a_name_like_the_runs():
    model, optimizer, train_step = training("cpu")
    settings = argparse.Namespace(run="first")

    def second_step(features):
        model(features).sum().backward()
        optimizer.step()
        return settings.run, run.report

    with crashes(), watch(model, optimizer) as run:
        for batch in run.batches(loader(bad=[BAD])):
            run.step(train_step, batch)
            run.step(second_step, batch[0] * 2)
    assert_proves(run.report)


def test_a_new_head_that_is_too_small_costs_no_sample():
    model, optimizer, train_step = training("cpu")
    with crashes(), watch(model, optimizer, anchor_every=1000) as watched:
        for index, batch in enumerate(watched.batches(loader())):
            model.head = nn.Linear(8, 3) if index == 3 else model.head
            watched.step(train_step, batch)
    assert (watched.report.blame, accused(watched.report)) == ("model", None)


def test_an_error_that_the_loop_wraps_is_still_the_crash():
    model, optimizer, train_step = training("cpu")
    with pytest.raises(ValueError, match="failed"), watch(model, optimizer) as watched:
        try:
            for batch in watched.batches(loader(bad=[BAD])):
                watched.step(train_step, batch)
        except IndexError as error:
            raise ValueError("training failed") from error
    assert_proves(watched.report)


def test_zipped_loaders_shuffle_as_they_did_and_keep_their_attributes():
    def order(wrap):
        torch.manual_seed(0)
        first, second = (wrap(DataLoader(range(16), 4, shuffle=True)) for _ in range(2))
        return [torch.cat(pair).tolist() for pair in zip(first, second, strict=True)], len(first), first.dataset

    with watch(Net()) as watched:
        watched.step(list, [])
        assert order(watched.batches) == order(lambda each: each)


@pytest.mark.parametrize("form", ["zip of streams", "stream of zip", "no stream", "fetches ahead"])
def test_indices_are_found_however_the_loaders_are_iterated(form):
    model, optimizer, train_step = training("cpu")
    sound, spoiled = loader(), loader(bad=[BAD], shuffle=True, generator=torch.Generator().manual_seed(1))

    def ahead(batches):
        held = next(batches := iter(batches))
        for batch in batches:
            yield [part.clone() for part in held]
            held = batch
        yield held

    with crashes(), watch(model, optimizer) as watched:
        if "zip" in form:
            first, second = (watched.batches(each) for each in (sound, spoiled))
            pairs = zip(first, second, strict=True) if form == "zip of streams" else None
            for one, other in pairs or watched.batches(zip(sound, spoiled, strict=True)):
                watched.step(lambda pair: list(map(train_step, pair)), (one, other))
        else:
            for x, y in spoiled if form == "no stream" else watched.batches(ahead(spoiled)):
                watched.step(train_step, (x, y))
    assert_proves(watched.report)


def test_weights_spoiled_in_training_are_traced_from_the_first_evaluation(gpu_or_cpu):
    model, optimizer, train_step = training(gpu_or_cpu)
    data = labelled()
    data.tensors[0][43, 0] = torch.inf

    def evaluate(batch):
        probabilities = model(batch[0].to(on(gpu_or_cpu))).sigmoid()
        return F.binary_cross_entropy(probabilities, torch.ones_like(probabilities))

    with crashes(), watch(model, optimizer, anchor_every=1000) as watched:
        for batch in watched.batches(DataLoader(data, 8)):
            watched.step(train_step, batch)
        model.eval()
        with torch.no_grad():
            for batch in watched.batches(loader()):
                watched.step(evaluate, batch)
    assert (watched.report.step.stage, watched.report.culprit.step.stage) == ("validate", "train")
    assert_proves(watched.report, 43)
    assert "dataset index 43" in cudasafe("bisect", only_bundle()).stdout


def test_a_loop_that_catches_every_error_still_gets_its_report(gpu):
    model, optimizer, train_step = training(gpu)
    with watch(model, optimizer) as watched:
        for batch in watched.batches(loader(bad=[BAD])):
            try:
                watched.step(train_step, batch).item()
            except RuntimeError:
                continue
    assert_proves(watched.report)


def test_an_error_that_the_loop_got_over_is_not_the_crash():
    model, optimizer, train_step = training("cpu")
    with crashes(), watch(model, optimizer, anchor_every=1000) as watched:
        for index, batch in enumerate(watched.batches(loader(bad=[9, 37]))):
            try:
                watched.step(train_step, batch)
            except IndexError:
                if index > 1:
                    raise
    assert_proves(watched.report, 37)


def test_a_nonfinite_loss_stops_the_run_and_is_explained(device):
    data = labelled()
    data.tensors[0][BAD] = torch.nan
    watched, error = crash(device, DataLoader(data, 8), stop_on_nonfinite=True)
    assert "NaN or infinite" in str(error)
    assert_proves(watched.report)


def test_a_model_that_is_too_small_is_a_mismatch():
    model, optimizer, train_step = training("cpu", classes=CLASSES - 1)
    x, y = labelled(96).tensors
    with crashes(), watch(model, optimizer) as watched:
        for batch in watched.batches(DataLoader(TensorDataset(x, y.sort().values), 8)):
            watched.step(train_step, batch)
    report = watched.report
    assert (report.verdict, report.blame, accused(report)) == ("reproduced", "mismatch", list(range(72, 80)))
    assert (report.needed_size, report.prevalence.records) == (CLASSES, 24)


def test_a_step_in_a_module_of_its_own_gets_the_runs_globals():
    Path("engine.py").write_text(
        "import torch\nmodel, SHIFT = None, 50\n"
        "def step(batch):\n    torch.nn.functional.cross_entropy(model(batch[0]), batch[1] + SHIFT).backward()\n"
    )
    sys.path.insert(0, str(Path.cwd()))
    import engine

    engine.model, engine.SHIFT = Net(), 0
    with crashes(), watch(engine.model) as watched:
        for batch in watched.batches(loader(bad=[BAD])):
            watched.step(engine.step, batch)
    assert_proves(watched.report)
    assert json.loads(watched.report.to_json())["value"] == 99


@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_what_the_loop_sets_for_each_stage_costs_no_sound_record(kind):
    model, data = Net(), labelled(bad=[43])
    data.tensors[1].clamp_(max=2)[[41, 43]] = torch.tensor([3, 99])  # 3 is sound, unless it is shifted

    def train_step(batch):
        shifted(model, batch, shift)

    with crashes(), watch(model, anchor_every=1000) as watched:
        for index, batch in enumerate(watched.batches(DataLoader(data, 8))):
            shift = kind(0) if index in (0, 3) else shift  # noqa: F821
            watched.step(train_step, batch)
            if index == 2:
                shift = kind(1)
                for checked in watched.batches(DataLoader(data, 8, sampler=range(16)), stage="validate"):
                    watched.step(lambda batch: shifted(model, batch, shift), checked)  # noqa: B023
    assert accused(watched.report) == ([43] if kind is int else None)


def test_a_variable_is_found_again_under_another_hash_seed(tmp_path):
    run_program("shared_helper", cwd=tmp_path, cold=True, PYTHONHASHSEED="1")
    done = cudasafe("replay", only_bundle(), "--json", cold=True, PYTHONHASHSEED="3")  # the helpers' other order
    assert json.loads(done.stdout)["culprit"]["dataset_indices"] == [43]


def test_two_models_that_swap_roles_are_told_apart():
    small, large = Net(), Net(classes=100)
    with crashes(), watch(small, large, anchor_every=1000) as watched:
        for batch in watched.batches(loader(bad=[BAD])):
            for student, teacher in ((large, small), (small, large)):
                watched.step(partial(lambda student, _, batch: shifted(student, batch, 0), student, teacher), batch)
    assert_proves(watched.report)


def test_a_guess_at_the_index_of_a_lone_sample_is_checked():
    model, optimizer, train_step = training("cpu")
    with crashes(), watch(model, optimizer) as watched:
        for ahead, _ in itertools.pairwise(watched.batches(loader(bad=[BAD], batch_size=1))):
            watched.step(train_step, [part.clone() for part in ahead])
    assert (watched.report.culprit.samples, accused(watched.report)) == ([0], None)


def test_what_the_script_lets_go_of_is_freed():
    model, spare, optimizers = Net(), torch.ones(9), []
    alive = [weakref.ref(model), weakref.ref(spare)]
    with watch(model, Net()) as watched:
        del spare
        for _ in range(4):
            optimizers.append(weakref.ref(optimizer := torch.optim.Adam(model.parameters())))
            watched.step(partial(lambda optimizer, _: optimizer.step(), optimizer), [])
        gc.collect()
        assert [each() is not None for each in (*alive, *optimizers)] == [True, False, False, False, False, True]
    del model, optimizer
    gc.collect()
    assert alive[0]() is None


def test_the_model_and_the_data_are_freed_without_a_garbage_collection(device):
    def trial():
        model, optimizer, train_step = training(device)
        data = DataLoader(TensorDataset(torch.zeros(8, 6), torch.zeros(8).long()), 4)
        with watch(model, optimizer) as watched:
            for batch in watched.batches(data):
                watched.step(train_step, batch)
        return [weakref.ref(each) for each in (model, optimizer, data.dataset)]

    trial()  # torch's first optimizer imports modules, whose frames keep it
    gc.disable()
    assert [each() for each in trial()] == [None, None, None]


def test_a_look_at_the_first_batch_leaves_the_numbers_alone():
    model, optimizer, train_step = training("cpu")
    data = loader(bad=[BAD])
    with crashes(), watch(model, optimizer) as watched:
        next(kept := iter(watched.batches(data)))
        for batch in watched.batches(data):
            watched.step(train_step, batch)
    assert (watched.report.step.batch_idx, watched.report.step.dataloader_idx, accused(watched.report)) == (2, 0, [BAD])
    kept.close()


def test_misuse_shows_the_right_form():
    model, optimizer, train_step = training("cpu")
    batch, form = next(iter(loader())), r"for batch in run.batches\(loader\)"
    for wrong in ([], [optimizer], [model, loader()], [model.parameters()]):
        with pytest.raises(TypeError, match=form):
            watch(*wrong)
    with pytest.raises(RuntimeError, match=form):
        watch(model).step(train_step, batch)
    with watch(model, optimizer) as watched:
        for wrong in ([train_step(batch)], [train_step], [batch, train_step]):
            with pytest.raises(TypeError, match=form):
                watched.step(*wrong)
        with pytest.raises(TypeError, match="lambda batch"):
            watched.step(train_step, *batch)
        with pytest.raises(ValueError, match="'validate'"):
            watched.batches(loader(), stage="val")
    assert bundles(".") == []


def test_what_a_replay_would_lack_is_said_while_it_can_be_mended(said):
    model, optimizer, _ = training("cpu")
    with watch(model, optimizer) as watched:
        list(watched.batches(loader()))
    assert "never called `run.step" in said()[0]
    with watch(model, optimizer) as watched:
        for batch in watched.batches(loader()):
            noise = torch.randn(8, 6)
            watched.step(lambda batch: model(batch[0] + noise).sum().backward(), batch)  # noqa: B023
            optimizer.step()
    first, second = said()
    assert "optimizer steps outside" in first and "`noise`" in second


def test_a_replay_that_fails_at_another_line_in_other_words_accuses_nobody():
    model, optimizer, train_step = training("cpu")

    def step(batch, home=os.getpid()):  # noqa: B008
        if os.getpid() == home and batch[1].max() >= CLASSES:
            raise IndexError("list index out of range")
        return train_step(batch)

    with crashes(), watch(model, optimizer) as watched:
        for batch in watched.batches(loader(bad=[BAD])):
            watched.step(step, batch)
    assert (watched.report.verdict, watched.report.culprit) == ("different_failure", None)
