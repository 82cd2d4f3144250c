"""Files and folders that appear whole or not at all. Their drafts are always on a local disk."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from audiolm_jax import files
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location, in_bucket, resolved

_FILLING = ".audiolm.partial"  # lists what a folder is being filled with, which a rerun may clear


@contextlib.contextmanager
def _draft_of(path: Location) -> Iterator[Path]:
    """On a disk, a hidden neighbour with a fixed name, so that a rerun clears what a killed job left."""
    if in_bucket(path):
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, "draft")
    else:
        path = Path(path).absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path.with_name(f".{path.name}.partial")


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def half_filled(folder: Location) -> bool:
    return (folder / _FILLING).exists()


def _left_by_filling(folder: Location) -> list[str]:
    """Its manifest first. A marker can come with a copied folder, so only what lies inside counts."""
    listed = json.loads((folder / _FILLING).read_bytes()) if half_filled(folder) else []
    there = files.listing(folder) if listed else {}
    return [
        name
        for name in reversed(listed)
        if name in there and resolved(folder / name) == resolved(folder) / name
    ]


def require_vacant(folder: Location) -> None:
    """Refuses a path that holds anything but hidden files, and what an unfinished filling left."""
    if half_filled(folder):
        taken = bool(files.listing(folder).keys() - _left_by_filling(folder))
    else:
        taken = folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*")))
    if taken:
        raise UserError(f"{folder} already exists and is not an empty folder. Remove it or choose another.")


@contextlib.contextmanager
def new_file(path: Location) -> Iterator[Path]:
    """Yields a draft that replaces `path` if the block succeeds."""
    with _draft_of(path) as draft:
        try:
            yield draft
            if in_bucket(path):
                files.upload(draft, path)
            else:
                _flush(draft)
                draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _fill(folder: Location, draft: Path) -> None:
    """Where no rename will do: in a bucket, or in a folder that exists, and may be a mount or hold dot files.

    Readers open the manifest at its top first, so that goes last.
    """
    names = sorted(files.listing(draft), key=lambda name: name.endswith(".json") and "/" not in name)
    for name in _left_by_filling(folder):
        (folder / name).unlink()
    write_text(folder / _FILLING, json.dumps(names))
    for name in names:
        if in_bucket(folder):
            files.upload(draft / name, folder / name)
        else:
            with new_file(folder / name) as file:
                shutil.move(draft / name, file)
    (folder / _FILLING).unlink()


def _swap(folder: Path, draft: Path) -> None:
    """The old one stays whole until the new one is."""
    old = draft.with_suffix(".old")
    shutil.rmtree(old, ignore_errors=True)
    for file in filter(Path.is_file, draft.rglob("*")):
        _flush(file)
    if folder.exists():
        folder.rename(old)
    draft.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


@contextlib.contextmanager
def new_folder(path: Location, replace: bool = False) -> Iterator[Path]:
    """Yields an empty draft that becomes `path` if the block succeeds. Only a local one can be replaced."""
    if not replace:
        require_vacant(path)
    path = resolved(path)
    with _draft_of(path) as draft:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            yield draft
            if in_bucket(path) or (path.exists() and not replace):
                _fill(path, draft)
            else:
                _swap(Path(path), draft)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def write_bytes(path: Location, content: bytes) -> None:
    with new_file(path) as draft:
        draft.write_bytes(content)


def write_text(path: Location, text: str) -> None:
    write_bytes(path, text.encode())
