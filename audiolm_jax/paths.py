"""Paths as users type them, and the folders of shipped files."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator

from audiolm_jax.errors import UserError


def local_path(typed: str | os.PathLike[str]) -> Path:
    """Expands ~, which shells leave alone after `=`. Path would turn gs://a into a local folder "gs:"."""
    text = os.fspath(typed) if isinstance(typed, os.PathLike) else str(typed)
    if not text or re.match(r"\w+://", text):
        raise UserError(f"{text!r} is not a local path. Copy the files to a disk, or mount the bucket.")
    return Path(text).expanduser()


LocalPath = Annotated[Path, BeforeValidator(local_path)]


def shipped(name: Literal["gin", "data"]) -> Path:
    """A folder of shipped files: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "shipped"
    return (installed if installed.is_dir() else package.parent) / name
