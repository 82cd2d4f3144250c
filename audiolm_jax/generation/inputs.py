"""What `generate` is given: audio from files or arrays, and values for one output or for each."""

import os
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Annotated, Any

from pydantic import Field

from audiolm_jax import audio, limits, timegrid
from audiolm_jax.audio import Clip
from audiolm_jax.errors import UserError
from audiolm_jax.paths import AnyPath

Source = AnyPath | Clip
Seconds = Annotated[float, Field(gt=0, le=limits.SECONDS)]


def is_batch(value: object) -> bool:
    return isinstance(value, list | tuple | range)


def one_each(name: str, value: Any, count: int, of: str) -> list[Any]:
    """One value for all, or one each."""
    values = list(value) if is_batch(value) else [value]
    if len(values) not in (1, count):
        raise UserError(
            f"{name} takes one value, or one for each of the {count} {of}, but got {len(values)}."
        )
    return values * count if len(values) == 1 else values


def once_each[A, B](function: Callable[[A], B], values: Sequence[A | None]) -> list[B | None]:
    """A prompt that serves several outputs is read and tokenized once. None stays None."""
    distinct = {id(value): value for value in values if value is not None}
    results = {key: function(value) for key, value in distinct.items()}
    return [results.get(id(value)) for value in values]


def read_source(source: Source, seconds: float | None, role: str, shortest: Fraction) -> Clip:
    """The first `seconds` of the source, or all of it."""
    if isinstance(source, Clip):
        name, wave = f"The {role}", audio.as_wave(source.wave)
        clip = Clip(
            wave[: timegrid.frames_within(seconds or limits.SECONDS + 1, source.sample_rate)],
            source.sample_rate,
        )
    elif isinstance(source, str | os.PathLike):
        name, clip = f"The {role} {source}", audio.read_clip(source, seconds=seconds or limits.SECONDS + 1)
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
    if clip.seconds > limits.SECONDS:
        raise UserError(f"{name} is longer than the limit of {limits.SECONDS} s. Use a part of it.")
    return clip
