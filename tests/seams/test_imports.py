"""Imports point down the tree, and one folder knows Lightning."""

import ast
import re
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest
from support import TESTS

ROOT = TESTS.parent
LAYERS = [
    "_loops",
    "_recover",
    "_launch",
    "_diagnose",
    "_replay",
    "_record",
    "_live",
    "_data",
    "_ops",
    "_bundle",
    "_util",
    "_report",
]
FRAMEWORKS = {"lightning", "pytorch_lightning", "lightning_fabric"}
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in ROOT.glob("lightning_cudasafe/**/*.py")
}
TREES = {module: ast.parse(file.read_text()) for module, file in FILES.items()}


def imported(module):
    """Inside functions too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (part if (part := f"{source}.{alias.name}") in FILES else source for alias in node.names)


def layer(module):
    folder = module.split(".")[1]
    return LAYERS.index(folder) if folder in LAYERS else -1


def test_imports_point_down():
    pairs = [(module, other) for module in FILES for other in imported(module) if other in FILES]
    assert len(pairs) > 300
    upwards = [(module, other) for module, other in pairs if layer(other) < layer(module)]
    # `_attach` imports nothing of ours, and installed entry points name it.
    assert [pair for pair in upwards if pair[1] != "lightning_cudasafe._attach"] == []


def test_there_is_no_circle():
    graph = {module: set(imported(module)) & FILES.keys() for module in FILES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


def test_only_the_wiring_and_its_own_folder_know_lightning():
    def knows(module):
        names = {node.id for node in ast.walk(TREES[module]) if isinstance(node, ast.Name)}
        names |= {node.attr for node in ast.walk(TREES[module]) if isinstance(node, ast.Attribute)}
        imports_it = FRAMEWORKS & {other.partition(".")[0] for other in imported(module)}
        return imports_it or names & {"trainer", "_trainer", "Trainer"}

    outside = {module for module in FILES if knows(module) and not re.search(r"\.(lightning|huggingface)\.", module)}
    assert outside == {"lightning_cudasafe.callback"}


def test_the_crash_writer_needs_only_the_standard_library():
    left, seen = ["lightning_cudasafe._record.crash_writer.process"], set()
    while left:
        seen.add(module := left.pop())
        left += set(imported(module)) - seen if module in FILES else []
    assert {module.partition(".")[0] for module in seen} - sys.stdlib_module_names == {"lightning_cudasafe"}


def test_one_module_patches_torchs_loader():
    patches = re.compile(r"wrap_all\(_BaseDataLoaderIter|DataLoader\.\w+ = ")
    assert [module for module, file in FILES.items() if patches.search(file.read_text())] == [
        "lightning_cudasafe._data.tap"
    ]


def test_every_class_says_what_it_is():
    classes = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert [node.name for node in classes if not ast.get_docstring(node)] == []


@pytest.mark.parametrize("word", ["standin", "simdevice", r"\bexam\b"])
def test_the_product_does_not_know_its_tests(word):
    assert [module for module, file in FILES.items() if re.search(word, file.read_text())] == []
