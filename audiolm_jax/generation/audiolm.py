"""From audio to audio: what `audiolm_jax.load` returns."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, Any

import numpy as np
from jaxtyping import Int
from pydantic import Field, NonNegativeInt

from audiolm_jax import audio, runtime, timegrid
from audiolm_jax.audio import Clip
from audiolm_jax.errors import UserError, validated
from audiolm_jax.generation import sampling
from audiolm_jax.generation.cascade import Cascade, Request
from audiolm_jax.generation.parts import Parts
from audiolm_jax.models.layout import STAGES, StageName
from audiolm_jax.paths import AnyPath, location
from audiolm_jax.storage.bundles import Sampling
from audiolm_jax.tokenizers.interfaces import Codes

DEFAULT_SECONDS = 7
MOST_SECONDS = 3600  # of a prompt, and of new audio

Source = AnyPath | Clip
Seconds = Annotated[float, Field(gt=0, le=MOST_SECONDS)]


@dataclasses.dataclass(frozen=True)
class Generated(Clip):
    """The prompt, as the codec renders it, followed by the new audio."""

    semantic: Int[np.ndarray, "frames"]  # the tokens that drove it, which may run a little past its end
    codes: Codes


def _is_batch(value: object) -> bool:
    return isinstance(value, list | tuple | range)


def _spread(name: str, value: Any, count: int, of: str) -> list[Any]:
    """One value for all, or one each."""
    values = list(value) if _is_batch(value) else [value]
    if len(values) not in (1, count):
        raise UserError(
            f"{name} takes one value, or one for each of the {count} {of}, but got {len(values)}."
        )
    return values * count if len(values) == 1 else values


def _read(source: Source, seconds: float | None, role: str, shortest: Fraction) -> Clip:
    """The first `seconds` of the source, or all of it."""
    if isinstance(source, Clip):
        name, wave = f"The {role}", audio.as_wave(source.wave)
        clip = Clip(
            wave[: timegrid.frames_within(seconds or MOST_SECONDS + 1, source.sample_rate)],
            source.sample_rate,
        )
    elif isinstance(source, str | os.PathLike):
        name, clip = f"The {role} {source}", audio.read_clip(source, seconds=seconds or MOST_SECONDS + 1)
    else:
        raise UserError(
            f"The {role} must be a path or audiolm_jax.Clip(wave, sample_rate), not {type(source).__name__}."
        )
    if seconds and len(clip.wave) < timegrid.frames_within(seconds, clip.sample_rate):
        raise UserError(f"{name} lasts {float(clip.seconds):g} s, less than the {seconds:g} s asked of it.")
    if clip.seconds < shortest:
        raise UserError(
            f"{name} is too short: {float(clip.seconds):g} s, where one frame takes {float(shortest):g} s."
        )
    if clip.seconds > MOST_SECONDS:
        raise UserError(f"{name} is longer than the limit of {MOST_SECONDS} s. Use a part of it.")
    return clip


class AudioLM:
    def __init__(self, parts: Parts) -> None:
        if "coarse" not in parts.specs:
            raise UserError("The bundle has no coarse stage, so it makes no audio. Export it again with one.")
        self._parts = parts
        tokens = parts.specs["coarse"].tokens
        self._grid_rate = timegrid.shared_rate(tokens.stream("semantic").frame_rate, tokens.frame_rate)
        self._levels = parts.specs.get("fine", parts.specs["coarse"]).tokens.target.columns.stop

    @functools.cached_property
    def _cascade(self) -> Cascade:
        return Cascade({name: self._parts.stage(name) for name in self._parts.specs})

    def generate(
        self,
        prompt: Source | Sequence[Source | None] | None = None,
        seconds: float | None = None,
        seed: int | Sequence[int] = 0,
        *,
        prompt_seconds: float | None = None,
        semantic_from: Source | Sequence[Source | None] | None = None,
        temperature: float | Sequence[float] | None = None,
        top_k: int | Sequence[int] | None = None,
        top_p: float | Sequence[float] | None = None,
    ) -> Any:
        """A `Generated`, or a list of them if `prompt`, `seed` or `semantic_from` is a list.

        prompt: audio to go on from: all of it, or its first `prompt_seconds`.
        seconds: of new audio. The default is 7, or with `semantic_from` all of that.
        semantic_from: audio whose semantic tokens are spoken instead of sampled ones.
        temperature, top_k, top_p: one value, or one for each stage. The defaults are the bundle's.
        """
        seconds = validated("seconds", Seconds | None, seconds)
        prompt_seconds = validated("prompt_seconds", Seconds | None, prompt_seconds)
        if prompt_seconds and prompt is None:
            raise UserError("prompt_seconds cuts a prompt, and there is none.")
        settings = self._settings(temperature=temperature, top_k=top_k, top_p=top_p)
        columns: dict[str, Any] = {"prompt": prompt, "semantic_from": semantic_from, "seed": seed}
        count = max((len(value) for value in columns.values() if _is_batch(value)), default=1)
        prompts, spoken, seeds = (_spread(name, value, count, "outputs") for name, value in columns.items())
        seeds = [validated("seed", NonNegativeInt, value) for value in seeds]
        if "semantic" not in self._parts.specs and any(source is None for source in spoken):
            raise UserError(
                "The bundle has no semantic stage, so it needs semantic_from: audio to say again."
            )
        step = 1 / self._grid_rate
        prompts = [None if x is None else _read(x, prompt_seconds, "prompt", step) for x in prompts]
        spoken = [None if x is None else _read(x, seconds, "semantic source", step) for x in spoken]

        codec = self._parts.codec
        lengths = [
            None if words else self._samples(start, seconds)
            for start, words in zip(prompts, spoken, strict=True)
        ]
        results = self._cascade(list(map(self._request, prompts, spoken, lengths, seeds)), settings)
        outputs = [
            Generated(codec.decode(codes)[:samples], codec.sample_rate, semantic[:, 0], codes)
            for (semantic, codes), samples in zip(results, lengths, strict=True)
        ]
        return outputs if any(map(_is_batch, columns.values())) else outputs[0]

    def _settings(self, **given: Any) -> dict[StageName, sampling.Settings]:
        changes = {
            key: _spread(key, value, len(STAGES), "stages")
            for key, value in given.items()
            if value is not None
        }
        settings = {}
        for name in self._parts.specs:
            values = vars(self._parts.manifest.stages[name].sampling) | {
                key: x[STAGES.index(name)] for key, x in changes.items()
            }
            settings[name] = sampling.Settings(**vars(validated("sampling", Sampling, values)))
        return settings

    def _on_grid(self, clip: Clip, sample_rate: int) -> audio.Wave:
        """Cut down and never padded, which would put silence at the seam."""
        return clip.on_grid(
            timegrid.frames_within(clip.seconds, self._grid_rate), self._grid_rate, sample_rate
        )

    def _samples(self, prompt: Clip | None, seconds: float | None) -> int:
        rate = self._parts.codec.sample_rate
        new = max(1, timegrid.frames_covering(seconds or DEFAULT_SECONDS, rate))
        return new + (timegrid.convert(len(prompt.wave), prompt.sample_rate, rate) if prompt else 0)

    def _request(self, prompt: Clip | None, spoken: Clip | None, samples: int | None, seed: int) -> Request:
        codec, semantic = self._parts.codec, np.zeros(0, np.int32)
        for clip in filter(None, (prompt, spoken)):
            tokenizer = self._parts.semantic_tokenizer
            semantic = np.append(
                semantic, tokenizer.encode_batch([self._on_grid(clip, tokenizer.sample_rate)])
            )
        codes = np.zeros((0, self._levels), np.int32)
        if prompt:
            codes = codec.encode(self._on_grid(prompt, codec.sample_rate), self._levels)
        return Request(semantic[:, None], codes, samples and -(-samples // codec.hop), seed)


def load(bundle: AnyPath) -> AudioLM:
    """Opens a folder that `audiolm export` wrote. It runs no code from it."""
    runtime.enable_compilation_cache()
    return AudioLM(Parts(location(bundle)))
