"""What an acoustic stage makes of held-out conditioning while it trains."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from audiolm_jax import timegrid
from audiolm_jax.audio import Clip
from audiolm_jax.errors import UserError
from audiolm_jax.generation import sampling
from audiolm_jax.generation.cascade import Request, cascade, decoder_of
from audiolm_jax.generation.parts import check_tokenizer
from audiolm_jax.models.spec import Spec
from audiolm_jax.storage.records import Records, Split
from audiolm_jax.tokenizers.interfaces import Codes
from audiolm_jax.tokenizers.registry import load_codec

log = logging.getLogger(__name__)

_CLIPS = 2


def _generated(stage: Any, records: Records) -> dict[str, Codes]:
    """One crop of the longest segments, as recorded and as generated, with the same levels."""
    tokens = stage.spec.tokens
    source, target = tokens.source, tokens.target
    split: Split = "validation" if len(records.lengths("validation")) else "train"
    requests, clips = [], {}
    for row, segment in enumerate(np.argsort(-records.lengths(split), kind="stable")[:_CLIPS]):
        true = records.tokens("acoustic", split, segment)[: tokens.frames, : target.columns.stop]
        given = records.tokens(source.stream, split, segment) if source else true[:0]
        given = given[: max(1, timegrid.convert(len(true), 1, tokens.source_per_frame))]
        requests.append(Request(given, true[:0], len(true), seed=0))
        clips[f"recorded/{row}"] = true
    settings = {tokens.stage: sampling.Settings(**vars(sampling.usual(stage.spec)))}
    results = cascade([decoder_of(stage)], requests, settings)
    return clips | {f"generated/{row}": codes for row, (_, codes) in enumerate(results)}


def sampler(spec: Spec, records: Records) -> Callable[[Mapping[str, Any]], dict[str, Clip]] | None:
    """Semantic tokens alone make no sound, so that stage has none."""

    def sample(weights: Mapping[str, Any]) -> dict[str, Clip]:
        try:
            codec = load_codec(records.stream_manifest("acoustic").tokenizer)
            check_tokenizer(codec, spec.tokens.streams["acoustic"])
        except UserError as error:  # no reason to stop a run
            log.warning("No audio samples: %s", error)
            return {}
        clips = _generated(spec.with_weights(weights), records)
        return {
            name: Clip(codec.decode(codes), codec.sample_rate, generated=True)
            for name, codes in clips.items()
        }

    return sample if spec.tokens.acoustic else None
