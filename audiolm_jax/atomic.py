"""Files and folders that appear whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from audiolm_jax.errors import UserError


def _draft_of(path: Path) -> Path:
    """A hidden neighbour with a fixed name, so that a rerun clears what a killed job left."""
    path = path.absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.partial")


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def require_vacant(folder: Path) -> None:
    """Refuses a path that holds anything but hidden files."""
    if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise UserError(f"{folder} already exists and is not an empty folder. Remove it or choose another.")


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields a draft that replaces `path` if the block succeeds."""
    draft = _draft_of(path)
    try:
        yield draft
        _flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields an empty draft that becomes `path` if the block succeeds."""
    require_vacant(path)
    draft = _draft_of(path)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            _flush(file)
        draft.replace(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with new_file(path) as draft:
        draft.write_text(text, encoding="utf-8")
