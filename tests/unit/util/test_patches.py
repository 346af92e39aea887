"""Whatever is patched is put back as it was."""

import pytest

from lightning_cudasafe._util.patches import Patches


class Greeter:
    def __setattr__(self, name, value):
        raise AttributeError("as a DataLoader refuses")

    def greet(self, name):
        return f"hello {name}"


class Heir(Greeter):
    pass


def test_wrappers_nest_on_one_object_and_leave_nothing_even_after_an_error():
    greeter = Greeter()
    with pytest.raises(KeyError), Patches() as patches:
        patches.wrap(greeter, "greet", lambda original, name: original(name) + "!")
        patches.wrap(greeter, "greet", lambda original, name: f"<{original(name)}>")
        assert (greeter.greet("you"), Greeter().greet("you")) == ("<hello you!>", "hello you")
        raise KeyError
    assert vars(greeter) == {}


@pytest.mark.parametrize("owner", [Greeter, Heir])
def test_a_class_gets_back_its_own_method_or_inherits_again(owner):
    before = dict(vars(owner))
    with Patches() as patches:
        patches.set(owner, "greet", lambda self, name: "no")
        assert owner().greet("you") == "no"
    assert vars(owner) == before
