"""Libri-Light's `.item` files: the phones that ABX compares, each with its neighbours and its speaker."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from audiolm_jax import text_files
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location

_HEADER = "#file onset offset #phone prev-phone next-phone speaker"
_LONGEST_SECONDS = 20
_WHERE = "Libri-Light's are in https://dl.fbaipublicfiles.com/librilight/data/ABX_data.tgz."


class Item(NamedTuple):
    file: str  # its name, with no folder or suffix
    onset: float
    offset: float
    phone: str
    previous: str
    next: str
    speaker: str

    def frames(self, rate: float) -> slice:
        """In floats, like Libri-Light's tool, so that a boundary falls on the same side."""
        return slice(max(0, math.ceil(rate * self.onset - 0.5)), max(0, math.floor(rate * self.offset - 0.5)))


def _fields(line: str) -> list[str]:
    """Between spaces or, as a spreadsheet saves them, between commas or semicolons."""
    spaced = line.split()
    fields = spaced if len(spaced) >= len(Item._fields) else re.findall(r"[^\s,;]+", line)
    return [field.strip('"') for field in fields]


def _item(fields: list[str]) -> Item | None:
    try:
        file, onset, offset, phone, previous, following, speaker = fields
        return Item(file, float(onset), float(offset), phone, previous, following, speaker)
    except ValueError:
        return None


def read_items(path: Location) -> list[Item]:
    if not path.exists() or path.is_dir():
        raise UserError(f"There is no item file {path}. {_WHERE}")
    lines = list(map(_fields, text_files.read(path).splitlines()))
    headers = (at for at, x in enumerate(lines) if [name.lower() for name in x[1:3]] == ["onset", "offset"])
    first = next(headers, -1) + 1  # what stands above a header is a title
    first *= not any(map(_item, lines[:first]))
    items: list[Item] = []
    for number, fields in enumerate(lines[first:], start=first + 1):
        if item := _item(fields):
            if not 0 <= item.offset - item.onset <= _LONGEST_SECONDS:
                raise UserError(
                    f"Line {number} of {path} does not last from 0 to {_LONGEST_SECONDS} seconds."
                )
            items.append(item)
        elif fields and (first or items or any(field[:1].isdigit() for field in fields[1:3])):
            raise UserError(f"Line {number} of {path} is not of the form: {_HEADER}")
    if not items:
        raise UserError(f"{path} has no lines of the form: {_HEADER}")
    return items


def as_text(items: Iterable[Item]) -> str:
    return "".join(f"{line}\n" for line in [_HEADER, *(" ".join(map(str, item)) for item in items)])
