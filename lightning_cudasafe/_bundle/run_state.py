"""The format in which snapshots and checkpoints hold what a run has changed outside any `state_dict`."""

from typing import TYPE_CHECKING, Any, TypedDict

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
