"""manifest.json: everything about a crash that is not a tensor. Standard library only.

Its keys are the fields of `Manifest`, but for those in `_STORED_AS`. The checksums detect damage, not forgery.
"""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from .._report.from_json import from_plain
from .._report.model import Culprit, Record, Source, Step, Value
from .._report.wording import first_line
from .device_errors import DeviceErrorKind, device_error_kind
from .witnesses import WitnessLog

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
REPORT = "report.json"
BISECT = "bisect.json"
COLLATION = "collation.json"
FROZEN = "frozen.safetensors"
STRUCTURE = "__structure__"  # the key of the pickle in a safetensors file
OPTIONAL = "optional_from_here"  # the name in `revive` that marks the rest of a pickle as dispensable
BARE = "bare"  # the `loop` of a script whose batches are known, and whose step is not
CAUGHT = "caught"  # in a StepInfo's `then`: the step raised, and the loop went on
NO_STEP = Step("train", 0, 0, 0, 0, 0)  # of a crash outside any loop
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK")

OUTERMOST = "loader.dataset"  # the expression for a dataset that is behind no wrapper

LossEntry = tuple[int, Value, float | None]  # a step's global step, loss and learning rate

_STORED_AS = {"snapshots": "anchors", "dataset_samples": "censuses", "saved_at": "sealed"}  # keys in the file

_ABOUT_A_VALUE = re.compile(  # how the CPU's kernels word the checks that are asserts on a device
    r"out of bounds|index out of range in self|index.* out of (DATA )?(range|bounds)\W+\w|between 0 and 1|"
    r"probabilit|multinomial|class values|negative|\bnan\b|invalid index|index found",
    re.IGNORECASE,
)


def items_file(serial: int) -> str:
    return f"items-{serial:08d}.safetensors"


def dataset_sample_file(loader: int) -> str:
    return f"census-{loader}.safetensors"


def collate_file(loader: int) -> str:
    return f"collate-{loader:d}.safetensors"


def loader_name(stage: str, dataloader_idx: int, path: str) -> str:
    """Return a loader's name in skip lists: "train", "validate 1", or "train batch['a']" for a combined one."""
    parts = [
        stage.replace("sanity_check", "validate"),
        str(dataloader_idx) if dataloader_idx else "",
        path if path != "batch" else "",
    ]
    return " ".join(filter(None, parts))


class BundleError(Exception):
    """A bundle cannot be read, or does not hold what was asked of it."""


@dataclass(frozen=True)
class Cause:
    """How the run ended."""

    kind: str  # "device_fault", "exception", "nonfinite_loss", or "abort" if the process died without raising
    type: str
    message: str
    phase: str  # what the loop was doing when the error surfaced
    step: Step  # the latest one at that moment
    source: Source | None
    compiled: bool = False  # raised inside torch.compile
    device_error: str | None = None  # what the dead device says when asked, which cuBLAS and cuDNN hide
    error_code: int | None = None  # of that error
    in_loader: bool = False  # it surfaced in the user's dataset or collate function
    assertion: str | None = None  # the condition that a kernel printed as it failed, if that was read
    witness_log: WitnessLog | None = None  # if the witness was on

    @property
    def is_about_a_value(self) -> bool:
        return bool(_ABOUT_A_VALUE.search(self.message))

    @property
    def device_error_kind(self) -> DeviceErrorKind:
        sticky = device_error_kind(self.device_error or "", self.error_code)
        return device_error_kind(self.headline) if sticky is DeviceErrorKind.UNKNOWN else sticky

    @property
    def device_died(self) -> bool:
        """Whether the device died. An abort counts: its cause is unknown, and it was no ordinary exception."""
        return self.kind in ("device_fault", "abort")

    @property
    def headline(self) -> str:
        return f"{self.type}: {first_line(self.message)}"


@dataclass  # Nothing changes it, but a frozen one takes three times as long to make, and each step makes one.
class Feed:
    """What one DataLoader put into a step's batch."""

    path: str  # "batch", or a part of it when loaders are combined
    loader: int
    default_collate: bool  # torch collated the batch, and no code of the user's could have reordered its rows
    size: int | None
    indices: list[int] | None
    within: list[int] | None = None  # the indices in the innermost datasets, if those are behind wrappers
    datasets: list[str] | None = None  # an expression for each of those, or one for all
    length: int | None = None  # of the loader's dataset
    changed: bool = False  # the loop worked on the batch before it gave it to the step
    columns: dict[str, str] | None = None  # checksums of a few rows that the dataset stores, for a skip list

    def record_at(self, place: int) -> Record:
        """Return the record at this place in the sampler's list. Its fields are not known."""
        datasets = self.datasets or [OUTERMOST]
        return Record((self.within or self.indices or [])[place], datasets[place % len(datasets)], {})

    def as_part(self, path: str) -> "Feed":
        """Return this feed for a batch that has become a part of a larger one, at `path`."""
        return replace(self, path=self.path.replace("batch", path, 1))


@dataclass(frozen=True)
class StepInfo:
    """What is known of a step, besides its file."""

    serial: int  # counts every step of the run, across stages
    step: Step
    feeds: list[Feed]
    loaders: int  # evaluation steps get a dataloader_idx only when there are several
    epoch_length: int | None
    accumulate: int
    suspect: bool = True
    finite_loss: bool | None = None
    fetches: int | None = None  # batches taken from `dataloader_iter`; unless it is one, the batch is a list of them
    then: list[str] = field(default_factory=list)  # the starts and ends of epochs that followed it, or "caught"
    on_device: bool = False  # the loader gave it there
    function: int = 0  # which of the loop's step functions ran it

    @property
    def file(self) -> str:
        return f"step-{self.serial:08d}.safetensors"

    @property
    def loop(self) -> tuple[str, int, int]:
        """A key that is equal for steps whose batches come from the same loaders and go to the same code."""
        return self.step.stage.replace("sanity_check", "validate"), self.step.dataloader_idx, self.function


@dataclass(frozen=True)
class SnapshotInfo:
    """What is known of a snapshot, besides its file."""

    serial: int  # of the step that it precedes
    step: Step
    contents: str  # "full", "no_optimizer_state", "no_weights", "sharded" (no weights either) or "no_module"
    finite: bool
    placeholders: list[str]
    frozen: bool = False  # some of its weights are in FROZEN
    outline: bool = False  # it lacks its large tensors, and is removed once a whole snapshot has been written
    functions: int = 0  # how many step functions the run had shown by then
    mid_update: bool = False  # it is from within an accumulation or a batch, so it serves a replay but no checkpoint

    @property
    def file(self) -> str:
        return f"{'outline' if self.outline else 'anchor'}-{self.serial:08d}.safetensors"


@dataclass(frozen=True)
class FrozenInfo:
    """The entry for the frozen weights among the parts of a bundle."""

    file: str = FROZEN


@dataclass(frozen=True)
class Setup:
    """The run's surroundings, as far as a replay must rebuild them."""

    versions: dict[str, str]
    lightning: str  # the package that the Trainer came from
    entry: str  # "fit", "validate", "test" or "predict"
    device: str
    device_module: str
    precision: str
    world_size: int
    trainer_arguments: dict[str, int | float | str | None]
    working_directory: str
    import_path: list[str]
    has_logger: bool = True
    stop_on_nonfinite: bool = False
    job: str | None = None  # the same on all ranks of a distributed run
    launcher: int | None = None  # the process that spawned the ranks, which diagnoses for them
    ranks: dict[str, int] = field(default_factory=dict)  # the Trainer's local_rank, node_rank, num_nodes, num_devices
    variables: dict[str, str] = field(default_factory=dict)  # those of the environment that can change a step
    script_variables: dict[str, str] = field(default_factory=dict)  # and those that the script has set
    flags: dict[str, Any] = field(default_factory=dict)
    gpu: dict[str, Any] = field(default_factory=dict)
    compiled: bool = False  # the process had used torch.compile
    compiled_functions: list[str] | None = None  # the qualified names of those that it compiled, if they are known
    loop: str = "lightning"  # which folder of `_loops` ran it
    resumable: bool = False  # its snapshots hold the loop's progress and the loaders' places
    experiment: str | None = None  # under `recover`: the same for each start of one job
    script: str | None = None  # as the command line named it
    max_skipped: int | None = None  # under `recover`: the user's limit on skipped records, if they set one

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]


@dataclass(frozen=True)
class Manifest:
    """The table of a bundle's contents."""

    format_version: int
    run_id: str
    rank: int
    created: str
    cause: Cause
    setup: Setup
    steps: list[StepInfo]
    snapshots: list[SnapshotInfo]
    files: dict[str, list[int]] = field(default_factory=dict)  # name -> [size, CRC-32], filled in by `save_bundle`
    follows: str | None = None  # the bundle of the rank that failed first, which has the weights
    saved_at: float = 0  # the time at which its evidence was written
    items: list[int] = field(default_factory=list)  # the steps whose items were read again
    collates: list[int] = field(default_factory=list)  # the loaders whose collate functions were saved
    dataset_samples: list[int] = field(default_factory=list)  # the loaders whose dataset samples were saved
    history: list[LossEntry] = field(default_factory=list)
    is_reduced: bool = False  # a bisect has shown that the failure needs each of the steps after the snapshot
    writer: str | None = None  # the process that last added to it, which may add more for as long as it lives

    def to_json(self) -> str:
        return json.dumps({_STORED_AS.get(name, name): value for name, value in asdict(self).items()})

    @property
    def suspects(self) -> list[StepInfo]:
        return [info for info in self.steps if info.suspect]

    def with_more_functions(self, snapshot: SnapshotInfo) -> SnapshotInfo | None:
        """Return a later snapshot if the loop called a new step function after this one, or else None."""
        return next((each for each in reversed(self.snapshots) if each.functions > snapshot.functions), None)

    def feed_of(self, culprit: Culprit) -> Feed:
        """Return the feed that gave a culprit's samples. The culprit must have dataset indices."""
        feeds = next(info.feeds for info in self.steps if info.step == culprit.step)
        holding = [feed for feed in feeds if set(feed.indices or ()).issuperset(culprit.dataset_indices or ())]
        named = [
            feed for path in culprit.inputs for feed in holding if re.match(rf"{re.escape(feed.path)}($|[.\[])", path)
        ]
        candidates = named or holding
        if len({feed.path for feed in candidates}) != 1:
            raise BundleError("The report does not say which of the step's loaders gave the culprit.")
        return candidates[0]

    @property
    def data_files(self) -> list[str]:
        shared = [FROZEN] if any(snapshot.frozen for snapshot in self.snapshots) else []
        return [
            *(info.file for info in self.steps),
            *(snapshot.file for snapshot in self.snapshots),
            *shared,
            *self.optional_files,
        ]

    @property
    def optional_files(self) -> list[str]:
        """The data files that a replay can do without."""
        return [
            *map(items_file, self.items),
            *map(collate_file, self.collates),
            *map(dataset_sample_file, self.dataset_samples),
        ]


def read_manifest(folder: Path) -> Manifest:
    try:
        plain = json.loads((folder / MANIFEST).read_bytes())
        if plain["format_version"] > FORMAT_VERSION:
            raise BundleError(
                f"{folder} has bundle format {plain['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade lightning_cudasafe."
            )
        renamed = {name: plain[key] for name, key in _STORED_AS.items() if key in plain}
        return from_plain(Manifest, plain | renamed)
    except (FileNotFoundError, NotADirectoryError):
        raise BundleError(f"{folder} is not a bundle: it has no {MANIFEST}. Give the folder of one crash.") from None
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise BundleError(f"{folder / MANIFEST} cannot be read ({error}). Copy the bundle again.") from error
