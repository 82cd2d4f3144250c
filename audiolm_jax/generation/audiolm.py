"""From audio to audio: what `audiolm_jax.load` returns."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int
from pydantic import NonNegativeInt

from audiolm_jax import limits, runtime, timegrid
from audiolm_jax.audio import Clip
from audiolm_jax.errors import UserError, validated
from audiolm_jax.generation.cascade import Request
from audiolm_jax.generation.engine import NOTHING, Engine
from audiolm_jax.generation.inputs import Seconds, Source, is_batch, once_each, one_each, read_source
from audiolm_jax.generation.parts import Parts
from audiolm_jax.generation.routes import Acoustic, cannot_continue, cannot_say_again, route
from audiolm_jax.models.layout import StageName
from audiolm_jax.paths import AnyPath, location
from audiolm_jax.storage.records import StreamName
from audiolm_jax.tokenizers.interfaces import Codes

DEFAULT_SECONDS = 7


@dataclasses.dataclass(frozen=True)
class Generated(Clip):
    """The prompt, as the codec renders it, followed by the new audio."""

    semantic: Int[np.ndarray, "frames"]  # those that drove it, if any; they may run a little past its end
    codes: Codes


class AudioLM:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._engine = parts, Engine(parts)
        route(self._engine.layouts)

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
        spread: float | None = None,
    ) -> Any:
        """A `Generated`, or a list of them if `prompt`, `seed` or `semantic_from` is a list.

        prompt: audio to go on from: all of it, or its first `prompt_seconds`.
        seconds: of new audio. The default is 7, or with `semantic_from` all of that.
        semantic_from: audio whose semantic tokens are spoken instead of sampled ones.
        acoustic: "soundstorm" or "autoregressive". The default is SoundStorm, if the bundle has one.
        passes: SoundStorm's, for its first level or levels. The others get one each.
        temperature, top_k, top_p: one value, or one for each stage that runs. The defaults are the bundle's.
        spread: from 0 for the codes nearest to the model's mean, to 1 for those drawn.
        """
        seconds = validated("seconds", Seconds | None, seconds)
        prompt_seconds = validated("prompt_seconds", Seconds | None, prompt_seconds)
        if prompt_seconds and prompt is None:
            raise UserError("prompt_seconds cuts a prompt, and there is none.")
        engine = self._engine
        stages = route(engine.layouts, validated("acoustic", Acoustic | None, acoustic))
        settings = engine.settings(stages, passes, spread, temperature=temperature, top_k=top_k, top_p=top_p)
        columns: dict[str, Any] = {"prompt": prompt, "semantic_from": semantic_from, "seed": seed}
        count = max((len(value) for value in columns.values() if is_batch(value)), default=1)
        limits.require_within("The number of outputs", count, (1, limits.OUTPUTS), "Ask for them in parts.")
        prompts, spoken, seeds = (one_each(name, value, count, "outputs") for name, value in columns.items())
        seeds = [validated("seed", NonNegativeInt, value) for value in seeds]
        if any(x is None for x in spoken) and (reason := cannot_continue(engine.layouts, stages)):
            raise UserError(f"{reason}, so it needs semantic_from: audio to say again.")
        if any(x is not None for x in spoken) and (reason := cannot_say_again(engine.layouts, stages)):
            raise UserError(f"{reason}, so it cannot say semantic_from again. Give a prompt.")
        step = 1 / engine.grid_rate
        prompts = once_each(lambda x: read_source(x, prompt_seconds, "prompt", step), prompts)
        spoken = once_each(lambda x: read_source(x, seconds, "semantic source", step), spoken)

        codec = self._parts.codec
        lengths = [
            None if words else self._samples(start, seconds)
            for start, words in zip(prompts, spoken, strict=True)
        ]
        given = sum(clip.seconds for clip in (*prompts, *spoken) if clip)
        total = round(given + sum(x is None for x in spoken) * (seconds or DEFAULT_SECONDS))
        limits.require_within(
            "The outputs' sum of seconds", total, (0, limits.BATCH_SECONDS), "Ask for fewer."
        )
        requests = list(self._requests(stages, prompts, spoken, lengths, seeds))
        results = engine.run(stages, requests, settings)
        semantic = slice(None if engine.layouts[stages[0]].semantic else 0)
        outputs = [
            Generated(
                codec.decode(codes)[:samples], codec.sample_rate, source[semantic, 0], codes, generated=True
            )
            for (source, codes), samples in zip(results, lengths, strict=True)
        ]
        return outputs if any(map(is_batch, columns.values())) else outputs[0]

    def _samples(self, prompt: Clip | None, seconds: float | None) -> int:
        rate = self._parts.codec.sample_rate
        new = max(1, timegrid.frames_covering(seconds or DEFAULT_SECONDS, rate))
        return new + (timegrid.convert(len(prompt.wave), prompt.sample_rate, rate) if prompt else 0)

    def _requests(
        self,
        stages: Sequence[StageName],
        prompts: Sequence[Clip | None],
        spoken: Sequence[Clip | None],
        lengths: Sequence[int | None],
        seeds: Sequence[int],
    ) -> Iterator[Request]:
        """`lengths` are in samples."""
        engine, levels = self._engine, self._engine.levels(stages)

        def tokens(streams: Iterable[StreamName]) -> Callable[[Clip], dict[StreamName, Codes]]:
            return lambda clip: {name: engine.tokens(name, [clip])[0] for name in streams}

        first = engine.source_stream(stages[0])
        clips = once_each(tokens({first, "acoustic"}), prompts), once_each(tokens([first]), spoken)
        for row, (prompt, words) in enumerate(zip(*clips, strict=True)):
            parts, samples = [engine.source(stages[0], x) for x in (prompt, words) if x], lengths[row]
            yield Request(
                np.concatenate(parts) if parts else NOTHING,
                prompt["acoustic"][:, :levels] if prompt else np.zeros((0, levels), np.int32),
                samples and -(-samples // self._parts.codec.hop),
                seeds[row],
            )


def load(bundle: AnyPath) -> AudioLM:
    """Opens a folder that `audiolm export` wrote. It runs no code from it."""
    runtime.enable_compilation_cache()
    return AudioLM(Parts(location(bundle)))
