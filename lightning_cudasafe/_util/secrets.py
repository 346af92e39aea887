"""Keep secrets out of bundles and reports, which people pass around. Standard library only.

A value that has been recognised in one place is withheld wherever else it turns up.
"""

import copy
import os
import re
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from .secret_rules import ENVIRONMENT, MARK, Span, by_name, by_shape, is_secret, looks_random, placeholder

T = TypeVar("T")

_SHORTEST = 6  # characters; a shorter secret could be anything, so it is withheld only under its own name
_SHORTEST_PHRASE = 12
_MOST_VALUES = 1000
_MOST_BY_SHAPE = 200  # a dataset may have a signature for each record, and its shape finds each of those anyway
_PATH_FIELDS = {"bundle", "command", "file", "resume", "working_directory", "import_path"}  # these stay as they are
_SMALL = 2**14  # bytes; shorter data is always searched as text
_SAMPLE = 64  # bytes at the start of longer data, which show whether it is text
_WIDE = "utf-32-le"  # how NumPy stores strings


def is_withheld(value: object) -> bool:
    """Whether this is a string or bytes from a bundle in which a secret has been replaced."""
    if isinstance(value, bytes):
        return bytes.__contains__(value, MARK.encode())
    return isinstance(value, str) and str.__contains__(value, MARK)


class Secrets:
    """The values that are known to be secret, each with the name that it was found under."""

    def __init__(self) -> None:
        self._anywhere: dict[str, str] = {}
        self._words: dict[str, str] = {}  # these could be part of an innocent string, so only an equal one counts
        self._ordinary: set[str] = set()
        for name, value in dict(os.environ).items():
            if is_secret(name, value):
                self.add(name, value)
            self.learn_shapes(value)
            self.learn_names(value, is_code=False)
        self._words.clear()  # the program may never have read these variables, and plain words turn up anywhere

    def add(self, name: str, value: str) -> None:
        if len(value) < _SHORTEST or len(self._anywhere) + len(self._words) >= _MOST_VALUES:
            return
        if value in self._ordinary and not looks_random(value):
            return
        is_word = len(value) < _SHORTEST_PHRASE and (value.isalpha() or value.isdigit())
        (self._words if is_word else self._anywhere).setdefault(value, name)
        if "\n" in value:  # source text is saved line by line
            for line in map(str.strip, value.splitlines()):
                if looks_random(line):
                    self.add(name, line)

    def learn_shapes(self, text: str) -> None:
        if len(self._anywhere) >= _MOST_BY_SHAPE:
            return
        for start, end, name in by_shape(text):
            value = text[start:end]
            if name == "login":
                value = value.partition(":")[2] or value  # only the password, if there is one
            if name != ENVIRONMENT:  # most of its values are harmless anywhere else
                self.add(name, value)

    def learn_names(self, text: str, *, is_code: bool) -> None:
        for start, end, name in by_name(text, is_code=is_code):
            self.add(name, text[start:end])

    def forget_ordinary(self, names: set[str]) -> None:
        """Stop withholding the program's own names, unless they look random.

        A program that has a key or a class called "resnet50" uses that word for more than a password.
        """
        self._ordinary |= names
        for known in (self._anywhere, self._words):
            for value in names.intersection(known):
                if not looks_random(value):
                    del known[value]

    def within(self, data: bytes) -> "Secrets":
        """Return a copy with only the secrets that occur in `data`, so that searching its many strings is quick."""
        narrowed = copy.copy(self)
        narrowed._anywhere = {
            value: name for value, name in self._anywhere.items() if any(form in data for form in _as_bytes(value))
        }
        return narrowed

    def name_of(self, value: str) -> str | None:
        return self._anywhere.get(value) or self._words.get(value)

    def scrub(self, text: str, *, is_code: bool = False, in_data: bool = False) -> str:
        """Return the text with a placeholder for each secret.

        `in_data` says that it is from a record. That may be prose or code, so a name in it proves nothing.
        """
        spans = [*by_shape(text), *self._by_value(text)]
        if is_code:
            spans += self._quoted_words(text)
        if not in_data:
            spans += by_name(text, is_code=is_code)
        pieces = []
        done = 0
        for start, end, name in sorted(spans, key=lambda span: (span.start, -span.end)):
            if start >= done:
                pieces += [text[done:start], placeholder(name)]
            done = max(done, end)
        return "".join([*pieces, text[done:]]) if spans else text

    def scrub_bytes(self, data: bytes) -> bytes:
        """Overwrite each secret with asterisks. The bytes may be an array's, so their length must stay the same."""
        found = list(self._anywhere)
        could_be_text = len(data) < _SMALL or data[:_SAMPLE].isascii()  # searching an image for shapes is slow
        if could_be_text:
            text = data.decode(_WIDE, "replace") if "://".encode(_WIDE) in data else data.decode("latin-1")
            found += [text[start:end] for start, end, _ in by_shape(text)]
        for value in sorted(set(found), key=len, reverse=True):
            narrow, wide = _as_bytes(value)
            data = data.replace(narrow, b"*" * len(narrow)).replace(wide, ("*" * len(value)).encode(_WIDE))
        return data

    def scrub_fields(self, value: T) -> T:
        """Return a copy of a manifest, a report or another dataclass of plain data, without its secrets.

        Its paths stay as they are, because they must still lead to the files.
        """
        return self._scrub_part("", value)

    def _scrub_part(self, name: str, part: Any) -> Any:
        if isinstance(part, str):
            text = str.__str__(part)
            if is_secret(name, text, in_data=True):
                return placeholder(name)
            return self.scrub(text, is_code=name == "code")
        if type(part) in (list, tuple):
            return type(part)(self._scrub_part("", each) for each in part)
        if type(part) is dict:
            return {self._scrub_part("", key): self._scrub_part(str(key), each) for key, each in part.items()}
        if is_dataclass(part) and not isinstance(part, type):
            names = [field.name for field in fields(part) if field.name not in _PATH_FIELDS]
            # A report's `token` is a tokenizer's, so the names of our own fields say nothing.
            scrubbed = {each: self._scrub_part("code" if each == "code" else "", getattr(part, each)) for each in names}
            return replace(part, **scrubbed)
        return part

    def _by_value(self, text: str) -> list[Span]:
        return [
            Span(*match.span(), name)
            for value, name in self._anywhere.items()
            if value in text
            for match in re.finditer(_pattern_of(value), text)
        ]

    def _quoted_words(self, code: str) -> list[Span]:
        return [
            Span(*match.span(), name)
            for word, name in self._words.items()
            if word in code
            for match in re.finditer(f"""(?<=["']){word}(?=["'])""", code)
        ]


def _pattern_of(value: str) -> str:
    """Return a regex for a secret. A short one such as "layer1" does not match inside a longer word."""
    is_unmistakable = len(value) >= _SHORTEST_PHRASE or looks_random(value)
    return re.escape(value) if is_unmistakable else rf"(?<!\w){re.escape(value)}(?!\w)"


def _as_bytes(value: str) -> tuple[bytes, bytes]:
    return value.encode(errors="surrogatepass"), value.encode(_WIDE, "surrogatepass")


_latest: list[Secrets] = []


def known() -> Secrets:
    """Return the secrets of the latest crash.

    Its files are written in stages, and each must lack the secrets that the others have shown.
    """
    return _latest[0] if _latest else start_over()


def start_over() -> Secrets:
    """Forget the secrets of earlier crashes, and return a new set. It is called at each crash."""
    _latest[:] = [Secrets()]
    return _latest[0]
