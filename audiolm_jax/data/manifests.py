"""The recordings that a table lists: CSV, TSV or JSON lines, MAESTRO's among them."""

from concurrent.futures import ThreadPoolExecutor

from audiolm_jax import files
from audiolm_jax.data.recordings import AudioFile, Recording, role_of
from audiolm_jax.data.text_tables import Row, read_rows
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location, location

SUFFIXES = (".csv", ".tsv", ".jsonl")
_PATH = ("path", "audio", "audio_filename", "audio_filepath")
_SPEAKER, _TRANSCRIPT = ("speaker", "speaker_id"), ("transcript", "text")
_LOOKUPS = 32  # at once


def _cell(row: Row, names: tuple[str, ...]) -> str | None:
    return next((row[name] for name in names if name in row), None)


def recordings(manifest: Location) -> list[Recording]:
    """A relative path starts at the manifest's folder."""
    rows: dict[str, Row] = {}
    for row in filter(None, read_rows(manifest, _PATH)):
        if not (source := (_cell(row, _PATH) or "").replace("\\", "/")):  # as Windows writes folders
            raise UserError(f"In {manifest}, the row {row} has none of {', '.join(_PATH)}.")
        if rows.setdefault(source, row) != row or row.get("offset", "0").strip("0.,"):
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
