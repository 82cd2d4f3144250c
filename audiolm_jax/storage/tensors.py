"""Named arrays: their files and their fingerprints."""

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import Field

from audiolm_jax import atomic, files
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location

Fingerprint = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]  # for one that goes into a file's name


def open_file(path: Location) -> Any:
    """A safetensors file whose arrays are read on demand."""
    try:
        return safetensors.safe_open(files.local_copy(path), "np", backend="pread")
    except (FileNotFoundError, safetensors.SafetensorError) as error:
        raise UserError(f"The weights in {path} are missing or damaged ({error}).") from error


def read(path: Location) -> dict[str, np.ndarray]:
    return open_file(path).get_tensors()


def write(path: Location, arrays: Mapping[str, Any]) -> None:
    with atomic.new_file(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors makes its files private, whatever the umask
        safetensors.numpy.save_file({name: np.asarray(x, order="C") for name, x in arrays.items()}, draft)
        draft.chmod(mode)


def digest(array: np.ndarray) -> str:
    array = np.ascontiguousarray(array)
    return f"{array.dtype}{list(array.shape)}{hashlib.sha256(array.view(np.uint8).data).hexdigest()}"


def fingerprint(*parts: Any) -> str:
    """A short name that changes with any value in `parts`: JSON's types, and arrays."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=digest).encode()).hexdigest()[:16]
