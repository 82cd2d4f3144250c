"""The recordings that a table lists: CSV, TSV or JSON lines, MAESTRO's among them."""

import csv
import io
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from audiolm_jax import files
from audiolm_jax.data.recordings import AudioFile, Recording, role_of
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location, location

SUFFIXES = (".csv", ".tsv", ".jsonl")
_PATH = ("path", "audio", "audio_filename", "audio_filepath")
_SPEAKER, _TRANSCRIPT = ("speaker", "speaker_id"), ("transcript", "text")
_LOOKUPS = 32  # at once

Row = dict[str, str]


def _row(fields: dict[str, Any]) -> Row:
    """Without its empty cells."""
    cells = {name.strip().lower(): str(value).strip() for name, value in fields.items() if value is not None}
    return {name: cell for name, cell in cells.items() if cell}


def _table(text: str, path: Location) -> list[Row]:
    """The header is the first row that names a path column, under whichever separator gives one."""
    for separator in ",\t;":
        # In a TSV file, a transcript may open with a quote that nothing closes.
        quoting = csv.QUOTE_NONE if separator == "\t" and '""' not in text else csv.QUOTE_MINIMAL
        lines = csv.reader(io.StringIO(text, newline=""), delimiter=separator, quoting=quoting)  # type: ignore[arg-type]
        for header in lines:
            if {name.strip().lower() for name in header} & set(_PATH):
                rows = list(lines)
                if long := [cells for cells in rows if any(cells[len(header) :])]:
                    raise UserError(
                        f"In {path}, the row {long[0]} has more cells than the header. Quote its text."
                    )
                return [_row(dict(zip(header, cells, strict=False))) for cells in rows]
    raise UserError(f"{path} has no header with one of the columns {', '.join(_PATH)}.")


def _rows(path: Location) -> list[Row]:
    try:
        text = path.read_bytes().decode("utf-8-sig")
        if path.suffix.lower() == ".jsonl":
            return [_row(json.loads(line)) for line in text.split("\n") if line.strip()]
        return _table(text, path)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again as that.") from error
    except (json.JSONDecodeError, AttributeError, csv.Error) as error:
        raise UserError(
            f"Cannot read {path} as a manifest, with one row or object a line: {error}."
        ) from error


def _cell(row: Row, names: tuple[str, ...]) -> str | None:
    return next((row[name] for name in names if name in row), None)


def recordings(manifest: Location) -> list[Recording]:
    """A relative path starts at the manifest's folder."""
    rows: dict[str, Row] = {}
    for row in filter(None, _rows(manifest)):
        if not (source := _cell(row, _PATH)):
            raise UserError(f"In {manifest}, the row {row} has none of {', '.join(_PATH)}.")
        if rows.setdefault(source, row) != row or row.get("offset", "0").strip("0."):
            raise UserError(f"{manifest} lists parts of {source}. It must list whole files, each once.")
    paths = [path if path.is_absolute() else manifest.parent / path for path in map(location, rows)]
    with ThreadPoolExecutor(_LOOKUPS) as pool:
        sizes = pool.map(files.size, paths)
    listed: list[Recording] = []
    for (source, row), path, size in zip(rows.items(), paths, sizes, strict=True):
        split = row.get("split", "train").lower()
        speaker, transcript = _cell(row, _SPEAKER), _cell(row, _TRANSCRIPT)
        listed.append(AudioFile(source, size, speaker, split, role_of(split), path, transcript))
    return listed
