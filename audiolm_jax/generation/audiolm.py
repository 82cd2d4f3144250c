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
from audiolm_jax.generation.cascade import Request, cascade, decoder_of
from audiolm_jax.generation.parts import Parts, layouts_of, streams_of
from audiolm_jax.generation.routes import Acoustic, route
from audiolm_jax.models.layout import StageName, TokenLayout
from audiolm_jax.models.soundstorm import Passes, SoundStormSpec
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

    semantic: Int[np.ndarray, "frames"]  # those that drove it, if any; they may run a little past its end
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
        self._parts, self._layouts = parts, layouts_of(parts.specs)
        route(self._layouts)
        self._grid_rate = timegrid.shared_rate(*(x.frame_rate for x in streams_of(parts.specs).values()))
        self._decoder = functools.cache(lambda name: decoder_of(parts.stage(name)))

    def generate(
        self,
        prompt: Source | Sequence[Source | None] | None = None,
        seconds: float | None = None,
        seed: int | Sequence[int] = 0,
        *,
        prompt_seconds: float | None = None,
        semantic_from: Source | Sequence[Source | None] | None = None,
        acoustic: Acoustic | None = None,
        passes: int | Sequence[int] | None = None,
        temperature: float | Sequence[float] | None = None,
        top_k: int | Sequence[int] | None = None,
        top_p: float | Sequence[float] | None = None,
    ) -> Any:
        """A `Generated`, or a list of them if `prompt`, `seed` or `semantic_from` is a list.

        prompt: audio to go on from: all of it, or its first `prompt_seconds`.
        seconds: of new audio. The default is 7, or with `semantic_from` all of that.
        semantic_from: audio whose semantic tokens are spoken instead of sampled ones.
        acoustic: "soundstorm" or "autoregressive". The default is SoundStorm, if the bundle has one.
        passes: SoundStorm's, for its first level or levels. The others get one each.
        temperature, top_k, top_p: one value, or one for each stage that runs. The defaults are the bundle's.
        """
        seconds = validated("seconds", Seconds | None, seconds)
        prompt_seconds = validated("prompt_seconds", Seconds | None, prompt_seconds)
        if prompt_seconds and prompt is None:
            raise UserError("prompt_seconds cuts a prompt, and there is none.")
        stages = route(self._layouts, validated("acoustic", Acoustic | None, acoustic))
        settings = self._settings(stages, passes, temperature=temperature, top_k=top_k, top_p=top_p)
        columns: dict[str, Any] = {"prompt": prompt, "semantic_from": semantic_from, "seed": seed}
        count = max((len(value) for value in columns.values() if _is_batch(value)), default=1)
        prompts, spoken, seeds = (_spread(name, value, count, "outputs") for name, value in columns.items())
        seeds = [validated("seed", NonNegativeInt, value) for value in seeds]
        if "semantic" not in stages and any(source is None for source in spoken):
            missing = "semantic" if self._layouts[stages[0]].semantic else "coarse"
            raise UserError(
                f"The bundle has no {missing} stage, so it needs semantic_from: audio to say again."
            )
        step = 1 / self._grid_rate
        prompts = [None if x is None else _read(x, prompt_seconds, "prompt", step) for x in prompts]
        spoken = [None if x is None else _read(x, seconds, "semantic source", step) for x in spoken]

        codec = self._parts.codec
        lengths = [
            None if words else self._samples(start, seconds)
            for start, words in zip(prompts, spoken, strict=True)
        ]
        requests = [self._request(stages, *row) for row in zip(prompts, spoken, lengths, seeds, strict=True)]
        results = cascade(list(map(self._decoder, stages)), requests, settings)
        semantic = slice(None if self._layouts[stages[0]].semantic else 0)
        outputs = [
            Generated(codec.decode(codes)[:samples], codec.sample_rate, source[semantic, 0], codes)
            for (source, codes), samples in zip(results, lengths, strict=True)
        ]
        return outputs if any(map(_is_batch, columns.values())) else outputs[0]

    def _settings(
        self, stages: Sequence[StageName], passes: Any, **given: Any
    ) -> dict[StageName, sampling.Settings]:
        of = f"stages ({', '.join(stages)})"
        changes = {key: _spread(key, x, len(stages), of) for key, x in given.items() if x is not None}
        settings = {}
        for at, name in enumerate(stages):
            values = vars(self._parts.manifest.stages[name].sampling) | {k: x[at] for k, x in changes.items()}
            settings[name] = sampling.Settings(**vars(validated("sampling", Sampling, values)))
        if passes is not None:
            spec = self._parts.specs[stages[-1]]
            if not isinstance(spec, SoundStormSpec):
                raise UserError("passes are SoundStorm's, and the autoregressive stages would run.")
            passes = spec.schedule(validated("passes", Passes, passes if _is_batch(passes) else [passes]))
            settings["soundstorm"] = settings["soundstorm"]._replace(passes=passes)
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

    def _source(self, clip: Clip, first: TokenLayout) -> Codes:
        """The clip's tokens of the kind that the first stage goes on from."""
        if first.semantic:
            tokenizer = self._parts.semantic_tokenizer
            return tokenizer.encode_batch([self._on_grid(clip, tokenizer.sample_rate)])[0].reshape(-1, 1)
        return self._codes(clip, first.target.first_level)

    def _codes(self, clip: Clip, levels: int) -> Codes:
        return self._parts.codec.encode(self._on_grid(clip, self._parts.codec.sample_rate), levels)

    def _request(
        self,
        stages: Sequence[StageName],
        prompt: Clip | None,
        spoken: Clip | None,
        samples: int | None,
        seed: int,
    ) -> Request:
        first = self._layouts[stages[0]]
        levels = max(self._layouts[name].target.columns.stop for name in stages)
        parts = [self._source(clip, first) for clip in (prompt, spoken) if clip]
        return Request(
            np.concatenate(parts) if parts else np.zeros((0, 1), np.int32),
            self._codes(prompt, levels) if prompt else np.zeros((0, levels), np.int32),
            samples and -(-samples // self._parts.codec.hop),
            seed,
        )


def load(bundle: AnyPath) -> AudioLM:
    """Opens a folder that `audiolm export` wrote. It runs no code from it."""
    runtime.enable_compilation_cache()
    return AudioLM(Parts(location(bundle)))
