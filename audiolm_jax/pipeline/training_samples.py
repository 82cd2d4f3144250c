"""What an acoustic stage makes of held-out conditioning while it trains."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from audiolm_jax import timegrid
from audiolm_jax.audio import Clip
from audiolm_jax.errors import UserError
from audiolm_jax.generation import sampling, windows
from audiolm_jax.generation.cascade import decoder_of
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
    assert source is not None
    split: Split = "validation" if len(records.lengths("validation")) else "train"
    plans, true, nothing = [], [], np.zeros((0, target.levels), np.int32)
    for segment in np.argsort(-records.lengths(split), kind="stable")[:_CLIPS]:
        true.append(records.tokens("acoustic", split, segment)[: tokens.frames, : target.columns.stop])
        frames = len(true[-1])
        given = records.tokens(source.stream, split, segment)[:, source.columns]
        given = given[: max(1, timegrid.convert(frames, 1, tokens.source_per_frame))]
        plans.append(
            (windows.self_timed_plan if tokens.has_end else windows.aligned_plan)(
                tokens, given, nothing, frames
            )
        )
    settings = sampling.Settings(sampling.TEMPERATURES[tokens.stage], 0, 1.0)
    new = windows.complete(decoder_of(stage), plans, [[row] for row in range(len(plans))], settings)
    clips = {}
    for row, (recorded, codes) in enumerate(zip(true, new, strict=True)):
        clips[f"recorded/{row}"] = recorded
        clips[f"generated/{row}"] = np.hstack([recorded[:, : target.first_level], codes])
    return clips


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
        return {name: Clip(codec.decode(codes), codec.sample_rate) for name, codes in clips.items()}

    return sample if spec.tokens.source else None
