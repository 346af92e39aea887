"""`cudasafe run`."""

import json
import os
import signal
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from typer.core import TyperCommand

from .. import _attach
from .._bundle.bundle import is_diagnosed
from .._bundle.cleanup import remove_partial_files
from .._bundle.jobs import manifests_in
from .._bundle.manifest import BundleError, Manifest
from .._bundle.upload import check_url, upload
from .._data.skip_list import SkipList, read_skip_list
from .._launch import replay as launch
from .._recover.identity import Launch
from .._recover.job import Crash
from .._recover.policy import MAX_RESTARTS
from .._recover.proof import prove
from .._recover.supervise import ScriptRun, supervise
from .._report.announce import say
from .._report.terminal import print_report
from .common import bundle_errors
from .relay import run_script

_NOTHING_RECORDED = (
    "The script failed before any batch or op on a GPU was recorded, so there is no report. If its error "
    "is from CUDA, run it again with CUDA_LAUNCH_BLOCKING=1, which gives the line."
)


class RunCommand(TyperCommand):
    """A command whose own options come first. From the first word that is none of them, the line is Python's."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_flag = {name: getattr(option, "is_flag", False) for option in self.get_params(ctx) for name in option.opts}
        ours = 0  # how many of the words are our options and their values
        while ours < len(args):
            name, has_value, _ = args[ours].partition("=")
            if name == "--" or not name.startswith("--"):
                break
            ours += 1 if has_value or is_flag.get(name, True) else 2
        rest = args[ours:]
        if rest and rest[0] != "--":
            rest = ["--", *rest]
        return super().parse_args(ctx, [*args[:ours], *rest])


def run(
    script: Annotated[list[str], typer.Argument(metavar="[PYTHON OPTIONS] SCRIPT [ARGS]...", show_default=False)],
    dirpath: Annotated[
        str | None, typer.Option(help="Where bundles go: a folder or a URL.", show_default=False)
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Raise OperandError before a kernel gets a bad value. It is slower.")
    ] = False,
    pdb: Annotated[bool, typer.Option("--pdb", help="As --strict, and stop in the debugger at your line.")] = False,
    skip: Annotated[
        Path | None,
        typer.Option(metavar="LIST", help="Keep out the records that this JSON file lists.", show_default=False),
    ] = None,
    recover: Annotated[
        bool, typer.Option("--recover", help="After a crash, skip the proven records and resume.")
    ] = False,
    max_restarts: Annotated[
        int | None, typer.Option(min=0, help=f"The most restarts under --recover. Default: {MAX_RESTARTS}.")
    ] = None,
    max_skipped: Annotated[
        int | None, typer.Option(min=0, help="The most records to skip under --recover. Default: 3, or 1 in 10,000.")
    ] = None,
) -> None:
    """Run an unmodified script and explain its first device-side assert. Exits as the script does.

    After these options, give whatever python takes, such as: -u -m package.train --lr 0.1
    """
    for option, limit in (("--max-restarts", max_restarts), ("--max-skipped", max_skipped)):
        if limit is not None and not recover:
            raise typer.BadParameter("it needs --recover", param_hint=option)
    if recover and any(os.environ.get(name, "1") != "1" for name in ("SLURM_STEP_NUM_TASKS", "LOCAL_WORLD_SIZE")):
        raise typer.BadParameter(
            "this is one of several tasks, and each would restart alone. Use CudaSafeCallback(recover=True)",
            param_hint="--recover",
        )
    options = {"dirpath": dirpath and _resolved(dirpath), "strict": strict or pdb, "pdb": pdb}
    try:
        given = read_skip_list(skip) if skip else SkipList()
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error), param_hint="--skip") from None
    with bundle_errors(), tempfile.TemporaryDirectory(prefix="cudasafe-") as scratch:

        def skip_file(proven: SkipList) -> str | None:
            """Write the skip list to a file and return its path. A long list would not fit into the environment."""
            skips = given.joined(proven)
            if not skips.count:
                return None
            file = Path(scratch, "skip.json")
            file.write_text(json.dumps(vars(skips)), encoding="utf-8")
            return str(file)

        def start(launch: Launch | None, proven: SkipList) -> ScriptRun:
            this_start = {"launch": launch and asdict(launch), "skip": skip_file(proven)}
            return _start([sys.executable, *script], options | this_start)

        def prove_record(proven: SkipList, bundle: Path, manifest: Manifest) -> None:
            prove(script, skip_file(proven), max_skipped, bundle, manifest)

        if recover:
            status = supervise(start, MAX_RESTARTS if max_restarts is None else max_restarts, max_skipped, prove_record)
        else:
            status = start(None, SkipList()).status
    raise typer.Exit(status if status >= 0 else 128 - status)  # as a shell reports a death by signal


def _start(command: list[str], options: dict[str, Any]) -> ScriptRun:
    """Run the script once. If it was told to end, its crashes are left for later."""
    with tempfile.TemporaryDirectory(prefix="cudasafe-") as notes:
        callback = "lightning_cudasafe.callback:_AttachedCallback"
        variables = _attach.environment(callback, {"dirpath": options["dirpath"]}, notes=notes, **options)
        status, signals = run_script(command, variables)
        watched = _attach.read_notes(Path(notes))
        # After a crash, a launcher sends SIGTERM to the other ranks, so that alone is no interruption.
        if status == 0 and _attach.was_terminated(Path(notes)):
            signals.add(signal.SIGTERM)
    for folder in watched:
        remove_partial_files(folder)
    for number in (signal.SIGTERM, signal.SIGINT):
        if number in signals or status == -number:
            return ScriptRun(status, [], interrupted_by=number)
    if status and not watched:
        say(_NOTHING_RECORDED)
    crashes = []
    for folder, (url, before) in watched.items():
        for bundle, manifest in manifests_in(folder):
            if bundle.name not in before and not manifest.follows:
                _diagnose(bundle, url)
                crashes.append(Crash(bundle, manifest))
    return ScriptRun(status, crashes)


def _resolved(dirpath: str) -> str:
    """Return a folder as an absolute path, or a URL as it is once it has been checked."""
    if "://" not in dirpath:
        return os.path.abspath(os.path.expanduser(dirpath))
    try:
        check_url(dirpath)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    return dirpath


def _diagnose(bundle: Path, url: str | None) -> None:
    """Diagnose a bundle unless the script did: it may have aborted, been killed or been told not to.

    The script has ended, so the device is free.
    """
    try:
        if not is_diagnosed(bundle):
            print_report(launch.replay(bundle), Console(stderr=True))
            if url:
                say(upload(bundle, url))
    except BundleError as error:
        say(str(error))
