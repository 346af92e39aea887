"""Find out what a pickle holds, and where, without loading it. Standard library only."""

import io
import pickletools
import re
from dataclasses import dataclass, field
from typing import Any

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_STRING_KINDS = {
    **dict.fromkeys(("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"), "text"),
    **dict.fromkeys(("SHORT_BINBYTES", "BINBYTES", "BINBYTES8"), "bytes"),
    "BYTEARRAY8": "bytearray",
}
_SEQUENCES = {"EMPTY_LIST", "EMPTY_SET", "EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "FROZENSET"}
_NUMBER = re.compile(rb"K.|M..|J....|G.{8}", re.DOTALL)
_NUMBERS = re.compile(rb"(?:K.|M..|J....|G.{8})++", re.DOTALL)  # lists of token ids are most of many pickles
_STARTS_A_NUMBER = frozenset(b"KMJG")


@dataclass(slots=True, eq=False)
class PickleNode:
    """One object in a pickle."""

    kind: str  # "text", "bytes", "bytearray", "global", "sequence", "dict", "call" or "other"
    value: Any = None  # the contents of a text, bytes or bytearray, or a global's name
    start: int = 0  # of the instruction that holds the value
    end: int = 0
    uses: int = 1
    parts: list["Use"] = field(default_factory=list)  # a sequence's items, or what is called and its arguments
    pairs: list[tuple["Use", "Use"]] = field(default_factory=list)
    state: "Use | None" = None

    def get(self, key: str) -> "Use | None":
        return next((value for name, value in self.pairs if name.node.value == key), None)

    def arguments_of(self, function: str) -> list["Use"]:
        """Return the arguments if this is a call of the named function, and otherwise an empty list."""
        if self.kind != "call":
            return []
        called, arguments, *_ = self.parts
        return arguments.node.parts if called.node.value == function else []


@dataclass(slots=True, eq=False)
class Use:
    """One place that refers to an object. A pickle holds a shared object only once."""

    node: PickleNode
    end: int  # the object is on top of the stack here


@dataclass
class Contents:
    """The objects of one pickle, or of several in a row."""

    roots: list[Use] = field(default_factory=list)
    nodes: list[PickleNode] = field(default_factory=list)
    frames: list[tuple[int, int]] = field(default_factory=list)  # the instructions that give lengths


def read_pickles(data: bytes) -> Contents:
    """Parse one or more pickles. It raises ValueError or LookupError if the data is something else."""
    file = io.BytesIO(data)
    contents = Contents()
    stack: list[Use] = []
    marks: list[int] = []
    memo: dict[int, PickleNode] = {}
    number = Use(PickleNode("other"), 0)
    while (start := file.tell()) < len(data):
        run = _NUMBERS.match(data, start) if data[start] in _STARTS_A_NUMBER else None
        if run:
            stack += [number] * len(_NUMBER.findall(data, start, run.end()))
            file.seek(run.end())
            continue
        opcode = _OPCODES[file.read(1)[0]]
        name = opcode.name
        argument: Any = opcode.arg.reader(file) if opcode.arg else None
        end = file.tell()
        if name in _STRING_KINDS:
            contents.nodes.append(PickleNode(_STRING_KINDS[name], argument, start, end))
            stack.append(Use(contents.nodes[-1], end))
        elif name == "MEMOIZE" or name.endswith("PUT"):
            memo[len(memo) if argument is None else argument] = stack[-1].node
            stack[-1].end = end
        elif name.endswith("GET"):
            memo[argument].uses += 1
            stack.append(Use(memo[argument], end))
        elif name == "MARK":
            marks.append(len(stack))
        elif name == "FRAME":
            contents.frames.append((start, end))
        elif name == "STOP":
            contents.roots.append(stack.pop())
            memo = {}
        else:
            before = opcode.stack_before
            if pickletools.markobject in before:
                first = marks.pop() - before.index(pickletools.markobject)
            else:
                first = len(stack) - len(before)
            operands = stack[first:]
            del stack[first:]
            if opcode.stack_after:
                stack.append(_result(name, operands, end, contents))
    if stack or not contents.roots:
        raise ValueError("the pickle does not end")
    return contents


def _result(instruction: str, operands: list[Use], end: int, contents: Contents) -> Use:
    """Apply an instruction to its operands, and return what it leaves on the stack."""
    if instruction in ("SETITEM", "SETITEMS"):
        operands[0].node.pairs += zip(operands[1::2], operands[2::2], strict=True)
    elif instruction in ("APPEND", "APPENDS", "ADDITEMS"):
        operands[0].node.parts += operands[1:]
    elif instruction == "BUILD":
        operands[0].node.state = operands[1]
    else:
        contents.nodes.append(_new_node(instruction, operands))
        return Use(contents.nodes[-1], end)
    return operands[0]


def _new_node(instruction: str, operands: list[Use]) -> PickleNode:
    if instruction == "STACK_GLOBAL":
        return PickleNode("global", operands[1].node.value, parts=operands)
    if instruction in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
        return PickleNode("call", parts=operands)
    if instruction in _SEQUENCES:
        return PickleNode("sequence", parts=operands)
    return PickleNode("dict" if instruction == "EMPTY_DICT" else "other")
