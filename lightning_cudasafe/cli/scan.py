"""`cudasafe scan`."""

import json
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from .._bundle.bundle import bundle_folder
from .._bundle.manifest import BundleError
from .._data.refusal import CannotScan
from .._data.skip_list import SkipList, read_skip_list
from .._recover.scan import scan_script
from .._report.skip_limit import disagreement, may_be_a_class
from .._report.wording import command, printable
from .common import COULD_NOT_RUN, BundlePath, bundle_errors

_OUTPUT = (["--output"], ["-o"])


class ScanCommand(TyperCommand):
    """A command whose own options may come anywhere before the script. What follows that is the script's."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        positionals = [at for at, word in enumerate(args) if word[:1] != "-" and args[at - 1 : at] not in _OUTPUT]
        if len(positionals) > 1:
            script = positionals[1]  # the first is the bundle
            if "--" not in args[:script]:
                args = [*args[:script], "--", *args[script:]]
        return super().parse_args(ctx, args)


def scan(
    bundle: BundlePath,
    script: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The list to write.")] = Path("bad.json"),
) -> None:
    """List every record of a script's loaders that holds a value like the crash's, without training.

    Options go before the script. Exits 0, or 2 with the reason.
    """
    with bundle_errors():
        _check_output(output)
        if not Path(script[0]).is_file():
            raise BundleError(f"There is no script {script[0]}. Give a bundle, then a script and its arguments.")
        try:
            report, found = scan_script(bundle_folder(bundle), script)
        except CannotScan as refusal:
            instead = command("cudasafe", "bisect", "--all", "--output", str(output), *script)
            raise BundleError(
                f"A scan cannot find these records: {refusal}. To run every step instead: {instead}"
            ) from None
        print(*map(printable, [f"Checked that {found.check}.", *found.notes]), sep="\n")
        if not found.by_loader:
            raise BundleError("No loader could be listed, so no list was written. Try `cudasafe bisect --all`.")
        skips = SkipList({name: each for name, each in found.by_loader.items() if each}, found.datasets)
        for name in found.skipped.by_loader.keys() - found.by_loader.keys():
            skips.by_loader[name] = found.skipped.by_loader[name]
            skips.datasets[name] = found.skipped.datasets[name]
        try:
            _keep_earlier(output, skips)
            output.write_text(json.dumps(vars(skips), indent=2), encoding="utf-8")
        except OSError as error:
            raise BundleError(f"Found {skips}, but {output} cannot be written ({error.strerror}).") from error
    clean = [name for name in found.by_loader if name not in skips.names]
    listing = f"Found {skips}." + (f" None was found in {', '.join(clean)}." if clean else "")
    option = f"skip={str(output)!r} or {command('cudasafe', 'run', '--skip', str(output), *script)}"
    if may_be_a_class(found.newly_found, found.length, report.rule, report.value):
        lines = [listing, disagreement(report.model_fix), f"Only if they are all wrong, skip them with {option}."]
    else:
        lines = [f"{listing} Use {option}."]
        if report.model_fix:
            lines.append(f"Or keep them, and change the model. {report.model_fix}")
    print(*map(printable, lines), sep="\n")
    raise typer.Exit(0 if found.is_whole else COULD_NOT_RUN)


def _keep_earlier(output: Path, skips: SkipList) -> None:
    """Move an earlier list aside if it has other records. They may have another fault, or have been repaired."""
    earlier = read_skip_list(output).by_loader if output.exists() and output.stat().st_size else {}
    if any(not set(indices) <= set(skips.by_loader.get(name, ())) for name, indices in earlier.items()):
        names = (output.with_stem(f"{output.stem}.{number}") for number in count(1))
        kept = output.rename(next(name for name in names if not name.exists()))
        print(printable(f"{output} listed other records too, and has been moved to {kept}."))


def _check_output(output: Path) -> None:
    """Refuse an output that cannot be written or is no skip list, before a scan that may be long."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        if output.exists() and output.stat().st_size:
            read_skip_list(output)
    except OSError as error:
        raise BundleError(f"{output} cannot be written ({error.strerror}).") from error
    except ValueError:
        raise BundleError(f"{output} exists, and is not a skip list. Choose another name, or delete it.") from None
