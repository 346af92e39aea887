"""Which elements of a batch are whose, and swapping them."""

import numpy as np
import torch
from torch import tensor

from lightning_cudasafe._ops.edits import cropped, fits, others_than, substitute
from lightning_cudasafe._ops.layout import Collated, find_layout


def collated(batch, size, default=False, axes=None):
    return Collated(batch, "batch", size, default, axes)


def layout_of(batch, size, peers=(), **known):
    return find_layout(collated(batch, size, **known), peers)


def plain():
    batch = {"x": torch.arange(6).view(3, 2), "y": np.array([7, 8, 9]), "id": ["a", "b", "c"]}
    return layout_of(batch, 3, default=True)


def values(batch):
    return {name: part if isinstance(part, list) else part.tolist() for name, part in batch.items()}


def test_a_default_batch_has_its_samples_along_dim_0():
    layout = plain()
    assert (layout.size, layout.assumed, layout.labels(1)) == (3, False, {"id": "b"})
    assert layout.samples_in("batch['x']", layout.batch["x"] == 5) == {2}
    assert layout.parts(2)["batch['y']"].tolist() == [9]


def test_a_square_batch_is_settled_by_its_peers_or_by_what_was_seen_to_move():
    square = torch.zeros(4, 4)
    assert layout_of(square, 4) is None  # it may be time first
    assert layout_of(square, 4, default=True).rows == {"batch": 0}
    assert layout_of(square, 4, [collated(torch.zeros(7, 4), 4)]).rows == {"batch": 1}
    assert layout_of(square, 4, axes={"batch": 1}).rows == {"batch": 1}


def test_samples_joined_end_to_end_have_no_rows():
    layout = layout_of({"words": torch.rand(7), "lengths": tensor([2, 1, 4])}, 3)
    assert list(layout.rows) == ["batch['lengths']"]


def test_a_pair_of_fields_is_not_taken_for_two_samples():
    layout = layout_of([torch.zeros(2, 5), torch.zeros(2)], 2)
    assert (layout.lists, list(layout.rows)) == ([], ["batch[0]", "batch[1]"])


def test_without_a_known_size_the_shapes_must_agree():
    layout = layout_of([torch.zeros(5, 2), torch.zeros(5)], None)
    assert (layout.size, layout.assumed) == (5, True)
    assert layout_of([torch.zeros(5, 2), torch.zeros(4)], None) is None


def test_a_substitution_changes_every_field_of_that_sample_in_a_copy():
    layout = plain()
    swapped = substitute(layout, {2: (layout, 0)})
    assert values(swapped) == {"x": [[0, 1], [2, 3], [0, 1]], "y": [7, 8, 7], "id": ["a", "b", "a"]}
    assert values(layout.batch) == values(plain().batch)


def test_a_substitution_can_keep_to_one_field():
    assert values(substitute(plain(), {2: (plain(), 0)}, "batch['y']")) == values(plain().batch) | {"y": [7, 8, 7]}


def test_a_replacement_fits_only_if_no_shape_would_change():
    layout, longer, wider = (layout_of(torch.zeros(shape), shape[0]) for shape in ((3, 2), (5, 2), (3, 4)))
    assert (fits(layout, longer), fits(layout, wider)) == (True, False)


def test_cropping_narrows_the_named_fields_in_a_copy():
    layout = plain()
    assert values(cropped(layout, {"batch['x']": 1}, 1)) == values(plain().batch) | {"x": [[0], [2], [4]]}
    assert layout.batch["x"].shape == (3, 2)


def test_the_other_samples():
    assert others_than({1, 3}, 5) == [0, 2, 4]
