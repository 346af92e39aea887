"""Read safetensors files where they lie in a ring buffer, and compose new ones from them. Standard library only."""

import json
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, NotRequired, TypedDict

from .manifest import STRUCTURE

_CHUNK = 16 * 2**20
_LARGEST_FLOATS = 2**16  # bytes of one tensor in an outline; those with more are weights, or an optimizer's state
_LARGEST_OTHER = 2**22  # a table of integers is more likely to decide a fault
_LENGTH = struct.Struct("<Q")  # of the header, at the start of a file


@dataclass(frozen=True)
class ByteRange:
    """Bytes that are read only when they are needed: a safetensors file, or a part of one."""

    pread: Callable[[int, int], bytes]  # takes a size and an offset
    offset: int
    length: int

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, self.length, _CHUNK):
            yield self.pread(min(_CHUNK, self.length - start), self.offset + start)


class HeaderEntry(TypedDict):
    """What the header of a safetensors file says of one tensor."""

    dtype: str
    shape: list[int]
    data_offsets: NotRequired[list[int]]


class FilePart(NamedTuple):
    """One tensor of a safetensors file."""

    name: str
    entry: HeaderEntry
    data: ByteRange


def encode_header(entries: object) -> bytes:
    """Return a safetensors header, padded so that the data after it is aligned to 16 bytes."""
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 16 + 8)
    return _LENGTH.pack(len(text)) + text


def is_small(nbytes: int, *, is_floating: bool) -> bool:
    """Return whether a tensor is small enough to be kept in an outline."""
    return nbytes <= (_LARGEST_FLOATS if is_floating else _LARGEST_OTHER)


def parts_of(file: ByteRange) -> list[FilePart]:
    (header_size,) = _LENGTH.unpack(file.pread(_LENGTH.size, file.offset))
    header_start = file.offset + _LENGTH.size
    parts = []
    for name, entry in json.loads(file.pread(header_size, header_start)).items():
        start, stop = entry["data_offsets"]
        data = replace(file, offset=header_start + header_size + start, length=stop - start)
        parts.append(FilePart(name, entry, data))
    return parts


def outline(snapshot: ByteRange) -> ByteRange:
    """Return a snapshot's outline, which is its file without the large tensors."""

    def is_kept(part: FilePart) -> bool:
        return part.name == STRUCTURE or is_small(part.data.length, is_floating="F" in part.entry["dtype"])

    return _file_of(list(filter(is_kept, parts_of(snapshot))))


def structure_of(file: ByteRange) -> bytes:
    """Return the pickle that a file holds."""
    return b"".join(next(part.data for part in parts_of(file) if part.name == STRUCTURE))


def rewritten(file: ByteRange, structure: bytes, rename: Callable[[str], str]) -> ByteRange:
    """Return the file with another pickle, and with its tensors renamed."""
    tensors = [part._replace(name=rename(part.name)) for part in parts_of(file) if part.name != STRUCTURE]
    pickled = FilePart(STRUCTURE, {"dtype": "U8", "shape": [len(structure)]}, _byte_range_of(structure))
    return _file_of([*tensors, pickled])


def joined(own: ByteRange, sources: list[ByteRange], names: list[str]) -> ByteRange:
    """Return `own` with the tensors in `names` added, each from the first of `sources` that has it."""
    by_name = {part.name: part for source in reversed(sources) for part in parts_of(source)}
    parts = [*(by_name[name] for name in names), *parts_of(own)]
    return _file_of(sorted(parts, key=_element_bits, reverse=True))  # widest first keeps them aligned


def _element_bits(part: FilePart) -> int:
    return int(part.entry["dtype"].lstrip("BFIOLU") or 8)  # "BOOL" has no number


def _byte_range_of(data: bytes) -> ByteRange:
    return ByteRange(lambda size, offset: data[offset : offset + size], 0, len(data))


def _file_of(parts: list[FilePart]) -> ByteRange:
    """Return a safetensors file of these tensors, which reads their bytes from where they are."""
    ends = list(accumulate((part.data.length for part in parts), initial=0))
    header = encode_header(
        {part.name: part.entry | {"data_offsets": ends[at : at + 2]} for at, part in enumerate(parts)}
    )
    pieces = [_byte_range_of(header), *(part.data for part in parts)]
    starts = [0, *(len(header) + end for end in ends)]

    def pread(size: int, offset: int) -> bytes:
        chunks = []
        for at in range(bisect_right(starts, offset) - 1, bisect_left(starts, offset + size)):
            skipped = max(offset - starts[at], 0)
            count = min(offset + size, starts[at + 1]) - starts[at] - skipped
            chunks.append(pieces[at].pread(count, pieces[at].offset + skipped))
        return b"".join(chunks)

    return ByteRange(pread, 0, starts[-1])
