"""A replay on the CPU computes what CUDA computed."""

import json
import os

import pytest
import torch
import torch.nn.functional as F
from support import CLASSES, Classifier, Computes, crash, labelled, loader, unwitnessed
from support.markers import marker_for_trials
from torch import nn
from torch._higher_order_ops.out_dtype import out_dtype
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_cudasafe import replay


def without_a_gpu(bundle):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return replay(bundle)


def accused(report):
    assert (report.verdict, report.culprit and report.culprit.confirmed) == ("reproduced", True), str(report)
    return report.culprit.dataset_indices


class Observes(Classifier):
    """Writes what `look(self, batch)` returns in batch 0, in the run and in the replay."""

    def __init__(self, look, folder, **parts):
        super().__init__()
        self.look, self.folder, self.home = look, folder, os.getpid()
        marker_for_trials("replay")
        for name, part in parts.items():
            setattr(self, name, part)

    def loss(self, batch):
        seen = self.look(self, batch)
        if self.global_step == 0:
            (self.folder / ("run" if os.getpid() == self.home else "replay")).write_text(json.dumps(seen, default=str))
        return super().loss(batch)


def both_views(folder, look, parts=None, place="cpu", **options):
    bundle = crash(folder, "gpu", Observes(look, folder, **parts or {}), loader(16, bad=[11]), **options)
    report = without_a_gpu(bundle) if place == "cpu" else replay(bundle, device=place)
    assert report.culprit and report.culprit.dataset_indices == [11], str(report)
    assert not {"precision", "placeholders"} & {caveat.code for caveat in report.caveats}
    return [json.loads((folder / name).read_text()) for name in ("run", "replay")]


class InFloat32(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(context, x):
        return x @ x.t()


@torch.autocast("cuda", enabled=False)
def guarded(x):
    return x.float() @ x.float().t()


def dtypes(self, batch):
    x = batch[0]
    half = self.net(x)
    cube = half[None, None, None].expand(1, 1, 2, 8, 4)
    seen = {
        "plain": [half, half.exp(), half**2, half.sum(), half.sum(0, dtype=torch.half), half.softmax(1), half.mean()],
        "more": [
            half.cumsum(0),
            half.norm(),
            half.logsumexp(1),
            F.layer_norm(half, [4]),
            F.softplus(half),
            half.sqrt(),
        ],
        "mixed": [torch.addcmul(half, half, x[:, :4]), torch.addcmul(half, half, half), torch.cat([half, x], 1)],
        "only the CPU's list": [F.pad(cube[0], (1, 1, 1, 1), "replicate"), F.max_pool3d(cube, 2)],
        "layers": [self.conv(x[None]), self.norm(half), F.cross_entropy(half, batch[1] * 0), self.cell(x)],
        "on the host": [x.cpu() @ x.cpu().t(), (x.cpu() * 2).cuda() @ x.t()],
        "attention": [F.scaled_dot_product_attention(*[x[None]] * 3)],
        "guards": [guarded(half), InFloat32.apply(half), checkpoint(self.net, x, use_reentrant=False)],
    }
    for name, block in {
        "off": torch.autocast("cuda", enabled=False),
        "off by the tensor": torch.autocast(x.device.type, enabled=False),
        "bfloat16": torch.autocast("cuda", torch.bfloat16),
        "default": torch.autocast("cuda"),
    }.items():
        with block:
            seen[name] = [x @ x.t(), (x @ x.t()).exp()]
    asked = [torch.is_autocast_enabled(), torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")]
    return {name: [tensor.dtype for tensor in tensors] for name, tensors in seen.items()} | {"asked": asked}


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "32-true"])
def test_autocast_gives_the_dtypes_that_it_gave_on_the_device(precision, gpu, tmp_path):
    parts = {"conv": nn.Conv1d(8, 2, 1), "norm": nn.BatchNorm1d(4), "cell": nn.GRUCell(6, 2)}
    run, replayed = both_views(tmp_path, dtypes, parts, precision=precision)
    assert replayed == run
    assert run["bfloat16"] == ["torch.bfloat16", "torch.float32"]


def test_a_sample_that_overflows_only_in_the_cpus_autocast_is_innocent(gpu, tmp_path):
    def step(self, x):
        return torch.multinomial(self.first(x[:, :2]).exp() + self.second(x[:, 2:]).abs(), 1)

    layers = {name: nn.Linear(2, 2, bias=False).requires_grad_(False) for name in ("first", "second")}
    for layer in layers.values():
        nn.init.ones_(layer.weight)
    x = torch.ones(32, 4)
    x[21, :2], x[22, 2:] = 7, 6e4
    report = replay(crash(tmp_path, gpu, Computes(step, **layers), DataLoader(x, 8), precision="16-mixed"))
    assert (accused(report), report.origin.module) == ([22], "second")


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_replay_in_mixed_precision(kind, gpu, tmp_path):
    model = Computes(
        lambda self, b: self.table(b[1]) + self.rnn(self.net(b[0])[None])[0][0],
        net=nn.Linear(6, 3),
        rnn=kind(3, 2),
        table=nn.Embedding(CLASSES, 2),
    )
    report = without_a_gpu(crash(tmp_path, gpu, model, loader(bad=[43]), precision="16-mixed"))
    assert (accused(report), report.caveats) == ([43], [])


def test_a_half_precision_kernel_that_the_cpu_lacks_runs_in_float32(gpu, tmp_path):
    def pool(self, batch):
        if os.getpid() != self.home:  # the stand-in has only the CPU's kernels
            return F.avg_pool3d(self.net(batch[0]).view(1, 1, 2, 4, 4), 2).dtype

    assert both_views(tmp_path, pool, precision="16-mixed")[1] == "torch.float16"


class Tagged(torch.Tensor):
    pass


def test_float8_state_and_a_batch_of_a_tensor_subclass(gpu, tmp_path):
    model = Classifier()
    model.register_buffer("scales", torch.ones(3).to(torch.float8_e4m3fn))
    data = loader(bad=[43], collate_fn=lambda rows: [part.as_subclass(Tagged) for part in default_collate(rows)])
    assert accused(without_a_gpu(crash(tmp_path, gpu, model, data))) == [43]


def test_a_cast_to_int32_saturates(gpu, tmp_path):
    pitch = torch.ones(32)
    pitch[21], pitch[22] = torch.nan, 1e12  # on CUDA the first becomes 0, which is a row of the table
    model = Computes(lambda self, x: self.table(x.int()), table=nn.Embedding(3, 2))
    report = without_a_gpu(crash(tmp_path, gpu, model, DataLoader(pitch, 8)))
    assert (accused(report), report.value) == ([22], 2**31 - 1)


HARMLESS_ON_CUDA = {
    "multilabel": lambda x, rare: F.multilabel_margin_loss(
        x[:, :3], torch.stack([rare * 0, rare * -99 - 1, rare * 9], 1)
    ),
    "deterministic scatter": lambda x, rare: x[:, 0].detach().scatter_add(0, -rare, x[:, 1].detach()),
    "deterministic index_add": lambda x, rare: x.detach().index_add(0, -rare, x.detach()),
    "empty index": lambda x, rare: x[:, :0][rare * 99],
}


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("name", HARMLESS_ON_CUDA)
def test_what_cudas_kernels_accept_is_no_fault(name, place, gpu, tmp_path):
    class Uses(Classifier):
        def loss(self, batch):
            return self.use(self.net(batch[0]), batch[2]).sum() + super().loss(batch)

    model, rare = Uses(), torch.zeros(64, dtype=torch.long)
    model.use, rare[41] = HARMLESS_ON_CUDA[name], 1
    data = DataLoader(TensorDataset(*labelled(bad=[45]).tensors, rare), 8)
    bundle = crash(tmp_path, gpu, model, data, deterministic="warn" if "deterministic" in name else None)
    report = without_a_gpu(bundle) if place == "cpu" else replay(bundle, device=place)
    assert (report.op, report.culprit.dataset_indices) == ("nll_loss", [45])


@pytest.mark.parametrize(("major", "op"), [(9, "grouped_mm"), (8, "nll_loss")])
def test_uneven_groups_are_a_fault_only_on_gpus_whose_kernel_asserts(major, op, standin, tmp_path):
    class Experts(Classifier):
        def loss(self, batch):
            offsets = torch.stack([8 - 3 * (batch[1].max() // CLASSES), batch[1].max() * 0 + 16]).int()
            left, right = (torch.ones(16, 16, dtype=torch.bfloat16, device=self.device) for _ in range(2))
            torch._grouped_mm(left, right, offsets)
            return super().loss(batch)

    os.environ["STANDIN_MAJOR"] = str(major)
    bundle = crash(tmp_path, "gpu", Experts(), loader(bad=[43]))
    assert without_a_gpu(unwitnessed(bundle)).op == op  # the stand-in's own kernel asserts on neither


def flags(self, batch):
    return {
        "anywhere": [
            torch.are_deterministic_algorithms_enabled(),
            torch.get_default_dtype(),
            os.environ["CUBLAS_WORKSPACE_CONFIG"],
        ],
        "on the device": [
            torch.get_float32_matmul_precision(),
            torch.backends.cudnn.benchmark,
            torch.backends.cudnn.allow_tf32,
            torch.backends.cuda.flash_sdp_enabled(),
        ],
    }


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_the_runs_flags_are_restored(place, gpu, tmp_path):
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.enable_flash_sdp(False)
    run, replayed = both_views(tmp_path, flags, place=place, deterministic=True, benchmark=True)
    assert run == {"anywhere": [True, "torch.float64", ":4096:8"], "on the device": ["medium", True, False, False]}
    assert replayed == (run if place == "cuda" else run | {"on the device": ["highest", False, True, True]})


def test_a_compiled_run_is_said_to_be_replayed_without_its_kernels(standin, tmp_path):
    class Compiled(Classifier):
        def loss(self, batch):
            if self.global_step == 3 and os.getpid() == self.home:
                standin.launch_fatal_kernel()
            return self.criterion(self.net(batch[0]), batch[1])

    model = Compiled()
    model.net, model.home = torch.compile(model.net, backend="aot_eager"), os.getpid()
    report = replay(crash(tmp_path, "gpu", model, loader()))
    assert (report.verdict, "compiled" in [caveat.code for caveat in report.caveats]) == ("not_reproduced", True)
    assert "torch.compile" in report.advice[0].text and "hardware" not in str(report)


def queries(self, batch):
    free, total = torch.cuda.mem_get_info(self.device)
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.nvtx.range_push("step")
    assert torch.cuda.memory_allocated() / torch.cuda.max_memory_allocated() > 0 <= torch.cuda.initial_seed()
    used = torch.cuda.max_memory_allocated(self.device) + torch.cuda.memory_stats()["allocated_bytes.all.peak"]
    with torch.random.fork_rng(), torch.cuda.device(self.device), torch.cuda.stream(self.side):
        self.side.wait_stream(torch.cuda.current_stream())
        self.generic.synchronize()
        self.began.record()
        batch[0].record_stream(self.side)
    (ended := torch.cuda.Event(enable_timing=True)).record()
    ended.synchronize()
    torch.accelerator.synchronize()
    self.marker.record()
    return [
        [free / total > 0, used >= 0, self.began.elapsed_time(ended) >= 0, total, torch.cuda.is_bf16_supported()],
        [
            torch.cuda.get_device_name(),
            torch.cuda.get_device_capability(),
            torch.cuda.get_device_properties(0).total_memory,
        ],
        [self.properties.warp_size, torch.cuda.get_device_properties(0).warp_size],
        [torch.cuda.device_count(), torch.cuda.current_device(), torch.accelerator.current_device_index()],
    ]


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_streams_events_and_queries(place, gpu, tmp_path):
    parts = {
        "side": torch.cuda.Stream(),
        "generic": torch.Stream("cuda"),
        "properties": torch.cuda.get_device_properties(0),
    }
    parts |= {"began": torch.cuda.Event(enable_timing=True), "marker": torch.Event("cuda")}
    run, replayed = both_views(tmp_path, queries, parts, place)
    assert replayed == run


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.slopes = nn.Linear(6, 16), nn.Parameter(torch.ones(3))

    def forward(self, x, kinds):
        def biased(score, b, h, q, k):
            return score + self.slopes[kinds[q]]

        causal = create_block_mask(lambda b, h, q, k: q >= k, None, None, len(x), len(x), device=x.device)
        tokens = self.net(x)[None, None]
        return flex_attention(tokens, tokens, tokens, biased, causal)[0, 0, :, :CLASSES]


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("fault", ["a label behind it", "an index inside it"])
def test_flex_attention(fault, place, gpu, tmp_path):
    model = Computes(lambda self, b: F.cross_entropy(self.attends(b[0], b[2]), b[1]), attends=Attends())
    kinds = torch.zeros(32, dtype=torch.long)
    kinds[21] = 3 * (fault == "an index inside it")
    data = DataLoader(TensorDataset(*labelled(32, bad=[21] * (fault == "a label behind it")).tensors, kinds), 8)
    bundle = crash(tmp_path, gpu, model, data)
    report = without_a_gpu(bundle) if place == "cpu" else replay(bundle, device=place)
    assert report.culprit, str(report)
    assert (report.op, report.culprit.dataset_indices) == ("nll_loss" if "label" in fault else "index", [21])


CONTROL_FLOW = {
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "while_loop": lambda x: x + torch.while_loop(lambda i: i < 3, lambda i: (i + 1,), (x.new_zeros(()),))[0],
    "one with no plain form": lambda x: x + out_dtype(torch.ops.aten.mul.Tensor, torch.int32, x.char(), x.char()),
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_other_higher_order_operators(name, gpu, tmp_path):
    model = Computes(
        lambda self, b: F.cross_entropy(CONTROL_FLOW[name](self.net(b[0])), b[1]), net=nn.Linear(6, CLASSES)
    )
    assert accused(replay(crash(tmp_path, gpu, model, loader(32, bad=[21])))) == [21]
