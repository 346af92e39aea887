"""Give a fresh process the code and the environment that the run had."""

import logging
import os
import platform
import sys
import warnings
from collections.abc import Iterable
from contextlib import chdir, nullcontext, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn.parameter import is_lazy

from .._bundle import revive
from .._bundle.manifest import read_manifest
from .._ops.layout import leaves_of
from .._record.snapshots.state import named_state
from .._util.shape_only_tensors import Unknown
from . import guard
from .redirect import redirected_to_cpu
from .runner import runner_for
from .shape_only.stage import without_weights

if TYPE_CHECKING:
    from .._bundle.revive import LoadedSnapshot


@dataclass(frozen=True)
class Size:
    """The size of a model and a batch. Every field is 0 if they could not be loaded."""

    parameters: int = 0
    weights: int = 0  # bytes
    trained: int = 0  # bytes of the weights that need gradients
    state: int = 0  # bytes of the weights, the buffers and the optimizers' state
    positions: int = 0  # roughly how often a step uses each weight: tokens, or rows of floats

    @classmethod
    def of(cls, snapshot: "LoadedSnapshot", batch: object) -> "Size":
        module = snapshot["module"]
        if module is None:
            return cls()
        weights = [each for each in module.parameters() if not is_lazy(each)]
        state = [each for _, each in named_state(module, snapshot["optimizers"] or []) if not is_lazy(each)]
        leaves = [each for each in leaves_of(batch).values() if each.dim() and each.numel()]
        positions = [each.numel() // each.shape[-1] if each.is_floating_point() else each.numel() for each in leaves]
        return cls(
            parameters=sum(each.numel() for each in weights),
            weights=_bytes(weights),
            trained=_bytes([each for each in weights if each.requires_grad]),
            state=_bytes(state),
            positions=max(positions, default=0),
        )


def _bytes(tensors: list[Tensor]) -> int:
    return sum(each.numel() * each.itemsize for each in tensors)


@dataclass(frozen=True)
class Imports:
    """Where a bundle's code is to be found. It is imported once, and trials are forks."""

    bundle: str
    path: list[str]
    callers_folder: str

    def load_framework(self, scratch: Path, drivers_files: Iterable[str] = ()) -> None:
        """Restore the run's environment and import its framework.

        The guard is set up first: a file in the user's folder may stand in for any module that is imported.
        """
        setup = read_manifest(Path(self.bundle)).setup
        sys.path[:] = self.path
        os.environ.update(setup.script_variables | dict(os.environ) | setup.variables)
        if setup.versions["python"].split(".")[:2] != list(platform.python_version_tuple()[:2]):
            os.environ[revive.OTHER_PYTHON] = "1"
        guard.install(scratch, Path(self.bundle), drivers_files)
        runner_for(setup)
        import_module("torch._dynamo")  # optimizers and dispatch modes import it on first use
        with suppress(ImportError):  # a backend outside torch registers its device when imported
            import_module(setup.device_module)
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)

    def load_users_code(self, *, for_cpu: bool) -> Size | BaseException:
        """Import the user's code by loading a step and a snapshot, and return their size or the error.

        It runs in the run's folder, where it can read the files that it expects. Trials meet any error again, and
        report it.
        """
        folder = Path(self.bundle)
        manifest = read_manifest(folder)
        home = manifest.setup.working_directory
        redirection = redirected_to_cpu(manifest.setup) if for_cpu else nullcontext()
        try:
            with chdir(home if os.path.isdir(home) else self.callers_folder), redirection:
                batch = revive.load_step(folder / manifest.suspects[0].file)["batch"]
                with without_weights():
                    return Size.of(revive.load_snapshot(folder, manifest.snapshots[-1], shape_only=True), batch)
        except Unknown:  # it reads its weights as it is unpickled
            return Size()
        except (Exception, SystemExit) as error:
            return error
        finally:
            guard.end_imports()
