"""Models in the Hugging Face layout, by hub name or folder: config.json beside model.safetensors."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np

from audiolm_jax import atomic, limits
from audiolm_jax.errors import UserError
from audiolm_jax.paths import AnyPath, Location, in_bucket, location, resolved
from audiolm_jax.storage import documents, tensors

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def hub_file(name: str, filename: str) -> Path:
    """A file from the hub. One that was downloaded before is used with no network."""
    cached = huggingface_hub.try_to_load_from_cache(name, filename)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(name, filename))
    except (OSError, ValueError) as error:
        raise UserError(
            f"{name} is no folder, and its {filename} could not be fetched from the Hugging Face hub "
            f"({str(error).strip().splitlines()[0]}). Check the name and the connection."
        ) from error


def is_folder(name: str) -> bool:
    """Whether a tokenizer's stored name is a place, and not a name on the hub."""
    return location(name).is_absolute()


def write(folder: Location, config: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    tensors.write(folder / WEIGHTS, weights)
    atomic.write_text(folder / CONFIG, json.dumps(config, indent=1))


class Pretrained:
    """Reads weights on demand and notes which, so that a fingerprint or a copy covers just those."""

    def __init__(self, name: AnyPath) -> None:
        self._is_folder = in_bucket(name) or location(name).is_dir()
        self.name = str(resolved(location(name)) if self._is_folder else name)
        if not self._is_folder and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.name):
            raise UserError(f"{name} is neither a folder nor a hub name such as kyutai/mimi.")
        self.config: dict[str, Any] = self.json(CONFIG)
        if not isinstance(self.config, dict):
            raise UserError(f"The {CONFIG} of {self.name} is no JSON object.")
        self._weights: Any = None
        self._digests: dict[str, str] = {}
        self._settings: dict[str, Any] = {}

    def _file(self, filename: str) -> Location:
        path = location(self.name) / filename if self._is_folder else hub_file(self.name, filename)
        if not path.exists():
            raise UserError(f"{self.name} holds no pretrained model: it has no {filename}.")
        return path

    def json(self, filename: str) -> dict[str, Any]:
        return documents.read_json(self._file(filename))

    def optional_json(self, filename: str) -> dict[str, Any]:
        """A folder may lack it. On the hub, a failed download must not pass for that."""
        return (
            {} if self._is_folder and not (location(self.name) / filename).exists() else self.json(filename)
        )

    def document[D: documents.Document](self, kind: type[D]) -> D:
        """The config of a tokenizer that this project trained."""
        return documents.from_json(kind, self.config, self._file(CONFIG))

    def setting(self, key: str, default: Any = None, most: int = limits.SETTING) -> Any:
        """A value of the config that shapes the output, and so the fingerprint."""
        value = self._settings[key] = self.config.get(key, default)
        if value is None:
            raise UserError(f"The {CONFIG} of {self.name} lacks {key}.")
        for number in value if isinstance(value, list) else [value]:
            if isinstance(number, int | float):
                limits.require_within(f"In {self.name}, {key}", number, (0, most), "Use another copy.")
        return value

    def require(self, **supported: Any) -> None:
        """Refuses a variant of the architecture that the port would compute wrongly."""
        for key, value in supported.items():
            if self.config.get(key, value) != value:
                raise UserError(f"{self.name} has {key}={self.config[key]!r}; only {value!r} is supported.")

    def has(self, name: str) -> bool:
        self._weights = self._weights or tensors.open_file(self._file(WEIGHTS))
        return name in set(self._weights.keys())

    def tensor(self, name: str) -> np.ndarray:
        if not self.has(name):
            raise UserError(f"The weights of {self.name} lack {name}.")
        array = self._weights.get_tensor(name)
        self._digests[name] = tensors.digest(array)
        return array.astype(np.float32, copy=False)

    @property
    def fingerprint(self) -> str:
        return tensors.fingerprint(self._settings, self._digests)

    def save(self, folder: Path, **config_changes: Any) -> None:
        """Copies the config and the weights that were read."""
        write(folder, self.config | config_changes, {x: self._weights.get_tensor(x) for x in self._digests})
