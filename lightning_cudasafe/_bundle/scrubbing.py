"""Take the secrets out of a pickle as it goes into a bundle. Standard library only.

It works on the pickle's instructions. So a healthy run pays nothing, no live object is touched, every kind of object
is covered alike, and the crash writer can do it too.
"""

import marshal
import pickle
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise, product
from types import CodeType
from typing import Any, NamedTuple

from .._util.secret_rules import (
    LARGEST_GROUP,
    Naming,
    by_name,
    by_shape,
    is_environment,
    is_secret,
    looks_random,
    member_name,
    naming_of,
    placeholder,
)
from .._util.secrets import Secrets, known
from . import withheld
from .byte_ranges import ByteRange, rewritten, structure_of
from .pickle_reader import PickleNode, Use, read_pickles

_STRINGS = ("text", "bytes")
_VALUE_ATTRIBUTES = ("_val", "_content", "_secret_value")  # where OmegaConf and Pydantic keep a wrapped value
_DEEPEST = 8  # levels of nesting, enough to reach a cookie's value in a cookie jar
_LONGEST_SECRET = 2**14
_LONGEST_COMMAND = 64  # words
_COMPRESSED = b"\x78\x01"  # how zlib's data starts when `process_state` has compressed a variable
_PICKLE_STARTS = (b"\x80\x04", b"\x80\x05")  # protocols 4 and 5
_HARMLESS_VALUE = re.compile(r"(?i)[\d.,-]{0,5}|true|false")  # in a copy of the environment
_PUSH_REVIVE = pickle.GLOBAL + f"{withheld.__name__}\n{withheld.revive.__name__}\n".encode()


def learn_from(structure: bytes) -> None:
    """Add the secrets that a pickle shows to the known ones."""
    with suppress(Exception):  # as in `scrubbed`
        _Pickle(structure, known())


def scrubbed_file(file: ByteRange) -> Iterator[bytes]:
    """Yield a file's bytes without its secrets. The work is done only once they are read."""
    yield from rewritten(file, scrubbed(structure_of(file)), scrubbed_name)


def scrubbed(structure: bytes) -> bytes:
    try:
        return _Pickle(structure, known()).rewritten()
    except Exception:  # whatever a user's object has pickled, the evidence must still be saved
        return known().scrub_bytes(structure)


def scrubbed_name(name: str) -> str:
    """Return a tensor's name without secrets. It has the keys that lead to the tensor, and must change as they do."""
    return known().scrub(name, in_data=True)


class _Code(NamedTuple):
    """Code that was saved by value, with the lines of its file."""

    code: CodeType
    lines: list[str]


class _Edit(NamedTuple):
    """Instructions that replace the bytes of a pickle from `start` to `end`."""

    start: int
    end: int
    instructions: bytes


class _Pickle:
    """A pickle, and the places in it that must be withheld. Creating it adds the secrets that it shows to `secrets`."""

    def __init__(self, data: bytes, secrets: Secrets, name: str = "") -> None:
        """`name` is that of the variable whose pickle this is."""
        self._data = data
        self._secrets = secrets
        self._contents = read_pickles(data)
        root = self._contents.roots[0]
        is_outermost_dict = not name and root.node.kind == "dict"
        self._in_data = is_outermost_dict and root.node.get("module") is None  # a batch or items, and no snapshot
        self._named: dict[Use, str] = {}  # the places that hold a secret under its name
        self._inner: dict[PickleNode, _Pickle] = {}  # the bytes that are pickles themselves
        self._codes: dict[PickleNode, _Code] = {}
        self._lines: set[PickleNode] = set()  # of source code
        self._keys: set[PickleNode] = set()  # of dicts
        self._globals: set[PickleNode] = set()  # the names of modules, classes and functions
        self._variables: dict[PickleNode, str] = {}  # the compressed variables of `process_state`, with their names
        self._look_under(name, root)
        for node in self._contents.nodes:  # a node comes after its arguments, so a function's code is known in time
            self._look_at(node)
        for node in self._contents.nodes:
            self._learn(node)
        secrets.forget_ordinary({node.value for node in self._keys | self._globals})

    def _look_at(self, node: PickleNode) -> None:
        if node.pairs:
            self._look_at_pairs(node.pairs)
        if node.kind == "global":
            self._globals.update(part.node for part in node.parts)
        elif node.kind == "sequence":
            self._look_at_sequence(node.parts)
        elif arguments := node.arguments_of("code"):
            self._look_at_code(arguments)
        elif arguments := node.arguments_of("_function_setstate"):
            self._look_at_function(*arguments)

    def _look_at_pairs(self, pairs: list[tuple[Use, Use]]) -> None:
        self._keys.update(key.node for key, _ in pairs if key.node.kind == "text")
        named = [(_as_name(key.node), value) for key, value in pairs if value.node.kind != "other"]
        for name, value in named:
            self._look_under(name, value)
        entry = dict(named)
        if "name" in entry and "value" in entry and entry["name"].node.kind == "text":  # as a pod lists its variables
            self._look_under(entry["name"].node.value, entry["value"])
        if len(named) > 2 and is_environment({name for name, _ in named}):
            for name, value in named:
                if value.node.kind in _STRINGS and not _HARMLESS_VALUE.fullmatch(_as_text(value.node)):
                    self._named[value] = name

    def _look_at_command(self, words: list[Use]) -> None:
        """Find passwords in the words of a command. Only the program's name says what an option such as `-p` is."""
        line = " ".join(word.node.value for word in words)
        passwords = [line[start:end] for start, end, name in by_shape(line) if name == "password"]
        for word, password in product(words, passwords):
            if " " not in word.node.value and word.node.value.endswith(password):
                self._named[word] = "password"
                self._secrets.add("password", password)

    def _look_at_sequence(self, parts: list[Use]) -> None:
        if not self._in_data and len(parts) <= _LONGEST_COMMAND:
            self._look_at_command([part for part in parts if part.node.kind == "text"])
        for first, second in pairwise(parts):
            if first.node.kind != "text" or second.node.kind not in _STRINGS:
                continue
            name = first.node.value
            value = second.node.value
            if second.node.kind == "bytes" and value.startswith(_COMPRESSED):
                self._variables[second.node] = name
            elif name.startswith("-") and "=" not in name and not _as_text(second.node).startswith("--"):
                self._look_under(name, second)  # an option and its value
            elif len(parts) == 2 and naming_of(name) is not Naming.OTHER and not _is_a_word(_as_text(second.node)):
                self._look_under(name, second)  # an item of a mapping, and not two columns or two pieces of a word

    def _look_at_code(self, arguments: list[Use]) -> None:
        if len(arguments) != 2 or arguments[0].node.kind != "bytes":
            return
        lines = [part.node for part in arguments[1].node.parts]
        marshalled = arguments[0].node
        self._codes[marshalled] = _Code(marshal.loads(marshalled.value), [line.value for line in lines])
        if not self._lines.issuperset(lines):
            self._lines.update(lines)
            source = "".join(line.value for line in lines)
            self._secrets.learn_names(source, is_code=True)
            self._secrets.learn_shapes(source)

    def _look_at_function(self, function: Use, state: Use) -> None:
        """Pair a function's defaults and closure with their names, which cloudpickle saves only in the code."""
        with suppress(LookupError):
            marshalled = function.node.arguments_of("_make_function")[0].node.arguments_of("code")[0]
            code = self._codes[marshalled.node].code
            slots = state.node.parts[1].node
            if defaults := slots.get("__defaults__"):
                names = code.co_varnames[: code.co_argcount]
                for name, value in zip(reversed(names), reversed(defaults.node.parts), strict=False):
                    self._look_under(name, value)
            if closure := slots.get("__closure__"):
                for name, cell in zip(code.co_freevars, closure.node.parts, strict=False):
                    for value in cell.node.arguments_of("_make_cell"):
                        self._look_under(name, value)

    def _look_under(self, name: str, use: Use, depth: int = _DEEPEST, *, is_among_others: bool = False) -> None:
        """Note the secrets in an object that is stored under `name`.

        With `is_among_others`, it lies beside harmless values, as a password does beside a user's name. Then only text
        that looks random counts.
        """
        node = use.node
        if node.kind not in _STRINGS and not self._in_data and naming_of(name) is not Naming.SECRET:
            self._look_at_members(name, node, depth - 1)
        if not depth or naming_of(name) is Naming.OTHER:
            return
        if node.kind in _STRINGS:
            text = _as_text(node)
            is_candidate = len(text) <= _LONGEST_SECRET and (not is_among_others or looks_random(text))
            if is_candidate and is_secret(name, text, in_data=self._in_data):
                self._named[use] = name
                if not self._in_data or naming_of(name) is Naming.SECRET:
                    self._secrets.add(name, text)
        elif node.kind == "sequence":
            for part in node.parts:
                self._look_under(name, part, depth - 1, is_among_others=is_among_others)
        elif naming_of(name) is Naming.SECRET or node.state:
            for key, value in [*node.pairs, *(node.state.node.pairs if node.state else ())]:
                if key.node.value in _VALUE_ATTRIBUTES:
                    self._look_under(name, value, depth - 1, is_among_others=is_among_others)
                elif naming_of(name) is Naming.SECRET:
                    self._look_under(name, value, depth - 1, is_among_others=True)

    def _look_at_members(self, group: str, node: PickleNode, depth: int) -> None:
        """Note the secrets in a group of tokens or keys, such as `tokens={"hub": ...}`."""
        if depth <= 0 or member_name(group, "any") is None:
            return
        pairs = node.pairs or (node.state.node.pairs if node.state else [])
        members = [(_as_name(key.node), value) for key, value in pairs if key.node.kind == "text"]
        members += [("", part) for part in node.parts if node.kind == "sequence"]
        members = [(key, value) for key, value in members if key in _VALUE_ATTRIBUTES] or members
        if len(members) > LARGEST_GROUP:
            return
        for key, value in members:
            if key in _VALUE_ATTRIBUTES:
                self._look_at_members(group, value.node, depth - 1)
            elif name := member_name(group, key):
                self._look_under(name, value, depth, is_among_others=naming_of(name) is not Naming.SECRET)

    def _learn(self, node: PickleNode) -> None:
        if node.kind == "text" and not self._in_data and node not in self._lines:
            self._secrets.learn_shapes(node.value)
            self._secrets.learn_names(node.value, is_code=False)
        elif node.kind == "bytes" and node not in self._codes:
            with suppress(ValueError, LookupError, zlib.error):  # then they are only bytes
                data = zlib.decompress(node.value) if node in self._variables else node.value
                if data.startswith(_PICKLE_STARTS) and data.endswith(pickle.STOP):
                    self._inner[node] = _Pickle(data, self._secrets, self._variables.get(node, "inner"))

    def rewritten(self) -> bytes:
        """Return the pickle with a placeholder for each secret."""
        secrets = self._secrets.within(self._data)
        named: dict[PickleNode, list[Use]] = {}
        for use in self._named:
            named.setdefault(use.node, []).append(use)
        edits = []
        for node in self._contents.nodes:
            if node.kind not in (*_STRINGS, "bytearray") or node in self._globals:
                continue
            uses = named.get(node, [])
            if len(uses) == node.uses:
                edits.append(_Edit(node.start, node.end, self._in_place_of(uses[0])))
            elif (instruction := self._scrub(node, secrets)) is not None:
                edits.append(_Edit(node.start, node.end, instruction))
            else:  # the object is shared with an innocent place, as the word "train" may be
                edits += [_Edit(use.end, use.end, pickle.POP + self._in_place_of(use)) for use in uses]
        if not edits:
            return self._data
        pieces = []
        done = 0
        # Frames are optional, and the edits would make their lengths wrong.
        edits += [_Edit(start, end, b"") for start, end in self._contents.frames]
        for start, end, instruction in sorted(edits):
            pieces += [self._data[done:start], instruction]
            done = end
        return b"".join([*pieces, self._data[done:]])

    def _in_place_of(self, use: Use) -> bytes:
        text = placeholder(self._named[use])
        return _as_withheld(text if use.node.kind == "text" else text.encode())

    def _scrub(self, node: PickleNode, secrets: Secrets) -> bytes | None:
        """Return the instructions that replace a node, or None if it holds no secret."""
        new: Any
        write: Callable[[Any], bytes] = _as_withheld
        if node in self._inner:
            new = self._inner[node].rewritten()
            write = _as_instruction
            if new is self._inner[node]._data:
                return None
            new = zlib.compress(new, 1) if node in self._variables else new
        elif node in self._codes:
            code, lines = self._codes[node]
            changed = _scrub_code(code, lines, secrets)
            if changed == code:
                return None
            new = marshal.dumps(changed)
            write = _as_instruction
        elif node in self._lines:
            new = secrets.scrub(node.value, is_code=True)
            write = _as_instruction
        elif node.kind == "bytearray":
            new = bytearray(secrets.scrub_bytes(bytes(node.value)))
            write = _as_instruction
        elif node.kind == "bytes":
            new = secrets.scrub_bytes(node.value)
        elif node not in self._keys and (name := secrets.name_of(node.value)):
            new = placeholder(name)
        else:
            new = secrets.scrub(node.value, in_data=self._in_data or node in self._keys)
        return None if new == node.value else write(new)


def _is_a_word(text: str) -> bool:
    return text.isidentifier() and not looks_random(text)


def _scrub_code(code: CodeType, lines: list[str], secrets: Secrets) -> CodeType:
    """Return code without secrets in its constants. A short secret is known only by its name in the source."""
    last = max((line for _, _, line in code.co_lines() if line), default=0)
    source = "".join(lines[code.co_firstlineno - 1 : last])
    literals = {source[start:end]: name for start, end, name in by_name(source, is_code=True)}

    def scrub(constant: Any) -> Any:
        if type(constant) is str:
            name = literals.get(constant) or secrets.name_of(constant)
            return placeholder(name) if name else secrets.scrub(constant)
        if type(constant) is bytes:
            name = literals.get(constant.decode("latin-1"))
            return placeholder(name).encode() if name else secrets.scrub_bytes(constant)
        if type(constant) in (tuple, frozenset):
            return type(constant)(map(scrub, constant))
        return _scrub_code(constant, lines, secrets) if type(constant) is CodeType else constant

    return code.replace(co_consts=scrub(code.co_consts))


def _as_text(node: PickleNode) -> str:
    return str(node.value if node.kind == "text" else node.value.decode("latin-1"))


def _as_name(key: PickleNode) -> str:
    """Return the name in a dict's key. A module's changed attributes are keyed by a prefix and a name."""
    if key.kind == "sequence" and key.parts:
        key = key.parts[-1].node
    return _as_text(key) if key.kind in _STRINGS else ""


def _as_instruction(value: str | bytes | bytearray) -> bytes:
    if isinstance(value, str):
        opcode = pickle.BINUNICODE8
        data = value.encode(errors="surrogatepass")
    else:
        opcode = pickle.BINBYTES8 if isinstance(value, bytes) else pickle.BYTEARRAY8
        data = bytes(value)
    return opcode + struct.pack("<Q", len(data)) + data


def _as_withheld(value: str | bytes) -> bytes:
    return _PUSH_REVIVE + _as_instruction(value) + pickle.TUPLE1 + pickle.REDUCE
