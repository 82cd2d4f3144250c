"""From audio to audio: what `audiolm_jax.load` returns."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int
from pydantic import NonNegativeInt

from audiolm_jax import audio, runtime, timegrid
from audiolm_jax.audio import Clip
from audiolm_jax.errors import UserError, validated
from audiolm_jax.generation import sampling
from audiolm_jax.generation.cascade import Request, cascade, decoder_of
from audiolm_jax.generation.inputs import Seconds, Source, is_batch, once_each, read_source, spread
from audiolm_jax.generation.parts import Parts, layouts_of, streams_of
from audiolm_jax.generation.routes import Acoustic, route
from audiolm_jax.models.layout import StageName, TokenLayout
from audiolm_jax.models.soundstorm import Passes, SoundStormSpec
from audiolm_jax.paths import AnyPath, location
from audiolm_jax.storage.bundles import Sampling
from audiolm_jax.tokenizers.interfaces import Codes

DEFAULT_SECONDS = 7


@dataclasses.dataclass(frozen=True)
class Generated(Clip):
    """The prompt, as the codec renders it, followed by the new audio."""

    semantic: Int[np.ndarray, "frames"]  # those that drove it, if any; they may run a little past its end
    codes: Codes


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
        count = max((len(value) for value in columns.values() if is_batch(value)), default=1)
        prompts, spoken, seeds = (spread(name, value, count, "outputs") for name, value in columns.items())
        seeds = [validated("seed", NonNegativeInt, value) for value in seeds]
        if "semantic" not in stages and any(source is None for source in spoken):
            missing = "semantic" if self._layouts[stages[0]].semantic else "coarse"
            raise UserError(
                f"The bundle has no {missing} stage, so it needs semantic_from: audio to say again."
            )
        step = 1 / self._grid_rate
        prompts = once_each(lambda x: read_source(x, prompt_seconds, "prompt", step), prompts)
        spoken = once_each(lambda x: read_source(x, seconds, "semantic source", step), spoken)

        codec = self._parts.codec
        lengths = [
            None if words else self._samples(start, seconds)
            for start, words in zip(prompts, spoken, strict=True)
        ]
        requests = list(self._requests(stages, prompts, spoken, lengths, seeds))
        results = cascade(list(map(self._decoder, stages)), requests, settings)
        semantic = slice(None if self._layouts[stages[0]].semantic else 0)
        outputs = [
            Generated(codec.decode(codes)[:samples], codec.sample_rate, source[semantic, 0], codes)
            for (source, codes), samples in zip(results, lengths, strict=True)
        ]
        return outputs if any(map(is_batch, columns.values())) else outputs[0]

    def _settings(
        self, stages: Sequence[StageName], passes: Any, **given: Any
    ) -> dict[StageName, sampling.Settings]:
        of = f"stages ({', '.join(stages)})"
        changes = {key: spread(key, x, len(stages), of) for key, x in given.items() if x is not None}
        settings = {}
        for at, name in enumerate(stages):
            values = vars(self._parts.manifest.stages[name].sampling) | {k: x[at] for k, x in changes.items()}
            settings[name] = sampling.Settings(**vars(validated("sampling", Sampling, values)))
        if passes is not None:
            spec = self._parts.specs[stages[-1]]
            if not isinstance(spec, SoundStormSpec):
                raise UserError("passes are SoundStorm's, and the autoregressive stages would run.")
            passes = spec.schedule(validated("passes", Passes, passes if is_batch(passes) else [passes]))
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

    def _requests(
        self,
        stages: Sequence[StageName],
        prompts: Sequence[Clip | None],
        spoken: Sequence[Clip | None],
        lengths: Sequence[int | None],
        seeds: Sequence[int],
    ) -> Iterator[Request]:
        """`lengths` are in samples."""
        first = self._layouts[stages[0]]
        levels = max(self._layouts[name].target.columns.stop for name in stages)
        sources = once_each(lambda clip: self._source(clip, first), [*prompts, *spoken])
        for row, codes in enumerate(once_each(lambda clip: self._codes(clip, levels), prompts)):
            parts, samples = [x for x in sources[row :: len(prompts)] if x is not None], lengths[row]
            yield Request(
                np.concatenate(parts) if parts else np.zeros((0, 1), np.int32),
                np.zeros((0, levels), np.int32) if codes is None else codes,
                samples and -(-samples // self._parts.codec.hop),
                seeds[row],
            )


def load(bundle: AnyPath) -> AudioLM:
    """Opens a folder that `audiolm export` wrote. It runs no code from it."""
    runtime.enable_compilation_cache()
    return AudioLM(Parts(location(bundle)))
