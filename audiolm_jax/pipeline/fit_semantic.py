"""Fits the semantic tokenizer on a bounded sample of a corpus."""

import dataclasses
import logging
from fractions import Fraction
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from audiolm_jax import atomic, limits, runtime
from audiolm_jax.data import feature_sample
from audiolm_jax.data.corpus import Corpus
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location, resolved
from audiolm_jax.tokenizers import kmeans
from audiolm_jax.tokenizers.registry import load_encoder
from audiolm_jax.tokenizers.semantic import SemanticTokenizer

log = logging.getLogger(__name__)

_USUAL_RATE = 25


@dataclasses.dataclass(frozen=True)
class SemanticConfig:
    encoder: str = "facebook/w2v-bert-2.0"
    layer: NonNegativeInt = 15
    pool: PositiveInt | None = None  # encoder frames averaged into one token; None comes nearest to 25 Hz
    clusters: Annotated[PositiveInt, Field(le=limits.CODES)] = 1024
    max_frames: PositiveInt = feature_sample.DEFAULT_FRAMES
    dtype: runtime.ComputeType | None = None  # of the encoder; None is the machine's fastest
    seed: NonNegativeInt = 0

    def __post_init__(self) -> None:
        if self.max_frames < self.clusters:
            raise UserError(f"{self.clusters} clusters need at least as many frames, not {self.max_frames}.")

    def pool_at(self, encoder_rate: Fraction) -> int:
        return self.pool or max(1, round(encoder_rate / _USUAL_RATE))


def fit_semantic(corpus: Corpus, out: Location, config: SemanticConfig) -> SemanticTokenizer:
    atomic.require_vacant(out)
    dtype = config.dtype or runtime.fastest_compute_type()
    encoder = load_encoder(config.encoder, config.layer, dtype)
    pool = config.pool_at(encoder.exact_frame_rate)
    features = feature_sample.sample_features(corpus, encoder, pool, config.max_frames, config.seed)
    clusters = kmeans.fit(features, config.clusters, config.seed)
    tokenizer = SemanticTokenizer(encoder, config.layer, pool, dtype, clusters)
    with atomic.new_folder(out) as draft:
        tokenizer.save(draft)
    tokenizer.name = str(resolved(out))
    log.info("Fitted %d clusters on %d frames, and wrote %s.", config.clusters, len(features), out)
    return tokenizer
