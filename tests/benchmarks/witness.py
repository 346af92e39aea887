"""What the witness adds to a step, beside a plain run and one with CUDA_LAUNCH_BLOCKING=1. It needs the stand-in.

    python tests/benchmarks/witness.py [MODEL ...]

The models have their usual layers, and are narrowed where two cores could not run them. ResNet-50 and Mask R-CNN need
torchvision. The stand-in runs kernels on the host, so a step's time there says nothing of a real one, and each
kernel leaves the caches cold. So host time is given twice: as measured in place, and as an estimate that sets the
cost of one witness in a loop against 8 µs for each launch of the step.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import standin

MICROSECONDS_PER_LAUNCH = 8  # a usual cost of eager dispatch


def language_model(model, tokens):
    ids = torch.randint(0, model.config.vocab_size, tokens, device="cuda")
    return model.cuda(), lambda: model(input_ids=ids, labels=ids).loss


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return language_model(GPT2LMHeadModel(GPT2Config(n_embd=24, n_head=2, vocab_size=512)), (8, 512))


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(vocab_size=512, num_hidden_layers=32, experts_implementation="eager", **sizes)
    return language_model(MixtralForCausalLM(config), (2, 128))


def resnet50():
    from torchvision.models import resnet50

    model = resnet50().cuda()
    images, labels = torch.rand(4, 3, 32, 32, device="cuda"), torch.randint(0, 1000, (4,), device="cuda")
    return model, lambda: torch.nn.functional.cross_entropy(model(images), labels)


def mask_rcnn():
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    run_extensions_on_the_cpu(["nms", "roi_align", "_roi_align_backward"])
    sizes = {"min_size": 96, "max_size": 96, "box_batch_size_per_image": 16}
    model = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=3, **sizes).cuda()
    boxes = torch.tensor([[4.0, 4, 40, 60], [30, 20, 90, 80]], device="cuda")
    masks = torch.ones(2, 96, 96, dtype=torch.uint8, device="cuda")
    target = {"boxes": boxes, "labels": torch.tensor([1, 2], device="cuda"), "masks": masks}
    images = list(torch.rand(2, 3, 96, 96, device="cuda"))
    return model, lambda: sum(model(images, [target, target]).values())


def run_extensions_on_the_cpu(names):
    """The stand-in has only ATen's kernels. The copies that this takes are the same in every mode."""
    run_extensions_on_the_cpu.library = library = torch.library.Library("torchvision", "IMPL")
    for name in names:
        op = getattr(torch.ops.torchvision, name)
        on_cpu = lambda *args, op=op: op(*(a.cpu() if torch.is_tensor(a) else a for a in args)).cuda()  # noqa: E731
        library.impl(name, on_cpu, "CUDA")


MODELS = {"gpt2": gpt2, "resnet50": resnet50, "mixtral": mixtral, "mask_rcnn": mask_rcnn}


def timed_kernels():
    """Totals of the witnesses, and of the seconds that they took."""
    from lightning_cudasafe._live import kernels

    totals, before = {"witnesses": 0, "seconds": 0.0}, kernels._before

    def timed(*arguments):
        began = time.thread_time()
        entry = before(*arguments)
        totals["seconds"] += time.thread_time() - began
        totals["witnesses"] += entry is not None
        return entry

    kernels._before = timed
    return totals


def measure(name, mode):
    from lightning_cudasafe._live.kernels import strict, witnessing

    torch.manual_seed(0)
    model, loss = MODELS[name]()
    totals = timed_kernels()
    with {"witness": witnessing, "strict": strict}.get(mode, nullcontext)() as witness:
        if witness:
            witness.ring.memory[:] = witness.ring.memory[:]  # a real driver maps these pages when it pins them
        loss().backward()
        torch.cuda.synchronize()
        totals.update(witnesses=0, seconds=0.0)
        before = standin.counters()
        model.zero_grad()
        loss().backward()
        used = standin.counters() - before
    waits = used.syncs + used.launches * (mode == "blocking")  # each launch waits, which the stand-in does not count
    return {"launches": used.launches, "syncs": waits, "bytes": used.bytes_to_host, **totals}


def measure_one_call():
    """Microseconds that a witness adds to one small op, entering our kernel included, and the growth of memory."""
    import psutil

    from lightning_cudasafe._live import budget
    from lightning_cudasafe._live.kernels import witnessing

    budget._RESERVE = 1e9  # so that every call is witnessed
    model = torch.nn.Sequential(torch.nn.Embedding(10, 1)).cuda().requires_grad_(False)
    ids, process = torch.zeros(8, 64, dtype=torch.long, device="cuda"), psutil.Process()

    def block():
        began = time.thread_time()
        for _ in range(200):
            model(ids)
        return (time.thread_time() - began) / 200 * 1e6

    def turn():
        plain = block()
        with witnessing():
            block()  # the dispatcher's caches are warm again
            return block() - plain

    added = statistics.median(turn() for _ in range(30))
    with witnessing():
        before = process.memory_info().rss
        for _ in range(100):
            block()
        growth = process.memory_info().rss - before
    budget._RESERVE = 0.0  # so that every call is passed over
    return {"microseconds": added, "growth": growth, "passed_over": statistics.median(turn() for _ in range(30))}


def measure_thinned():
    """Counts over one whole turn of rest and work, in a loop that does nothing but index, once its reserve is spent."""
    from lightning_cudasafe._live import kernels

    table, ids = torch.zeros(10, 1, device="cuda"), torch.zeros(32, dtype=torch.long, device="cuda")
    totals, pace = {"calls": 0, "pacing": 0.0}, kernels._pace
    witnessed = timed_kernels()

    def timed_pace():
        began = time.thread_time()
        pace()
        totals["pacing"] += time.thread_time() - began

    def steps_until(is_thinned):
        while witness.is_thinned != is_thinned:
            for _ in range(1590):  # as many as Mixtral's
                table[ids]
            torch.nn.functional.embedding(ids, table)
            totals["calls"] += 1591

    kernels._pace = timed_pace
    with kernels.witnessing() as witness:
        steps_until(True)
        totals.update(calls=0, pacing=0.0)
        witnessed.update(witnesses=0, seconds=0.0)
        began, passed_over = time.perf_counter(), witness.ring.passed_over
        steps_until(False)
        steps_until(True)
        elapsed = time.perf_counter() - began
    return totals | witnessed | {"elapsed": elapsed, "passed_over": witness.ring.passed_over - passed_over}


def in_a_process(*arguments, blocking=False):
    command = [sys.executable, __file__, "--measure", *arguments]
    with standin.environment(CUDA_LAUNCH_BLOCKING=str(int(blocking))) as variables:
        return json.loads(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout)


def main(names):
    one = in_a_process("one_call", "witness")
    print(f"One witness: {one['microseconds']:.0f} µs. A call that is passed over: {one['passed_over']:.0f} µs.")
    print(f"Over 20,000 more, memory grew by {one['growth'] >> 10} KiB.")
    thinned = in_a_process("thinned", "witness")
    entering = (thinned["witnesses"] + thinned["passed_over"]) * one["passed_over"] / 1e6
    share = (entering + thinned["seconds"] + thinned["pacing"]) / thinned["elapsed"]
    print(f"Once its reserve is spent, it takes {share:.1%} of a loop that only indexes, and sees", end=" ")
    print(f"{thinned['witnesses']:,} of {thinned['calls']:,} calls in {thinned['elapsed']:.0f} s.\n")
    columns = ["model", "launches", "waits", "added waits: blocking", "strict", "witness", "witnesses"]
    columns += ["added launches", "KiB", "host µs in place", "estimated share"]
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    for name in names:
        plain, witness, strict = (in_a_process(name, mode) for mode in ("plain", "witness", "strict"))
        blocking = in_a_process(name, "blocking", blocking=True)
        waits = [each["syncs"] - plain["syncs"] for each in (blocking, strict, witness)]
        added = {key: witness[key] - plain[key] for key in plain}
        cells = [plain["launches"], plain["syncs"], *waits, added["witnesses"], added["launches"]]
        cells += [added["bytes"] / 1024, added["seconds"] * 1e6]
        share = added["witnesses"] * one["microseconds"] / (plain["launches"] * MICROSECONDS_PER_LAUNCH)
        print(f"| {name} | {' | '.join(f'{cell:,.0f}' for cell in cells)} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        import torch

        special = {"one_call": measure_one_call, "thinned": measure_thinned}.get(options.measure[0])
        print(json.dumps(special() if special else measure(*options.measure)))
    else:
        main(options.models)
