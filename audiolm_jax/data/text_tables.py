"""Tables as people save them: CSV, TSV or JSON lines. Column names come back in lower case."""

import csv
import io
import json
from collections.abc import Sequence
from typing import Any

from audiolm_jax import text_files
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location

Row = dict[str, str]


def _row(fields: dict[str, Any]) -> Row:
    """Without its empty cells."""
    cells = {name.strip().lower(): str(value).strip() for name, value in fields.items() if value is not None}
    return {name: cell for name, cell in cells.items() if cell}


def _table(text: str, path: Location, keys: Sequence[str]) -> list[Row]:
    """The header is the first row that names one of `keys`, under whichever separator gives one."""
    for separator in ",\t;|":
        # Between tabs or bars, a transcript may open with a quote that nothing closes.
        quoting = csv.QUOTE_NONE if separator in "\t|" and '""' not in text else csv.QUOTE_MINIMAL
        lines = csv.reader(io.StringIO(text, newline=""), delimiter=separator, quoting=quoting)  # type: ignore[arg-type]
        for header in lines:
            names = [name.strip().lower() for name in header if name.strip()]
            if set(names) & set(keys):
                if twice := [name for name in names if names.count(name) > 1]:
                    raise UserError(f"{path} has two columns named {twice[0]}. Rename one.")
                rows = list(lines)
                if long := [cells for cells in rows if any(cells[len(header) :])]:
                    raise UserError(
                        f"In {path}, the row {long[0]} has more cells than the header. Quote its text."
                    )
                return [_row(dict(zip(header, cells, strict=False))) for cells in rows]
    raise UserError(f"{path} has no header with one of the columns {', '.join(keys)}.")


def read_rows(path: Location, keys: Sequence[str]) -> list[Row]:
    """Empty rows come back as empty."""
    text = text_files.read(path)
    try:
        if path.suffix.lower() == ".jsonl":
            return [_row(json.loads(line)) for line in text.split("\n") if line.strip()]
        return _table(text, path, keys)
    except (json.JSONDecodeError, AttributeError, RecursionError, csv.Error) as error:
        raise UserError(f"Cannot read {path} as a table, with one row or object a line: {error}.") from error
