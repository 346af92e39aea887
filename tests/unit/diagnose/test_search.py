"""The pure search: its result still fails, and dropping any one element makes it pass."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_cudasafe._diagnose.search import all_causes, minimise

quick = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@st.composite
def planted(draw):
    """Some items, and groups of them that each fail once complete."""
    size = draw(st.integers(1, 200))
    group = st.sets(st.integers(0, size - 1), min_size=1, max_size=4)
    return list(range(size)), draw(st.lists(group, min_size=1, max_size=4))


def assert_minimal(found, items, fails):
    assert set(found) <= set(items)
    assert fails(found)
    for dropped in found:
        assert not fails([item for item in found if item != dropped])


@quick
@given(planted())
def test_the_result_is_one_of_the_planted_groups(case):
    items, groups = case

    def fails(subset):
        return any(group <= set(subset) for group in groups)

    found = minimise(items, fails)
    assert_minimal(found, items, fails)
    assert set(found) in groups


@quick
@given(st.integers(1, 24), st.integers(0, 10**6), st.floats(0.05, 0.9))
def test_the_result_is_minimal_even_if_adding_items_can_cure(size, seed, chance):
    items = list(range(size))

    def fails(subset):
        return len(subset) == size or (bool(subset) and random.Random(f"{seed}{sorted(subset)}").random() < chance)

    assert_minimal(minimise(items, fails), items, fails)


@quick
@given(planted(), st.sets(st.integers(0, 199), max_size=5))
def test_without_all_causes_the_rest_passes_whatever_the_hints(case, likely):
    items, groups = case

    def fails(subset):
        return any(group <= set(subset) for group in groups)

    causes = all_causes(items, fails, sorted(likely))
    accused = [item for cause in causes for item in cause]
    assert len(accused) == len(set(accused))
    assert all(set(cause) in groups for cause in causes)
    assert not fails([item for item in items if item not in accused])


def questions(size, group):
    asked = []

    def fails(subset):
        asked.append(tuple(subset))
        return group <= set(subset)

    assert minimise(range(size), fails) == sorted(group)
    assert len(asked) == len(set(asked))
    assert all(subset and list(subset) == sorted(subset) for subset in asked)
    return len(asked)


def test_one_item_of_512_takes_at_most_10_tests():
    assert max(questions(512, {item}) for item in range(512)) <= 10


def test_two_items_of_512_take_at_most_45_tests():
    choose = random.Random(0)
    pairs = [{0, 511}, {255, 511}, {255, 256}, {510, 511}, *(set(choose.sample(range(512), 2)) for _ in range(200))]
    assert max(questions(512, pair) for pair in pairs) <= 45
