"""A real bundle of each format version must open, whole, in every later release."""

import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support import TESTS, Classifier, crash, loader

from lightning_cudasafe import load_bundle, replay
from lightning_cudasafe._bundle import revive
from lightning_cudasafe._bundle.manifest import FORMAT_VERSION, read_manifest


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_bundle_opens_and_replays(version, tmp_path):
    folder = shutil.copytree(TESTS / "fixtures" / f"bundle-v{version}", tmp_path / "bundle")
    bundle = load_bundle(folder)
    assert bundle.batch[1][3] == 4
    assert [len(batch[0]) for batch in bundle.batches] == [8] * len(bundle.steps)
    for report in (bundle.report, replay(folder)):
        assert (report.verdict, report.module, report.op, report.value) == ("reproduced", "criterion", "nll_loss", 4)
        assert (report.culprit.dataset_indices, report.culprit.confirmed) == ([19], True)


def names_in(folder):
    """The module and name of each of our globals that loading its first snapshot asks for."""
    found = set()
    sys.addaudithook(lambda event, arguments: event == "pickle.find_class" and found.add(arguments))
    revive.load_snapshot(folder, read_manifest(folder).snapshots[0])
    return {(module, name) for module, name in found if module.startswith("lightning_cudasafe")}


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="they hold the bytecode of Python 3.11")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
class TestNames:
    """Each of these bundles holds the text of the script that made it, in its snapshot.

    `names-b245c0d` has every name that commit could save, those of its three callbacks too.
    """

    @pytest.mark.parametrize(
        "name", ["names-b245c0d", "names-streams", "names-handles", "names-plain", "names-connection"]
    )
    def test_it_gives_the_diagnosis_that_it_gave(self, name, tmp_path):
        folder = shutil.copytree(TESTS / "fixtures" / name, tmp_path / "bundle")
        then, now = load_bundle(folder).report, replay(folder)
        assert (now.verdict, replace(now.culprit, records=then.culprit.records), now.problem, now.chain) == (
            then.verdict,
            then.culprit,
            then.problem,
            then.chain,
        )
        assert now.culprit.dataset_indices == [19]

    def test_they_use_every_name_that_the_pickler_writes(self):
        source = "".join(file.read_text() for file in Path(revive.__file__).parents[1].rglob("*.py"))
        written = set(re.findall(r"(?:return|Call\(|None,) ?\(?revive\.(\w+)[,\n]", source)) - {"CPU"}
        used = {name for fixture in TESTS.glob("fixtures/names-*") for _, name in names_in(fixture)}
        assert {"tensor", "stream", "Wrapper", "attributes"} < written <= used


class KeepsLightningsObjects(Classifier):
    def on_train_start(self):
        self.optimizer, self.recorders = self.optimizers(), [*self.trainer.callbacks]

    def loss(self, batch):
        assert len(self.trainer.callbacks) == len(self.recorders) == 1
        return super().loss(batch)


def test_a_new_bundle_holds_none_of_our_objects(tmp_path):
    bundle = crash(tmp_path, "cpu", KeepsLightningsObjects(), loader(bad=[19]))
    assert {module for module, _ in names_in(bundle)} == {"lightning_cudasafe._bundle.revive"}
    assert replay(bundle).culprit.dataset_indices == [19]
