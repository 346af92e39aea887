"""Measure what the callback costs. A part is a workload's time per step, peak `memory`, or `crash` to report.

The warm-up is not counted: until the ring buffer has reached its size, copying a large batch is several times slower.
Where one pause of the plain loop has pulled the total ratio below its quartiles, go by the quartiles.
"""

import argparse
import logging
import sys
import warnings
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import crash
import footprint
import overhead
import standin
from workloads import WORKLOADS


def workloads_on(device):
    return WORKLOADS["standin" if device == "cuda" and standin.is_active() else device]


def tables(part, options):
    """Yields each table's title and rows."""
    device = options.device
    asked = {name: value for name in ("rounds", "seconds", "warm_up") if (value := getattr(options, name))}
    workloads = {name: replace(workload, **asked) for name, workload in workloads_on(device).items()}
    with_trainer = [name for name, workload in workloads.items() if not workload.own_loop]
    if part == "memory":
        for name in options.of or with_trainer:
            marks = [options.steps // 10, options.steps] if name == "mlp" else [workloads[name].steps_to_level_off]
            yield name, footprint.peaks(workloads[name], device, marks)
    elif part == "crash":
        for name in options.of or with_trainer:
            yield name, crash.to_report(workloads[name], device)
    else:
        variants = options.variants or [name for name in overhead.VARIANTS if device != "cpu" or "launch" not in name]
        variants = ["ours"] if workloads[part].own_loop else variants
        for shows_loss in {"both": (False, True), "off": (False,), "on": (True,)}[options.prog_bar]:
            rows = overhead.compare(workloads[part], device, shows_loss, variants)
            yield part + " with prog_bar" * shows_loss, rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, help="times to start afresh")
    parser.add_argument("--seconds", type=float, help="of plain Lightning in each round")
    parser.add_argument("--warm-up", type=int, help="turns before that")
    parser.add_argument("--variants", nargs="+", choices=overhead.VARIANTS)
    parser.add_argument("--anchor-every", type=int, help="for `ours`, so that a short run holds some snapshots")
    parser.add_argument("--prog-bar", choices=("both", "off", "on"), default="both")
    parser.add_argument("--steps", type=int, default=100_000, help="of the MLP in `memory`")
    parser.add_argument("--of", nargs="+", metavar="WORKLOAD", help="for `memory` and `crash`; default: all")
    options = parser.parse_args()
    known = [*workloads_on(options.device), "memory", "crash"]
    if not {*options.parts} <= {*known}:
        parser.error(f"the parts are {', '.join(known)}")
    if every := options.anchor_every:
        overhead.VARIANTS["ours"] = lambda: {"callbacks": [overhead.CudaSafeCallback(anchor_every=every)]}
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    logging.disable(logging.WARNING)
    for part in options.parts or known:
        for title, rows in tables(part, options):
            for name, figure in rows:
                print(f"{title:28}{name:22}{figure}", flush=True)


if __name__ == "__main__":
    main()
