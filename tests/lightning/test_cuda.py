"""What capture does to the device."""

import gc
import json
import warnings

import pytest
import pytorch_lightning as pl
import torch
from support import Classifier, crash, loader, trainer
from support.frozen_cases import CHANGES, FineTuned, snapshots
from support.rig.gpu import trail_by
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from lightning_cudasafe import CudaSafeCallback, replay


def test_torch_itself_counts_no_added_synchronisation(gpu):
    def waits(*callbacks):
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer(gpu, *callbacks).fit(Classifier(), loader(400, pin_memory=True))
        assert not [warning for warning in caught if "cudasafe" in str(warning.message)]
        return sum("synchronizing" in str(warning.message) for warning in caught)

    torch.cuda.set_sync_debug_mode("warn")
    assert waits(CudaSafeCallback(anchor_every=3)) == waits() > 0
    assert torch.cuda.get_sync_debug_mode() == 1


def test_frozen_weights_are_shared_and_one_that_moves_is_not(gpu, tmp_path):
    model, data = FineTuned(CHANGES["an average through .data"]), loader(4000, bad=[3001], pin_memory=True)
    bundle = crash(tmp_path, gpu, model, data, capture={"anchor_every": 5})
    assert replay(bundle).culprit.dataset_indices == [3001]
    _, own, whole = list(snapshots(bundle))[-1]
    assert "net.1.weight" in own and "net.2.weight" in whole.keys() - own.keys()


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt])
def test_no_pinned_memory_outlives_a_run_that_is_still_referred_to(ending, gpu):
    class Ends(Classifier):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if ending and batch_idx == 5:
                raise ending

    gc.disable()
    kept, on_device = [], [[part.cuda() for part in batch] for batch in loader()]
    try:
        trainer(gpu, CudaSafeCallback(anchor_every=1)).fit(Ends(), torch.utils.data.DataLoader(on_device, None))
    except BaseException as error:
        kept.append(error)
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    assert len(kept) == bool(ending)
    assert (
        torch.cuda.host_memory_stats()["allocated_bytes.current"]
        == 0
        < torch.cuda.host_memory_stats()["allocated_bytes.peak"]
    )


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_channels_last_weight_is_saved_without_a_second_copy_on_the_device(is_frozen, gpu, tmp_path):
    def model():
        torch.manual_seed(0)
        built = Classifier()
        built.spare = nn.Conv2d(512, 512, 3).to(memory_format=torch.channels_last).requires_grad_(not is_frozen)
        return built

    def peak(*callbacks):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        trainer(gpu, *callbacks).fit(model(), loader())
        return torch.cuda.max_memory_allocated()

    assert peak(CudaSafeCallback()) - peak() < model().spare.weight.nbytes / 4
    weight = model().spare.weight
    *_, (_, _, saved) = snapshots(crash(tmp_path, gpu, model(), loader(bad=[43])))
    assert torch.equal(saved["spare.weight"], weight)


class Scaled(torch.Tensor):
    """A quantised weight, built as torchao's are."""

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *unused):
        return Scaled(**inner)

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default):
            place = (kwargs or {}).get("device", args[0].device)
            return Scaled(args[0].codes.to(place), args[0].scale.to(place))
        return op(*tree_map_only(Scaled, lambda weight: weight.codes * weight.scale, args), **kwargs or {})


class Quantised(Classifier):
    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(Scaled(torch.ones(2**18, 6, dtype=torch.int8), torch.tensor(0.5)), requires_grad=False)

    def loss(self, batch):
        return super().loss([batch[0] * self.mix[0], batch[1]])


@pytest.mark.parametrize(("budget", "contents"), [(None, "full"), (2**20, "no_weights")])
def test_a_quantised_weight_is_copied_without_waiting_and_within_the_budget(budget, contents, standin, tmp_path):
    def waits(steps):
        before = standin.counters()
        trainer("gpu", CudaSafeCallback(anchor_every=2, memory_budget=budget)).fit(Quantised(), loader(8 * steps))
        return (standin.counters() - before).syncs

    trail_by(5)
    warnings.filterwarnings("ignore", "cudasafe.*memory budget")
    assert waits(4) == waits(12)
    bundle = crash(tmp_path, "gpu", Quantised(), loader(bad=[43]), capture={"memory_budget": budget})
    assert json.loads((bundle / "manifest.json").read_text())["anchors"][-1]["contents"] == contents
    assert max(file.stat().st_size for file in bundle.iterdir()) < (budget or 2**21)
    assert replay(bundle).culprit.dataset_indices == [43]


def test_the_loss_is_not_copied_into_a_graph_that_is_being_captured(standin):
    class Captures(Classifier):
        def training_step(self, batch, batch_idx):
            before = standin.counters()
            with standin.capturing_a_graph() if batch_idx else torch.enable_grad():
                self.manual_backward(self.loss(batch))
            copied.append((standin.counters() - before).bytes_to_host)

    copied, model = [], Captures()
    model.automatic_optimization = False
    trainer("gpu", CudaSafeCallback()).fit(model, loader(16))
    assert copied == [4 + 8 * 8, 0]  # the loss, and the labels for the witness


def test_where_pinning_gives_device_memory_copies_block_instead(gpu, tmp_path):
    class AsOnMps(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            wrong = {"device": "cuda", "pin_memory": False} if (kwargs or {}).get("pin_memory") else {}
            return function(*args, **(kwargs or {}) | wrong)

    with AsOnMps():
        bundle = crash(tmp_path, gpu, Classifier(), loader(bad=[43]), capture={"anchor_every": 1})
    assert replay(bundle).culprit.dataset_indices == [43]


def test_a_teacher_on_another_gpu_is_marked_there_and_saved(standin, tmp_path, monkeypatch):
    class Teaches(pl.Callback):
        def on_train_start(self, trainer, module):
            module.teacher = nn.Linear(2, 2, device="cuda:0")
            nn.init.constant_(module.teacher.weight, 7)

        def on_train_batch_end(self, *arguments):
            torch.cuda.set_device(0)  # and never back

    def record(event, stream, original=torch.cuda.Event.record):
        marked.append(stream.device.index)
        original(event, stream)

    marked = []
    monkeypatch.setenv("STANDIN_DEVICES", "2")
    monkeypatch.setattr(torch.cuda.Event, "record", record)
    bundle = crash(tmp_path, "gpu", Classifier(), loader(bad=[43]), callbacks=[Teaches()], devices=[1])
    assert 0 < marked.count(0) < marked.count(1)
    assert all(saved["teacher.weight"].unique().tolist() == [7] for _, _, saved in snapshots(bundle))
    assert replay(bundle).culprit.dataset_indices == [43]
