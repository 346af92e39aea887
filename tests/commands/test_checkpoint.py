"""`cudasafe checkpoint`, and a `fit` that goes on from what it writes."""

import json
import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from support import TESTS, Classifier, crash, cudasafe, loader, only_report, run, run_program, trainer
from support.recovery_cases import Model, Poisonable, Records, same_weights, shuffled

from lightning_cudasafe import CudaSafeCallback, load_bundle, replay


def rescued(bundle):
    done = cudasafe("checkpoint", bundle, "-o", "resume.ckpt")
    assert done.returncode == 0, done.stderr
    return "resume.ckpt"


def refusal(bundle):
    done = cudasafe("checkpoint", bundle, "-o", "resume.ckpt")
    assert (done.returncode, "Traceback" in done.stderr, Path("resume.ckpt").exists()) == (2, False, False), done.stderr
    return done.stderr


def test_a_plain_callbacks_bundle_gives_a_checkpoint_that_needs_nothing_of_ours(gpu, tmp_path):
    options = {"bad": [101], "callback": {"anchor_every": 4}, "trainer": {"accelerator": gpu}}
    crashed = run_program("recovering_job", json.dumps(options), cwd=tmp_path)
    report = only_report(tmp_path)
    step, lost = report["resume"]["global_step"], report["resume"]["steps_lost"]
    assert step + lost == report["culprit"]["step"]["global_step"] > 0
    assert f"from global step {step}, with {lost} step" in crashed.stderr

    saved = torch.load(rescued(report["bundle"]), weights_only=True)
    assert saved["global_step"] == step
    assert same_weights(Model.load_from_checkpoint("resume.ckpt").state_dict(), saved["state_dict"])
    resumes = "import support, support.recovery_cases as c; t = support.trainer('cpu', max_epochs=2); "
    resumes += "t.fit(c.Model(), c.shuffled(c.Records()), ckpt_path='resume.ckpt'); print(t.global_step)"
    assert run("-c", resumes).stdout == "48\n"


class Plateau(Model):
    """Its scheduler reads a mean over the whole epoch, and it counts its steps itself."""

    seen = 0

    def loss(self, batch):
        self.seen += 1
        return super().loss(batch) * (1 + 1 / self.seen)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "train_loss"}}


class Spoils(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == self.step:
            batch["y"][0] = 9


@pytest.mark.parametrize(
    ("step", "loading", "options"),
    [
        (37, {"num_workers": 2, "persistent_workers": True}, {}),
        (24, {}, {"val_check_interval": 5, "reload_dataloaders_every_n_epochs": 1}),
    ],
    ids=["workers", "first_of_an_epoch"],
)
def test_a_resumed_run_ends_as_one_that_never_crashed(step, loading, options):
    def fit(name, step=None, ckpt_path=None):
        pl.seed_everything(0, verbose=False)
        model, data = Plateau(), Records(noise="num_workers" not in loading)
        stateful = ModelCheckpoint(name, monitor="val_loss"), EarlyStopping("val_loss", patience=99)
        ours = CudaSafeCallback("bundles", diagnose=False, anchor_every=3)
        run = trainer("cpu", ours, Spoils(step), *stateful, max_epochs=3, enable_checkpointing=True, **options)
        train = shuffled(data, generator=torch.Generator().manual_seed(3), **loading)
        run.fit(model, train, shuffled(Records(48, seed=1), shuffle=False, **loading), ckpt_path=ckpt_path)
        return model.state_dict(), (run.callback_metrics, stateful[0].best_model_score, stateful[1].wait_count)

    weights, rest = fit("whole")
    with pytest.raises(IndexError):
        fit("resumed", step)
    (bundle,) = Path("bundles").iterdir()
    resumed_weights, resumed_rest = fit("resumed", ckpt_path=rescued(bundle))
    assert step - 3 <= load_bundle(bundle).report.resume.global_step <= step
    assert same_weights(weights, resumed_weights)
    assert rest == resumed_rest


@pytest.mark.parametrize("workers", [0, 2])
def test_a_restart_repeats_only_the_steps_since_the_snapshot_and_loads_no_earlier_batch(workers, tmp_path):
    def fit(log, ckpt_path=None, **options):
        pl.seed_everything(0, verbose=False)
        run = trainer("cpu", CudaSafeCallback("bundles", diagnose=False, anchor_every=10, **options))
        run.fit(Model(), shuffled(Records(bad=[bad], log=tmp_path / log), num_workers=workers), ckpt_path=ckpt_path)

    def loaded(log):
        return [int(line) for line in (tmp_path / log).read_text().split()]

    class Notes(Model):
        def training_step(self, batch, batch_idx):
            order.append(batch["index"].tolist())
            return super().training_step(batch, batch_idx)

    order = []
    pl.seed_everything(0, verbose=False)
    trainer("cpu").fit(Notes(), shuffled(Records(), num_workers=workers))
    bad = order[17][2]
    with pytest.raises(IndexError):
        fit("crashed")
    (bundle,) = Path("bundles").iterdir()
    fit("resumed", rescued(bundle), skip={"by_loader": {"train": [bad]}})

    resume = load_bundle(bundle).report.resume
    assert (resume.global_step, resume.steps_lost) == (10, 7)
    later = {index for batch in order[10:] for index in batch} - {bad}
    assert len(loaded("resumed")) == len(later) + 1  # with the one that takes its place
    assert later <= set(loaded("resumed"))


def test_weights_from_after_the_culprit_are_refused(tmp_path):
    pl.seed_everything(0, verbose=False)
    data = shuffled(Records(silent=[8 * 6]), shuffle=False)
    bundle = crash(tmp_path, "cpu", Poisonable(), data, capture={"anchor_every": 1})
    report = replay(bundle)
    assert (report.culprit.step.global_step, report.step.global_step) == (6, 9)
    assert (report.resume.global_step, report.resume.steps_lost) == (6, 3)

    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["anchors"] = [each for each in manifest["anchors"] if each["step"]["global_step"] > 6]
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    assert "after the culprit's step" in refusal(bundle)


def test_non_finite_weights_are_refused(tmp_path):
    model = Poisonable()
    model.first.weight.data[0, 0] = torch.nan
    bundle = crash(tmp_path, "cpu", model, shuffled(Records()))
    assert "non-finite" in refusal(bundle)
    assert load_bundle(bundle).report.resume is None


@pytest.mark.filterwarnings("ignore:cudasafe.*memory budget")
def test_partial_weights_are_refused(tmp_path):
    bundle = crash(tmp_path, "cpu", Model(4096), shuffled(Records(bad=[17])), capture={"memory_budget": 200_000})
    assert "partial" in refusal(bundle)


def test_bundles_that_lack_what_it_needs_are_refused(tmp_path):
    assert "earlier releases" in refusal(shutil.copytree(TESTS / "fixtures" / "bundle-v2", tmp_path / "old"))
    assert "`validate`" in refusal(crash(tmp_path, "cpu", Classifier(), loader(bad=[3]), entry="validate"))
    assert "nowhere" in refusal("nowhere")


def test_a_checkpoint_of_the_users_is_not_overwritten(tmp_path):
    bundle = crash(tmp_path, "cpu", Classifier(), loader(bad=[30]))
    torch.save({"mine": 1}, "best.ckpt")
    assert cudasafe("checkpoint", bundle, "-o", "best.ckpt").returncode == 2
    assert torch.load("best.ckpt") == {"mine": 1}
