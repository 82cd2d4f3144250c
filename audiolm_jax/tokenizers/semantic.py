"""Semantic tokens: an encoder's features, averaged over a few frames, then clustered."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from jaxtyping import Int
from pydantic import Field

from audiolm_jax import limits
from audiolm_jax.audio import Wave
from audiolm_jax.errors import UserError
from audiolm_jax.paths import AnyPath, location, resolved
from audiolm_jax.runtime import ComputeType
from audiolm_jax.storage import documents, tensors
from audiolm_jax.tokenizers.interfaces import Encoder, Features, Tokenizer
from audiolm_jax.tokenizers.kmeans import KMeans
from audiolm_jax.tokenizers.registry import load_encoder

MANIFEST, _KMEANS, ENCODER = "semantic.json", "kmeans.safetensors", "encoder"


@dataclasses.dataclass(frozen=True)
class SemanticManifest:
    FORMAT: ClassVar[str] = "semantic-tokenizer"
    VERSION: ClassVar[int] = 1

    encoder: str  # its name, for the record: the weights lie beside the manifest
    layer: int
    pool: Annotated[int, Field(ge=1, le=limits.FRAME_RATES[1])]
    dtype: ComputeType
    fingerprint: str


def pooled_features(encoder: Encoder, pool: int, waves: Sequence[Wave]) -> list[Features]:
    """Features of waves of any length, each of which is cut into the fewest equal windows that fit."""
    hop = encoder.hop * pool

    def windows(wave: Wave) -> list[Wave]:
        frames = len(wave) // hop
        count = math.ceil(frames / (encoder.window_seconds * encoder.sample_rate // hop))
        edges = [index * frames // count * hop for index in range(count + 1)]
        return [wave[start:end] for start, end in itertools.pairwise(edges)]

    cut = [windows(wave) for wave in waves]
    features = iter(encoder.features_batch([window for parts in cut for window in parts]))
    joined = (np.concatenate([next(features) for _ in parts]) for parts in cut)
    return [frames.reshape(-1, pool, encoder.width).mean(1) for frames in joined]


class SemanticTokenizer(Tokenizer):
    def __init__(self, encoder: Encoder, layer: int, pool: int, dtype: ComputeType, kmeans: KMeans) -> None:
        self.encoder, self.kmeans = encoder, kmeans
        self.name, self.sample_rate, self.hop = encoder.name, encoder.sample_rate, encoder.hop * pool
        # The encoder standardises its input over each window, so the rule for windows shapes the tokens.
        windows = f"equal windows of up to {encoder.window_seconds} s"
        self.fingerprint = tensors.fingerprint(encoder.fingerprint, pool, windows, vars(kmeans))
        self.manifest = SemanticManifest(encoder.public_name, layer, pool, dtype, self.fingerprint)

    @property
    def public_name(self) -> str:
        return self.manifest.encoder

    @property
    def clusters(self) -> int:
        return len(self.kmeans.centroids)

    def standard_features(self, waves: Sequence[Wave]) -> list[Features]:
        """What the centroids stand for."""
        return list(map(self.kmeans.standardised, pooled_features(self.encoder, self.manifest.pool, waves)))

    def encode_batch(self, waves: Sequence[Wave]) -> list[Int[np.ndarray, "frames"]]:
        """samples // hop tokens for each wave, which must hold at least one."""
        return [self.kmeans.assign(x) for x in pooled_features(self.encoder, self.manifest.pool, waves)]

    def save(self, folder: Path) -> None:
        self.encoder.save(folder / ENCODER)
        tensors.write(folder / _KMEANS, vars(self.kmeans))
        documents.write(folder / MANIFEST, self.manifest)


def load_semantic(folder: AnyPath) -> SemanticTokenizer:
    folder = location(folder)
    manifest = documents.read(folder / MANIFEST, SemanticManifest)
    encoder = load_encoder(folder / ENCODER, manifest.layer, manifest.dtype)
    kmeans = KMeans(**tensors.read(folder / _KMEANS))
    tokenizer = SemanticTokenizer(encoder, manifest.layer, manifest.pool, manifest.dtype, kmeans)
    if tokenizer.fingerprint != manifest.fingerprint:
        raise UserError(
            f"The encoder, centroids and settings in {folder} are not the ones that were fitted together. "
            "Restore the folder, or run fit-semantic again."
        )
    tokenizer.name, tokenizer.manifest = str(resolved(folder)), manifest
    return tokenizer
