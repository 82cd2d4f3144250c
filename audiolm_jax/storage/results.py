"""The result of one evaluation: a table, with all that is needed to judge its numbers."""

import dataclasses
import re
from typing import Annotated, ClassVar

from pydantic import Field

from audiolm_jax.paths import Location
from audiolm_jax.storage import documents, tensors

_EXAMPLES = "examples"


@dataclasses.dataclass(frozen=True)
class Score:
    value: float
    interval: tuple[float, float] | None = None  # 95%. None for an exact value, or from a single unit
    count: int | None = None  # of independent units
    unit: str = ""
    method: str = "exact"  # of the interval


Cell = Score | str  # or the reason why there is none


@dataclasses.dataclass(frozen=True)
class Row:
    label: str
    cells: dict[str, Cell]  # by column. One that does not apply to the row is absent


@dataclasses.dataclass(frozen=True)
class Example:
    """One to listen to. Its audio is in `example_path`."""

    clip: str
    row: str
    text: str
    sound: tensors.Fingerprint


@dataclasses.dataclass(frozen=True)
class Result:
    FORMAT: ClassVar[str] = "result"
    VERSION: ClassVar[int] = 1

    table: Annotated[str, Field(pattern=r"^[a-z_]+$")]
    title: str
    columns: dict[str, str]  # key: label
    rows: dict[str, Row]
    protocol: str
    data: str
    checkpoints: dict[str, str]  # for each stage and tokenizer
    tools: dict[str, str]  # name: version
    departures: list[str]  # from the paper
    unscored: dict[str, str]  # clip: reason
    examples: list[Example]


def example_path(folder: Location, table: str, example: Example) -> Location:
    return folder / _EXAMPLES / f"{table}_{example.sound}.flac"


def write(folder: Location, result: Result) -> None:
    """Its examples must be there. An earlier result keeps its own until it is replaced."""
    documents.write(folder / f"{result.table}.json", result)
    kept = {example_path(folder, result.table, example) for example in result.examples}
    for path in set((folder / _EXAMPLES).glob(f"{result.table}_{'[0-9a-f]' * 16}.flac")) - kept:
        path.unlink()


def is_result(path: Location) -> bool:
    """By its start alone, so that any other file is passed over, however large or damaged."""
    with path.open("rb") as file:
        return re.match(rb'\s*{\s*"format":\s*"result"', file.read(64)) is not None


def found_in(folder: Location) -> list[Result]:
    return [documents.read(path, Result) for path in sorted(folder.glob("[!.]*.json")) if is_result(path)]
