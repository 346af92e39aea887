"""A healthy run does the same with the callback as without it, hears nothing from it, and stays recorded."""

import copy
import errno
import io
import mmap
import os
import pickle
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from support import JOBS, run, trainer
from support.planted import Classifier, bundles, labelled, loader
from torch.utils.data import DataLoader, default_collate

from lightning_cudasafe import CudaSafeCallback

pytestmark = pytest.mark.usefixtures("own_tmp")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="imitates a Linux setup")


class Planted(IndexError):
    pass


class FailsInEpochOne(pl.Callback):
    def on_before_backward(self, trainer, module, loss):
        if trainer.current_epoch == 1:
            raise Planted("index 9 is out of range")


@pytest.fixture
def assert_unharmed(said):
    """Takes `scenario(fit)`, which trains by calling `fit` and returns what it observed."""

    def outcome(scenario, callbacks):
        weights = []

        def fit(model, data, *, device="cpu", own_callbacks=(), ckpt_path=None, **options):
            resume = {"ckpt_path": ckpt_path} if ckpt_path else {}
            trainer(device, *callbacks(), *own_callbacks, **{"max_epochs": 2} | options).fit(model, data, **resume)
            weights.append(model.net.weight.tolist())

        pl.seed_everything(0, verbose=False)
        return scenario(fit), weights

    def check(scenario, **capture):
        callback = partial(CudaSafeCallback, "bundles", diagnose=False, **capture)
        expected = outcome(scenario, list)
        got = outcome(scenario, lambda: [callback()])
        assert said() == []
        assert got == expected
        with pytest.raises(Planted):
            outcome(scenario, lambda: [callback(), FailsInEpochOne()])
        assert bundles("bundles"), "a later crash left no bundle"

    return check


class NotesItsItems(Classifier):
    def __init__(self):
        super().__init__(classes=10)
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen += batch[1].tolist()
        return self.loss(batch)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loader_resumes_its_shuffled_epoch(assert_unharmed, monkeypatch, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")

    def data():
        return stateful.StatefulDataLoader(labelled(10, classes=10), shuffle=True, num_workers=workers)

    def scenario(fit):
        save = pl.callbacks.ModelCheckpoint(tempfile.mkdtemp(), every_n_train_steps=5)
        fit(first := NotesItsItems(), data(), own_callbacks=[save], enable_checkpointing=True, max_steps=5)
        fit(second := NotesItsItems(), data(), ckpt_path=save.best_model_path)
        return first.seen, second.seen

    assert_unharmed(scenario)


class CollatesItself(pl.LightningDataModule):
    def collate(self, items):  # a spawned worker is sent this method, and with it the datamodule and its Trainer
        return default_collate(items)

    def train_dataloader(self):
        return loader(collate_fn=self.collate, num_workers=1, multiprocessing_context="spawn", persistent_workers=True)


def test_spawned_workers_can_be_sent_a_method_of_the_datamodule(assert_unharmed):
    assert_unharmed(lambda fit: fit(Classifier(), CollatesItself()))


class RemembersItsLoader(Classifier):
    def __init__(self, data):
        super().__init__()
        self.save_hyperparameters("data", logger=False)


def test_a_checkpoint_can_hold_the_loader_as_a_hyperparameter(assert_unharmed):
    def scenario(fit):
        data = loader()
        fit(RemembersItsLoader(data), data, enable_checkpointing=True, default_root_dir=tempfile.mkdtemp())

    assert_unharmed(scenario)


class Acts(Classifier):
    """Calls `action(self)` in one hook, and keeps the results."""

    def __init__(self, hook, action):
        super().__init__()
        self.hook, self.action, self.results = hook, action, []
        self.data = loader()

    def on_fit_start(self):
        if self.hook == "fit_start":
            self.results.append(self.action(self))

    def on_train_epoch_end(self):
        if self.hook == "epoch_end":
            self.results.append(self.action(self))


def pickle_the_trainer(model):
    return pickle.loads(pickle.dumps(model.trainer)).max_epochs


def deepcopy_the_trainer(model):
    return copy.deepcopy(model.trainer).max_epochs


def pickle_the_loader(model):
    return len(list(pickle.loads(pickle.dumps(model.data))))


def deepcopy_the_model(model):
    return len(list(copy.deepcopy(model).data))


def save_the_model(model):
    torch.save(model, io.BytesIO())


def give_a_copy_of_the_loader_another_collate(model):
    other = copy.copy(model.data)
    other.collate_fn = len
    return str(next(iter(other)))


@pytest.mark.parametrize(
    ("hook", "action"),
    [
        ("fit_start", pickle_the_trainer),
        ("fit_start", deepcopy_the_trainer),
        ("epoch_end", pickle_the_loader),
        ("epoch_end", deepcopy_the_model),
        ("epoch_end", save_the_model),
        ("epoch_end", give_a_copy_of_the_loader_another_collate),
    ],
)
def test_the_trainer_and_its_loader_can_be_copied_during_fit(assert_unharmed, hook, action):
    def scenario(fit):
        fit(model := Acts(hook, action), model.data)
        return model.results

    assert_unharmed(scenario)


class Wrapped:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.inner)


class WrappingLoader(DataLoader):
    def _get_iterator(self):
        return Wrapped(super()._get_iterator())


def test_a_loader_with_its_own_iterator_trains(assert_unharmed):
    assert_unharmed(lambda fit: fit(Classifier(), WrappingLoader(labelled(), 8)))


class OnNodes(Classifier):
    def training_step(self, graph, batch_idx):
        return self.loss([graph.x, graph.y])


def test_a_node_loader_that_filters_in_the_main_process_trains(assert_unharmed):
    geometric = pytest.importorskip("torch_geometric")

    class SeedsOnly(geometric.sampler.BaseSampler):
        def sample_from_nodes(self, seeds, **options):
            none = torch.zeros(0, dtype=torch.long)
            return geometric.sampler.SamplerOutput(seeds.node, none, none, none, metadata=(seeds.input_id, None))

        def sample_from_edges(self, *arguments, **options):
            raise NotImplementedError

    def scenario(fit):
        x, y = labelled().tensors
        graph = geometric.data.Data(x=x, y=y, edge_index=torch.zeros(2, 0, dtype=torch.long))
        fit(OnNodes(), geometric.loader.NodeLoader(graph, SeedsOnly(), batch_size=8, filter_per_worker=False))

    assert_unharmed(scenario)


def test_an_inner_trainer_can_use_the_same_loader(assert_unharmed):
    """`cudasafe run` gives the callback to both Trainers."""

    def scenario(fit):
        class Probes(pl.Callback):
            def on_train_epoch_end(self, trainer, module):
                fit(Classifier(), trainer.train_dataloader, max_epochs=1)

        fit(Classifier(), loader(), own_callbacks=[Probes()])

    assert_unharmed(scenario)


class ClosesItsStore(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.store = tempfile.TemporaryFile()  # noqa: SIM115

    def __del__(self):
        self.store.close()

    def collate(self, items):
        self.store.read()
        return default_collate(items)

    def train_dataloader(self):
        return loader(collate_fn=self.collate)


def test_the_datamodules_finaliser_does_not_run_while_it_is_in_use(assert_unharmed):
    assert_unharmed(lambda fit: fit(Classifier(), ClosesItsStore()))


class Handle:
    """Careless, but harmless until something pickles it."""

    def __init__(self):
        self.connection = "open"

    def __getstate__(self):
        self.connection = None
        return vars(self)


def test_an_attribute_of_the_module_is_not_changed_by_being_saved(assert_unharmed):
    def scenario(fit):
        model = Classifier()
        model.handle = Handle()
        fit(model, loader())
        return model.handle.connection

    assert_unharmed(scenario)


class RandomViews(Mapping):
    def __iter__(self):
        return iter(["view"])

    def __len__(self):
        return 1

    def __getitem__(self, key):
        return torch.rand(2)


def unread_jpeg():
    images, file = pytest.importorskip("PIL.Image"), io.BytesIO()
    images.new("RGB", (64, 64)).save(file, "JPEG")
    return images.open(file)


def decode_small(image):
    image.draft("RGB", (8, 8))  # has no effect once the image is decoded
    return image.size


class UsesAnExtra(Classifier):
    def __init__(self, use):
        super().__init__()
        self.use, self.results = use, []

    def training_step(self, batch, batch_idx):
        self.results.append(self.use(batch[2]))
        return self.loss(batch)


EXTRAS = {
    "getstate_with_an_effect": (Handle, lambda handle: handle.connection),
    "mapping_that_draws": (lambda: SimpleNamespace(views=RandomViews()), lambda extra: extra.views["view"].tolist()),
    "lazy_image": (unread_jpeg, decode_small),
}


@pytest.mark.parametrize("case", EXTRAS)
def test_an_object_in_the_batch_is_not_changed_by_being_recorded(assert_unharmed, case):
    make, use = EXTRAS[case]

    def scenario(fit):
        fit(model := UsesAnExtra(use), loader(collate_fn=lambda items: [*default_collate(items), make()]))
        return model.results

    assert_unharmed(scenario)


@linux_only
def test_a_run_that_fits_a_limit_on_address_space_still_fits():
    done = run(JOBS, "little_address_space")
    assert "finished without the callback" in done.stdout, done.stderr
    _, finished, _ = done.stderr.partition("finished with the callback")
    assert finished, done.stderr.splitlines()[-1]
    assert bundles("cudasafe"), "a later crash left no bundle"


class SandboxedMapping(mmap.mmap):
    def madvise(self, advice, *where):
        if advice == mmap.MADV_REMOVE:
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        return super().madvise(advice, *where)


@linux_only
def test_batches_of_varying_length_are_recorded_without_madv_remove(assert_unharmed, monkeypatch):
    """gVisor answers that advice with ENOSYS, and may not punch holes either."""
    monkeypatch.setattr(mmap, "mmap", SandboxedMapping)
    monkeypatch.setattr("lightning_cudasafe._util.memfd._PUNCH_HOLE", 1 << 20)  # a mode that Linux refuses
    batches = [labelled(size).tensors for size in torch.randint(8, 5000, (200,)).tolist()]
    assert_unharmed(lambda fit: fit(Classifier(), DataLoader(batches, batch_size=None)), anchor_every=20)


class DistributedLoss(Classifier):
    def training_step(self, batch, batch_idx):
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import DTensor, Replicate

        return DTensor.from_local(self.loss(batch), DeviceMesh(self.device.type, [0]), [Replicate()])


@linux_only
def test_a_run_whose_loss_is_a_dtensor_on_the_device_is_recorded(assert_unharmed, gpu, monkeypatch):
    """The loss is one under `loss_parallel()`."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert_unharmed(lambda fit: fit(DistributedLoss(), loader(), device=gpu))
    finally:
        dist.destroy_process_group()
