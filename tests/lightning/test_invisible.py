"""Over random combinations of awkward things that users do, a run is the same with the callback as without."""

import copy
import gc
import io
import pickle
import random
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from support import run_program, trainer
from support.planted import Classifier, bundles, labelled
from torch.utils.data import DataLoader, Dataset, default_collate
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_cudasafe import CudaSafeCallback, load_bundle

CALLS = []  # each call of the user's code, in order


class Noisy(Dataset):
    def __init__(self):
        self.items = labelled(24)

    def __len__(self):
        CALLS.append("len of dataset")
        return len(self.items)

    def __getitem__(self, index):
        x, y = self.items[index]
        return x + torch.rand(6) + random.random() + np.random.rand(), y


class Buckets:
    """Its length is found by drawing an epoch."""

    def __iter__(self):
        CALLS.append("iter of sampler")
        return iter(torch.randperm(24).view(6, 4).tolist())

    def __len__(self):
        return len(list(iter(self)))


class Lazy(Mapping):
    def __init__(self, moved=None):
        self.moved = moved

    def __iter__(self):
        return iter(["noise"])

    def __len__(self):
        return 1

    def __getitem__(self, key):
        CALLS.append("lazy item")
        return torch.rand(1)


class LazyDict(dict):
    def items(self):
        CALLS.append("items")
        return super().items()


class Connection:
    is_open = True

    def close(self):
        self.is_open = False


class Store:
    """It packs up when it is pickled, and cleans up when it is freed."""

    __slots__ = ("__dict__", "slot")

    def __init__(self):
        self.connection, self.cache, self.slot = Connection(), {"warm": 1}, "full"

    def __getstate__(self):
        self.connection.close()
        self.cache.clear()
        self.slot = None
        return vars(self)

    def __del__(self):
        self.connection.close()

    def state(self):
        return self.connection.is_open, dict(self.cache), self.slot


class OwnIterator(DataLoader):
    def __iter__(self):
        CALLS.append(("sampler", type(self.sampler), type(self.batch_sampler), sorted(vars(self))))
        inner = super().__iter__()
        CALLS.append(("iterator", type(inner._index_sampler), sorted(vars(inner))))
        yield from inner


class Data(pl.LightningDataModule):
    def __init__(self, make_loader, extra):
        super().__init__()
        self.make_loader, self.extra, self.store, self.dataset = make_loader, extra, Store(), Noisy()

    def __del__(self):
        CALLS.append("the datamodule is freed")

    def collate(self, items):
        return [*default_collate(items), self.extra()]

    def train_dataloader(self):
        self.loader = LOADERS[self.make_loader](self.dataset, collate_fn=self.collate)
        return self.loader


LOADERS = {
    "shuffled": lambda data, **more: DataLoader(data, 4, shuffle=True, **more),
    "buckets": lambda data, **more: DataLoader(data, batch_sampler=Buckets(), **more),
    "own_iterator": lambda data, **more: OwnIterator(data, 4, shuffle=True, **more),
    "persistent": lambda data, **more: DataLoader(data, 4, True, num_workers=1, persistent_workers=True, **more),
}


def nothing():
    return None


def lazy_dict():
    return LazyDict(value=torch.ones(1))


def attributes(model):
    run = model.trainer
    parts = (
        run,
        run.strategy,
        run.precision_plugin,
        run.fit_loop,
        run.fit_loop.epoch_loop,
        model,
        run.datamodule.loader,
    )
    return [(type(part), sorted(vars(part))) for part in parts]


def copy_the_loader(model):
    other = copy.copy(model.trainer.datamodule.loader)
    vars(other).update(num_workers=0, persistent_workers=False, _iterator=None, prefetch_factor=None)
    return next(iter(other))[1].tolist()


def save_the_strategy(model):
    torch.save(copy.copy(model.trainer.precision_plugin), io.BytesIO())
    return sorted(vars(pickle.loads(pickle.dumps(model.trainer.precision_plugin))))


def probe(model):
    callbacks = [each for each in model.trainer.callbacks if isinstance(each, CudaSafeCallback)]
    trainer("cpu", *callbacks).fit(inner := Classifier(), DataLoader(labelled(8), 4))
    return inner.net.weight.tolist()


def loop_state(model):
    return model.trainer.fit_loop.state_dict()


ACTIONS = [attributes, copy_the_loader, save_the_strategy, probe, loop_state]


class Model(Classifier):
    def __init__(self, actions, fails_at):
        super().__init__()
        self.actions, self.fails_at, self.store, self.dataset = actions, fails_at, Store(), Noisy()

    def training_step(self, batch, batch_idx):
        if batch_idx == 1:
            CALLS.extend(action(self) for action in self.actions)
        extra = batch[2].state() if isinstance(batch[2], Store) else None
        CALLS.append((batch[1].tolist(), extra, self.store.state(), self.trainer.datamodule.store.state()))
        return self.loss([batch[0], batch[1] + 9 * (self.global_step == self.fails_at)])


def train(seed, callbacks, fails_at=None):
    choose = random.Random(seed)
    loader = choose.choice(list(LOADERS))
    extra = choose.choice([nothing, Lazy, lazy_dict] + [Store] * (loader != "persistent"))
    model = Model(choose.sample(ACTIONS, choose.randint(0, 3)), fails_at)
    torch.nn.init.ones_(model.net.weight), torch.nn.init.zeros_(model.net.bias)
    data, run = Data(loader, extra), trainer("cpu", *callbacks, max_epochs=2, accumulate_grad_batches=1 + seed % 2)
    gc.collect()
    CALLS.clear()
    pl.seed_everything(seed, verbose=False)
    run.fit(model, data)
    gc.collect()
    return [*CALLS, model.net.weight.tolist(), torch.rand(1).item(), random.random(), np.random.rand()]


@pytest.mark.parametrize("first_seed", range(0, 40, 10))
def test_a_run_is_the_same_with_the_callback_and_stays_recorded(first_seed):
    untouched = dict(vars(pl.Trainer)), dict(vars(_BaseDataLoaderIter))
    for seed in range(first_seed, first_seed + 10):
        callback = CudaSafeCallback(f"bundles{seed}", diagnose=False, anchor_every=1 + seed % 3)
        assert train(seed, [callback]) == train(seed, []), seed
        with suppress(IndexError):
            train(seed, [callback], fails_at=4)
        (bundle,) = bundles(f"bundles{seed}")
        assert load_bundle(bundle).batch[1].shape == (4,), seed
    now = vars(pl.Trainer), vars(_BaseDataLoaderIter)
    assert all(after[name] is before.get(name) for before, after in zip(untouched, now, strict=True) for name in after)


def test_a_lambda_as_on_report_does_not_stop_the_trainer_from_being_pickled():
    run = pickle.loads(pickle.dumps(trainer("cpu", CudaSafeCallback(on_report=lambda report: None))))
    assert isinstance(run.callbacks[0], CudaSafeCallback)


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
def test_lightning_stays_as_quiet_as_the_user_has_made_it(package, tmp_path):
    done = run_program("quiet_lightning", package, cwd=tmp_path, cold=True)
    assert (done.returncode, "GPU available" in done.stderr) == (0, False)
