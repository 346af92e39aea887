"""`cudasafe checkpoint`."""

from pathlib import Path
from typing import Annotated

import typer

from .._bundle.bundle import bundle_folder
from .._bundle.manifest import BundleError, read_manifest
from .._recover.rescue import is_rescued, write_checkpoint
from .._report.wording import counted, printable
from .common import BundlePath, bundle_errors

_HOW_TO_USE = {
    "lightning": "Give it to `fit` as ckpt_path. With a CudaSafeCallback, the epoch goes on at the batch where it was.",
    "huggingface": "Give it to `train` as resume_from_checkpoint.",
}
_STATE_DICTS = "`torch.load` gives the state dicts, under the keys models, optimizers, schedulers and scalers."


def checkpoint(
    bundle: BundlePath,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The file, or for Hugging Face the folder, to write.")
    ] = Path("resume.ckpt"),
) -> None:
    """Write a checkpoint of the run as it was before the culprit's step. Exits 0, or 2 with the reason."""
    with bundle_errors():
        if output.exists() and not is_rescued(output):
            raise BundleError(f"{output} exists, and is not from this command. Choose another name, or delete it.")
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            resume = write_checkpoint(bundle_folder(bundle), output)
        except OSError as error:
            raise BundleError(f"{output} cannot be written ({error.strerror}).") from error
    lost = counted(resume.steps_lost, "step")
    print(f"{printable(str(output))} resumes from global step {resume.global_step}, with {lost} lost.")
    print(_HOW_TO_USE.get(read_manifest(bundle_folder(bundle)).setup.loop, _STATE_DICTS))
