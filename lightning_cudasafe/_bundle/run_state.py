"""The format in which snapshots and checkpoints hold a run's position, and its changes outside any `state_dict`."""

from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

if TYPE_CHECKING:
    from torch import Tensor

PathStep = tuple[bool, Any]  # whether it is an attribute, and its name, key or place
Path = tuple[Any, ...]  # an owner's name, and the steps from there
Node = tuple[Any, ...]  # a Kind, and what that needs

MODEL = "model"


class SavedChanges(TypedDict):
    """The changed parts by their paths."""

    nodes: dict[Path, Node]
    tensors: dict[Path, "Tensor"]
    lost: list[str]  # a description of each thing that could not be saved


class LoopPosition(TypedDict):
    """Where one rank of a Lightning run was at the start of a training step."""

    batches: int  # how many came before this one, in the whole run
    loop: NotRequired[dict[str, Any]]  # the fit loop's `state_dict`. A checkpoint has it under Lightning's key
    clock: float
    rank: int
    world_size: int
    epoch_length: float
    reloaded: tuple[float, float]  # the epochs in which the training and the validation loaders were last made
    rng: dict[str, Any]
    indices: list[list[int] | None]  # this and the next two have an item for each training loader
    places: list[dict[str, Any] | None]
    samplers: list[dict[str, dict[str, Any]]]
    validation: list[tuple[dict[str, dict[str, Any]], bool]]  # by loader: its samplers, and whether its workers persist
    metrics: dict[str, "Tensor"]
    sums: dict[str, dict[str, "Tensor"]]
    changes: SavedChanges
    groups: list[list[list[str | None]]]
    stateful: list[str | bool]  # for each callback, its class's name if it has a state, or else False


class Kind:
    """The first element of a node. The comments give the other elements. They are strings, for `torch.load`."""

    VALUE = "value"  # the value
    TENSOR = "tensor"  # whether it is on the device, and for a Parameter its requires_grad
    WEIGHT = "weight"  # requires_grad. Its values are in the checkpoint
    ARRAY = "array"  # the dtype, the shape, and whether it is a NumPy scalar
    GENERATOR = "generator"  # its state
    MEMBER = "member"  # an Enum's module and class, and the member's name
    KEPT = "kept"  # what each start makes for itself, within something that is saved whole
    LINK = "link"  # the path of the same object
    OBJECT = "object"  # its module and class, its changed parts, and the steps that are gone, or None if it is whole
    ANNOTATED = "annotated"  # the node of a tensor or a function, and an OBJECT for the attributes that were put on it
