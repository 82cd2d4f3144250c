"""From tokens to tokens, through one stage after another."""

import dataclasses
import math
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from audiolm_jax import timegrid
from audiolm_jax.generation import sampling, windows
from audiolm_jax.generation.decoding import Decoder
from audiolm_jax.generation.masked_decoding import MaskedDecoder
from audiolm_jax.layers.weights import weights_of
from audiolm_jax.models.layout import STAGES, StageName, TokenLayout
from audiolm_jax.models.soundstorm import SoundStorm
from audiolm_jax.models.stage import Stage
from audiolm_jax.tokenizers.interfaces import Codes

_NARROW = 256


@dataclasses.dataclass(frozen=True)
class Request:
    # Semantic tokens or, where no stage takes those, the codec's first levels. They are the prompt's,
    # followed by those to be spoken if `frames` is None.
    source: Codes
    codes: Codes  # the prompt's, at all levels
    frames: int | None  # of the codec, in the whole output
    seed: int


def for_decoding[M: (Stage, SoundStorm)](model: M) -> M:
    """A narrow model gains no speed from bfloat16, whose rounding lets a batch's size change its draws."""
    if model.spec.network.width > _NARROW:
        return model
    return dataclasses.replace(model.spec, dtype="float32").with_weights(weights_of(model))


def decoder_of(model: Stage | SoundStorm) -> Decoder | MaskedDecoder:
    return (
        MaskedDecoder(for_decoding(model)) if isinstance(model, SoundStorm) else Decoder(for_decoding(model))
    )


def _semantic_plan(tokens: TokenLayout, speaker: TokenLayout, request: Request) -> windows.Plan:
    """As many tokens as the `speaker`, the next stage, will take."""
    frames = len(request.source)
    if request.frames is not None:
        new = (request.frames - len(request.codes)) * (windows.SLOWEST_PACE if speaker.has_end else 1)
        frames = math.ceil((len(request.codes) + new + speaker.margins[1]) * speaker.source_per_frame)
    return windows.semantic_plan(tokens, request.source, frames)


def _acoustic_plan(tokens: TokenLayout, request: Request, source: Codes) -> windows.Plan:
    known = request.codes[:, tokens.target.columns]
    source = source[:, tokens.source.columns] if tokens.source else source
    if tokens.stage == "fine":
        return windows.chunked_plan(tokens, source, known)
    if tokens.has_end:
        return windows.self_timed_plan(tokens, source, known, request.frames)
    frames = request.frames or timegrid.convert(len(source), tokens.source_per_frame, 1)
    return windows.aligned_plan(tokens, source, known, frames)


def cascade(
    decoders: Sequence[Decoder | MaskedDecoder],
    requests: Sequence[Request],
    settings: Mapping[StageName, sampling.Settings],
) -> list[tuple[Codes, Codes]]:
    """For each request, its source as the semantic stage completed it, and the codes."""
    sources = latest = [request.source for request in requests]
    # With the seed alone, different prompts would draw the same noise and so drift together.
    seeds = [(zlib.crc32(np.append(r.source, r.codes).astype("<u4").tobytes()), r.seed) for r in requests]
    for decoder in decoders:
        tokens = decoder.tokens
        if tokens.stage != "semantic":
            plans = [_acoustic_plan(tokens, *pair) for pair in zip(requests, latest, strict=True)]
        else:
            plans = [_semantic_plan(tokens, decoders[1].tokens, request) for request in requests]
        own_seeds = [(STAGES.index(tokens.stage), *seed) for seed in seeds]
        new = windows.complete(decoder, plans, own_seeds, settings[tokens.stage])
        if given := tokens.target.first_level:
            new = [np.hstack([x[: len(rest), :given], rest]) for x, rest in zip(latest, new, strict=True)]
        sources, latest = new if tokens.stage == "semantic" else sources, new
    return list(zip(sources, latest, strict=True))
