"""What a diagnosis says. Text and JSON are views of it. What is not known is None."""

import math
from dataclasses import dataclass, field
from typing import Literal

SCHEMA_VERSION = 1

# The codes of the caveats that other modules look for.
TIME_LIMIT = "time_limit"  # the diagnosis ran out of time
UNFINISHED = "unfinished"  # the diagnosis had not ended when this report was saved
NO_STEP = "no_step"  # only the run's batches were recorded
NOT_WITNESSED = "not_witnessed"  # the device died in no op that the witness saw

Verdict = Literal["reproduced", "device_only", "witnessed", "different_failure", "not_reproduced", "replay_failed"]
Blame = Literal["sample", "mismatch", "batch", "shape", "model", "state", "random_draw"]
Value = int | float | str


def as_value(number: float) -> Value:
    """Return a number in a form that JSON can hold: NaN and the infinities become "nan", "inf" and "-inf"."""
    return number if math.isfinite(number) else str(number)


@dataclass(frozen=True)
class Step:
    """A step's position in the run."""

    stage: str
    epoch: int
    batch_idx: int
    dataloader_idx: int
    global_step: int
    rank: int

    def in_loop_of(self, other: "Step") -> bool:
        return (self.stage, self.epoch, self.dataloader_idx) == (other.stage, other.epoch, other.dataloader_idx)


@dataclass(frozen=True)
class Source:
    """A line of code."""

    file: str
    line: int
    code: str = ""


@dataclass(frozen=True)
class Origin:
    """Where the NaN or infinity that reached the failing op first arose."""

    module: str | None
    op: str
    step: Step
    source: Source | None
    backward: bool
    given: str | None = None  # what the op was given, in words


@dataclass(frozen=True)
class ValidRange:
    """The values that an op accepts. Both ends are included."""

    low: int
    high: int
    ignored: int | None = None  # a value outside the range that is accepted too, such as `ignore_index`

    def __str__(self) -> str:
        return f"{self.low}..{self.high}" + ("" if self.ignored is None else f" or {self.ignored}")


@dataclass(frozen=True)
class Record:
    """The record that a dataset index refers to, behind wrappers such as `Subset` and `ConcatDataset`."""

    index: int
    dataset: str  # an expression that reaches the innermost dataset
    fields: dict[str, Value]


@dataclass(frozen=True)
class Lead:
    """Something unusual in a suspect step. It is no accusation."""

    step: Step
    input: str
    samples: list[int] | None
    dataset_indices: list[int] | None
    message: str


@dataclass(frozen=True)
class Divergence:
    """How the loss or the weights ran away, by global step."""

    growing: str  # "loss" or "weights"
    since: int
    steps: list[int]
    values: list[Value]
    learning_rates: list[float | None]


@dataclass(frozen=True)
class Culprit:
    """The batch, and if they are known the samples, that trigger the fault. They may well be sound."""

    step: Step
    inputs: list[str]
    samples: list[int] | None = None
    dataset_indices: list[int] | None = None
    confirmed: bool | None = None
    labels: list[dict[str, str]] = field(default_factory=list)  # each sample's own strings and ids
    records: list[Record] = field(default_factory=list)  # one for each of `dataset_indices`


@dataclass(frozen=True)
class Prevalence:
    """How many `records` break the rule, out `of` those that were checked. The culprit counts, skipped ones do not."""

    records: int
    of: int
    complete: bool  # whether those were all that the loader can give


@dataclass(frozen=True)
class BatchField:
    """A tensor of the batch, or some places along its last dim. `[*]` in the path stands for each sample of a list."""

    path: str
    columns: list[int] | None = None

    @property
    def is_slice(self) -> bool:
        """Whether the columns lie side by side. The step may then take more of them from another batch."""
        columns = self.columns or []
        return len(columns) > 1 and columns[-1] - columns[0] == len(columns) - 1

    def __str__(self) -> str:
        columns = self.columns
        if not columns:
            return self.path
        if self.is_slice:
            return f"{self.path}[..., {columns[0]}:{columns[-1] + 1}]"
        return f"{self.path}[..., {columns if columns[1:] else columns[0]}]"


@dataclass(frozen=True)
class Trigger:
    """A record that the count found to break the rule. That does not say that the record is wrong."""

    dataset_index: int
    value: Value | None


@dataclass(frozen=True)
class Link:
    """One stage of the bad value's path to the failing op. The first is a batch element, and the others are ops."""

    name: str
    value: Value | None


@dataclass(frozen=True)
class Caveat:
    """A way in which the replay differed from the run."""

    code: str
    message: str
    matters: bool = True  # whether it could have changed the answer; if not, only the JSON has it


@dataclass(frozen=True)
class TensorSummary:
    """A tensor without its elements."""

    name: str
    shape: list[int]
    dtype: str
    low: Value | None  # of the finite elements
    high: Value | None
    nans: int
    infinities: int


@dataclass(frozen=True)
class Comparison:
    """One input of a kernel that has no rule, where it failed and where it did not."""

    guilty: TensorSummary
    healthy: TensorSummary


@dataclass(frozen=True)
class Picture:
    """Where the bad elements lie: dim 0 runs down and the other dims across, and "#" marks a cell that has some."""

    name: str
    shape: list[int]
    rows: list[str]


@dataclass(frozen=True)
class Advice:
    """What to do next."""

    text: str
    command: str | None = None


@dataclass(frozen=True)
class Resume:
    """The checkpoint that the bundle can give."""

    global_step: int
    steps_lost: int


@dataclass(frozen=True)
class Diagnosis:
    """The fields of a Report, without its views. docs/reference/report.md describes each."""

    verdict: Verdict
    bundle: str
    error: str
    step: Step | None = None
    surfaced_step: Step | None = None
    suspects: list[Step] = field(default_factory=list)
    module: str | None = None
    op: str | None = None
    rule: str | None = None
    value: Value | None = None
    problem: str | None = None
    fix: str | None = None
    source: Source | None = None
    origin: Origin | None = None
    blame: Blame | None = None
    culprit: Culprit | None = None
    chain: list[Link] = field(default_factory=list)
    picture: Picture | None = None
    explanation: str | None = None
    comparisons: list[Comparison] = field(default_factory=list)
    batch: list[TensorSummary] = field(default_factory=list)
    caveats: list[Caveat] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)
    schema_version: int = SCHEMA_VERSION
    device_error: str | None = None
    error_code: int | None = None
    hook: str | None = None
    token: str | None = None
    leads: list[Lead] = field(default_factory=list)
    divergence: Divergence | None = None
    forward_stack: list[Source] = field(default_factory=list)
    resume: Resume | None = None
    prevalence: Prevalence | None = None
    triggers: list[Trigger] = field(default_factory=list)
    model_fix: str | None = None
    element: list[int] | None = None
    valid: ValidRange | None = None
    needed_size: int | None = None
    in_backward: bool = False
    checked_fields: list[BatchField] = field(default_factory=list)
    other_values: list[Value] = field(default_factory=list)
