"""What the subcommands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from .._bundle.manifest import BundleError
from .._report.announce import say

COULD_NOT_RUN = 2
EXIT_STATUS = {
    "not_reproduced": 0,
    "reproduced": 3,
    "device_only": 3,
    "witnessed": 3,
    "different_failure": 4,
    "replay_failed": COULD_NOT_RUN,
}

BundlePath = Annotated[Path, typer.Argument(help="The folder that a crash left.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@contextmanager
def bundle_errors() -> Iterator[None]:
    """Turn a BundleError into one message and an exit status, without a traceback."""
    try:
        yield
    except BundleError as error:
        say(str(error))
        raise typer.Exit(COULD_NOT_RUN) from None
