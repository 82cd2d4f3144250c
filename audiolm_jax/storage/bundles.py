"""A bundle: one folder that generates with nothing else. It holds only JSON, safetensors and a model card."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location
from audiolm_jax.storage import tensors
from audiolm_jax.storage.results import Score

MANIFEST, CARD = "bundle.json", "README.md"
SEMANTIC_TOKENIZER, CODEC = "semantic_tokenizer", "codec"
DETECTOR = "detector"  # with .json and .safetensors


@dataclasses.dataclass(frozen=True)
class Sampling:
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)]  # 0 takes the likeliest token
    top_k: Annotated[int, Field(ge=0, lt=2**31)] = 0  # 0 keeps all
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    spread: Annotated[float, Field(ge=0, le=1)] = 1.0  # of a code around the mean; 1 leaves it as drawn


@dataclasses.dataclass(frozen=True)
class BundledStage:
    model: dict[str, Any]  # a document in a format of its own
    step: int
    fingerprint: str  # of the weights
    sampling: Sampling
    departures: list[str]  # how its training differed from the paper's


@dataclasses.dataclass(frozen=True)
class BundleManifest:
    FORMAT: ClassVar[str] = "bundle"
    VERSION: ClassVar[int] = 1

    stages: dict[str, BundledStage]


@dataclasses.dataclass(frozen=True)
class BundledDetector:
    FORMAT: ClassVar[str] = "detector"
    VERSION: ClassVar[int] = 1

    model: dict[str, Any]  # a document in a format of its own
    fingerprint: str  # of the weights
    data: str  # what it was trained on
    accuracy: Score  # on the clips that were held out


def write_weights(root: Location, name: str, weights: Mapping[str, np.ndarray]) -> str:
    """Returns their fingerprint."""
    tensors.write(root / f"{name}.safetensors", weights)
    return tensors.fingerprint(weights)


def read_weights(root: Location, name: str, fingerprint: str) -> dict[str, np.ndarray]:
    path = root / f"{name}.safetensors"
    weights = tensors.read(path)
    if tensors.fingerprint(weights) != fingerprint:
        raise UserError(
            f"{path} does not hold the weights that were exported there. Export the bundle again."
        )
    return weights
