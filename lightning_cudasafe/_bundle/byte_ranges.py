"""A record's bytes where they lie in a ring buffer, and files made of parts of such. Standard library only."""

import json
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from .manifest import STRUCTURE

_CHUNK = 16 * 2**20
_LARGEST_FLOATS = 2**16  # bytes of one tensor in an outline; those with more are weights, or an optimizer's state
_LARGEST_OTHER = 2**22  # a table of integers is more likely to decide a fault
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class ByteRange:
    """A safetensors file that can be read again, in any part."""

    pread: Callable[[int, int], bytes]  # takes a size and an offset
    offset: int
    length: int

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, self.length, _CHUNK):
            yield self.pread(min(_CHUNK, self.length - start), self.offset + start)


def encode_header(entries: object) -> bytes:
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 16 + 8)
    return _LENGTH.pack(len(text)) + text


def is_small(nbytes: int, *, is_floating: bool) -> bool:
    return nbytes <= (_LARGEST_FLOATS if is_floating else _LARGEST_OTHER)


def parts_of(file: ByteRange) -> list[tuple[str, dict[str, Any], ByteRange]]:
    """Each tensor's name, its entry in the header, and its bytes."""
    (size,) = _LENGTH.unpack(file.pread(_LENGTH.size, file.offset))
    parts = []
    for name, entry in json.loads(file.pread(size, file.offset + _LENGTH.size)).items():
        start, stop = entry["data_offsets"]
        parts.append(
            (name, entry, replace(file, offset=file.offset + _LENGTH.size + size + start, length=stop - start))
        )
    return parts


def outline(snapshot: ByteRange) -> ByteRange:
    """Its file without the large tensors."""
    parts = parts_of(snapshot)
    return _file_of([p for p in parts if p[0] == STRUCTURE or is_small(p[2].length, is_floating="F" in p[1]["dtype"])])


def structure_of(file: ByteRange) -> bytes:
    return b"".join(next(data for name, _, data in parts_of(file) if name == STRUCTURE))


def rewritten(file: ByteRange, structure: bytes, rename: Callable[[str], str]) -> ByteRange:
    """The file with another pickle, and other names for its tensors."""
    tensors = [(rename(name), entry, data) for name, entry, data in parts_of(file) if name != STRUCTURE]
    return _file_of([*tensors, (STRUCTURE, {"dtype": "U8", "shape": [len(structure)]}, _byte_range_of(structure))])


def joined(own: ByteRange, lenders: list[ByteRange], names: list[str]) -> ByteRange:
    """`own` with more tensors, each from the first lender that has it."""
    lent = {part[0]: part for lender in reversed(lenders) for part in parts_of(lender)}
    parts = [*(lent[name] for name in names), *parts_of(own)]
    return _file_of(sorted(parts, key=lambda part: -int(part[1]["dtype"].lstrip("BFIOLU") or 8)))  # keeps them aligned


def _byte_range_of(data: bytes) -> ByteRange:
    return ByteRange(lambda size, offset: data[offset : offset + size], 0, len(data))


def _file_of(parts: list[tuple[str, dict[str, Any], ByteRange]]) -> ByteRange:
    ends = list(accumulate((data.length for _, _, data in parts), initial=0))
    header = encode_header(
        {name: entry | {"data_offsets": ends[at : at + 2]} for at, (name, entry, _) in enumerate(parts)}
    )
    pieces = [_byte_range_of(header), *(part[2] for part in parts)]
    starts = [0, *(len(header) + end for end in ends)]

    def pread(size: int, offset: int) -> bytes:
        chunks = []
        for at in range(bisect_right(starts, offset) - 1, bisect_left(starts, offset + size)):
            skipped = max(offset - starts[at], 0)
            count = min(offset + size, starts[at + 1]) - starts[at] - skipped
            chunks.append(pieces[at].pread(count, pieces[at].offset + skipped))
        return b"".join(chunks)

    return ByteRange(pread, 0, starts[-1])
