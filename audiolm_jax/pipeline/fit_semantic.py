"""Fits the semantic tokenizer on a bounded sample of a corpus."""

import dataclasses
import heapq
import logging
import math
from fractions import Fraction

import numpy as np
from pydantic import NonNegativeInt, PositiveInt
from tqdm import tqdm

from audiolm_jax import atomic, audio, runtime
from audiolm_jax.data import segments
from audiolm_jax.data.corpus import Corpus
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location, resolved
from audiolm_jax.tokenizers import kmeans
from audiolm_jax.tokenizers.interfaces import Encoder, Features
from audiolm_jax.tokenizers.registry import load_encoder
from audiolm_jax.tokenizers.semantic import SemanticTokenizer, pooled_features

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SemanticConfig:
    encoder: str = "facebook/w2v-bert-2.0"
    layer: NonNegativeInt = 15
    pool: PositiveInt = 2  # encoder frames averaged into one token
    clusters: PositiveInt = 1024
    max_frames: PositiveInt = 100_000
    dtype: runtime.ComputeType | None = None  # of the encoder; None is the machine's fastest
    seed: NonNegativeInt = 0

    def __post_init__(self) -> None:
        if self.max_frames < self.clusters:
            raise UserError(f"{self.clusters} clusters need at least as many frames, not {self.max_frames}.")


def _sample_features(corpus: Corpus, encoder: Encoder, config: SemanticConfig) -> Features:
    """Random windows of training files, taken in random order until there are enough frames."""
    rng = np.random.default_rng(config.seed)
    recordings = corpus.splits["train"]
    rate: Fraction = encoder.exact_frame_rate / config.pool
    available = corpus.seconds_in(recordings) * rate
    share = min(1.0, config.max_frames / available)
    sample: list[Features] = [np.zeros((0, encoder.width), np.float32)]
    frames = 0
    with tqdm(desc="fit-semantic", total=int(available * share), unit="frame", disable=None) as progress:
        for index in rng.permutation(len(recordings)):
            recording = recordings[index]
            try:
                # Cuts at quiet points leave a window at least three quarters full.
                windows = math.ceil(recording.seconds() * share / (0.75 * encoder.window_seconds))
                pieces = segments.pieces(recording.read(), rate, encoder.window_seconds)
                chosen = heapq.nsmallest(windows, pieces, key=lambda _: rng.random())
            except audio.UnreadableAudio as error:
                log.warning("Skipped %s: %s.", recording.source, error.reason)
                continue
            for piece in chosen:
                if frames < config.max_frames:
                    (features,) = pooled_features(encoder, config.pool, [piece.at(encoder.sample_rate)])
                    sample.append(features[: config.max_frames - frames])
                    frames += len(sample[-1])
                    progress.update(len(sample[-1]))
            if frames == config.max_frames:
                break
    return np.concatenate(sample)


def fit_semantic(corpus: Corpus, out: Location, config: SemanticConfig) -> SemanticTokenizer:
    atomic.require_vacant(out)
    dtype = config.dtype or runtime.fastest_compute_type()
    encoder = load_encoder(config.encoder, config.layer, dtype)
    features = _sample_features(corpus, encoder, config)
    clusters = kmeans.fit(features, config.clusters, config.seed)
    tokenizer = SemanticTokenizer(encoder, config.layer, config.pool, dtype, clusters)
    with atomic.new_folder(out) as draft:
        tokenizer.save(draft)
    tokenizer.name = str(resolved(out))
    log.info("Fitted %d clusters on %d frames, and wrote %s.", config.clusters, len(features), out)
    return tokenizer
