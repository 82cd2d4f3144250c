"""From tokens to tokens, through the semantic, coarse and fine stages."""

import dataclasses
import math
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from audiolm_jax import timegrid
from audiolm_jax.generation import sampling, windows
from audiolm_jax.generation.decoding import Decoder
from audiolm_jax.layers.weights import weights_of
from audiolm_jax.models.layout import LOOK_AHEAD, STAGES, StageName
from audiolm_jax.models.stage import Stage
from audiolm_jax.tokenizers.interfaces import Codes

_NARROW = 256


@dataclasses.dataclass(frozen=True)
class Request:
    semantic: Codes  # the prompt's, followed by those to be spoken if `frames` is None
    codes: Codes  # the prompt's, at all levels
    frames: int | None  # of the codec, in the whole output
    seed: int


def _for_decoding(stage: Stage) -> Stage:
    """A narrow stage gains no speed from bfloat16, whose rounding lets a batch's size change its draws."""
    if stage.spec.network.width > _NARROW:
        return stage
    return Stage.of(dataclasses.replace(stage.spec, dtype="float32"), weights_of(stage))


class Cascade:
    """With no semantic stage it only speaks given tokens, and with no fine stage it stops at coarse codes."""

    def __init__(self, stages: Mapping[StageName, Stage]) -> None:
        self._decoders = {name: Decoder(_for_decoding(stage)) for name, stage in stages.items()}

    def _semantic_plan(self, request: Request) -> windows.Plan:
        tokens, coarse = self._decoders["semantic"].tokens, self._decoders["coarse"].tokens
        frames = len(request.semantic)
        if request.frames is not None:
            new = request.frames - len(request.codes)
            needed = len(request.codes) + (new * windows.SLOWEST_PACE if coarse.has_end else new) + LOOK_AHEAD
            frames = math.ceil(needed * coarse.source_per_frame)
        return windows.semantic_plan(tokens, request.semantic, frames)

    def _coarse_plan(self, request: Request, semantic: Codes) -> windows.Plan:
        tokens = self._decoders["coarse"].tokens
        known = request.codes[:, tokens.target.columns]
        if tokens.has_end:
            return windows.self_timed_plan(tokens, semantic, known, request.frames)
        frames = request.frames or timegrid.convert(len(semantic), tokens.source_per_frame, 1)
        return windows.aligned_plan(tokens, semantic, known, frames)

    def __call__(
        self, requests: Sequence[Request], settings: Mapping[StageName, sampling.Settings]
    ) -> list[tuple[Codes, Codes]]:
        """For each request, the semantic tokens that drove it and the codes at all levels."""

        def complete(name: StageName, plans: list[windows.Plan]) -> list[Codes]:
            # With the seed alone, different prompts would draw the same noise and so drift together.
            seeds = [
                (
                    STAGES.index(name),
                    zlib.crc32(np.append(r.semantic, r.codes).astype("<u4").tobytes()),
                    r.seed,
                )
                for r in requests
            ]
            return windows.complete(self._decoders[name], plans, seeds, settings[name])

        semantic = [request.semantic for request in requests]
        if "semantic" in self._decoders:
            semantic = complete("semantic", list(map(self._semantic_plan, requests)))
        coarse = complete("coarse", list(map(self._coarse_plan, requests, semantic)))
        if "fine" not in self._decoders:
            return list(zip(semantic, coarse, strict=True))
        tokens = self._decoders["fine"].tokens
        prompts = (request.codes[:, tokens.target.columns] for request in requests)
        fine = complete(
            "fine", [windows.chunked_plan(tokens, *pair) for pair in zip(coarse, prompts, strict=True)]
        )
        return [(units, np.hstack(levels)) for units, *levels in zip(semantic, coarse, fine, strict=True)]
