"""Keep state that is keyed by `id()` working, as Lightning's table of logged metrics is.

An integer in a pickle that is the address of one of its objects becomes that object's new address.
"""

import pickle
import re
from operator import is_not
from typing import Any

_ADDRESS = re.compile(rb"\x8a(?=([\x05-\x08])(.{5,8}))", re.DOTALL)  # pickle's opcode for an integer past 32 bits


def places_of_addresses(pickler: pickle.Pickler, structure: bytes) -> dict[int, int]:
    """Return each address that the pickle mentions, with its object's place in the pickler's memo."""
    numbers = {int.from_bytes(digits[: size[0]], "little") for size, digits in _ADDRESS.findall(structure)}
    memo = pickler.memo.copy() if numbers else {}
    return {number: memo[number][0] for number in numbers & memo.keys()}


def readdress(memo: dict[int, Any], places: dict[int, int]) -> None:
    """Replace the old addresses in unpickled objects with the new ones. `places` is from `places_of_addresses`."""
    moved = {old: id(memo[place]) for old, place in places.items()}

    def new(value: object) -> object:
        if type(value) is tuple:
            parts = tuple(map(new, value))
            return parts if any(map(is_not, parts, value)) else value
        return moved.get(value, value) if type(value) is int else value

    for each in memo.values():
        if type(each) in (list, set) and any(new(item) is not item for item in each):
            items = list(map(new, each))
            each.clear()
            if type(each) is list:
                each.extend(items)
            else:
                each.update(items)
        for table in (each, _attributes(each)):
            if not issubclass(type(table), dict):
                continue
            if any(new(key) is not key or new(part) is not part for key, part in dict.items(table)):
                pairs = [(new(key), new(part)) for key, part in table.items()]
                table.clear()
                for key, part in pairs:
                    table[key] = part


def _attributes(value: object) -> Any:
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else None
