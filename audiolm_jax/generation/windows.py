"""Output of any length, through windows no longer than a stage's training crop.

A *plan* is a generator for one sequence. It yields the windows that it needs next, is sent what they gave,
and returns the whole sequence. `complete` runs many plans side by side, so their windows share batches.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from audiolm_jax.generation import sampling
from audiolm_jax.models.layout import Example, TokenLayout, runs
from audiolm_jax.tokenizers.interfaces import Codes

SLOWEST_PACE = 2  # a stage that decides its durations takes at least half the time that its units stand for


@dataclasses.dataclass(frozen=True)
class Window:
    known: Example  # the conditioning, and as `targets` the whole frames that the window goes on from
    frames: int  # to add, at most
    earliest_end: int | None = None  # frames to add before the stage may end. None never lets it


class Decoded(NamedTuple):
    codes: Codes  # the new ones. For the semantic stage they are units
    # SoundStorm gives neither of these:
    durations: Float[np.ndarray, "frames"] = np.zeros(0)  # in frames: 1, but for units
    log_probs: Float[np.ndarray, "frames levels"] = np.zeros(0)  # before temperature and truncation


Plan = Generator[list[Window], list[Decoded], Codes]
Decode = Callable[[Sequence[Window], Int[np.ndarray, "windows 2"], sampling.Settings], list[Decoded]]


def _next_span(tokens: TokenLayout, known: int, frames: int) -> tuple[int, int]:
    """A window with as much context as still lets it finish, and with at least half if it cannot."""
    start = max(0, min(frames - tokens.frames, known - tokens.frames // 2))
    return start, min(frames, start + tokens.frames)


def _targets(tokens: TokenLayout, codes: Codes) -> Example:
    return {"targets": tokens.target.ids(codes).ravel()}


def semantic_plan(tokens: TokenLayout, known: Codes, frames: int) -> Plan:
    """Tokens at the full rate. With no duration head, each unit lasts as long as the mean one in training."""
    while len(known) < frames:
        start, stop = _next_span(tokens, len(known), frames)
        (new,) = yield [Window(_targets(tokens, runs(known[start:])[0]), stop - len(known))]
        lengths = np.diff(np.ceil(new.durations.cumsum(dtype=float)), prepend=0).astype(int)
        known = np.concatenate([known, new.codes.repeat(lengths, axis=0)])
    return known[:frames]


def aligned_plan(tokens: TokenLayout, source: Codes, known: Codes, frames: int) -> Plan:
    while len(known) < frames:
        start, stop = _next_span(tokens, len(known), frames)
        example = _targets(tokens, known[start:]) | tokens.context(source, start, stop)
        (new,) = yield [Window(example, stop - len(known))]
        known = np.concatenate([known, new.codes])
    return known


def self_timed_plan(tokens: TokenLayout, source: Codes, known: Codes, frames: int | None) -> Plan:
    """For the paper's coarse stage: `frames` in all or, with None, as many as it takes to say `source`.

    Codes and units are known to line up only where a window ended. So each window goes on from the codes of
    the one before it, and says the units of a further third of a crop. What fits one crop is said at once.
    """
    crop, half, third = tokens.frames, tokens.frames // 2, max(1, tokens.frames // 3)
    source_end = math.ceil(len(source) / tokens.source_per_frame)  # times in the source count target frames
    said = len(known)
    start = source_start = 0 if (frames or source_end) <= crop else max(0, said - half)
    while True:
        last = frames - start <= crop if frames else source_end <= max(crop, said + third)
        source_stop = source_start + crop if last else said + third
        example = _targets(tokens, known[start:]) | tokens.context(source, source_start, source_stop)
        if last and frames:
            window = Window(example, frames - len(known))
        else:
            room = crop - len(known[start:]) if last else half
            window = Window(example, room, math.ceil((min(source_stop, source_end) - said) / SLOWEST_PACE))
        (new,) = yield [window]
        start, source_start, said = len(known), said, source_stop
        known = np.concatenate([known, new.codes])
        if last:
            return known


def chunked_plan(tokens: TokenLayout, source: Codes, known: Codes) -> Plan:
    """For the fine stage: independent chunks, all at once. The first goes on from the end of `known`."""
    frames, crop = len(source), tokens.frames
    first, _ = _next_span(tokens, len(known), frames)
    # The last chunk moves back to be as long as those in training, and its overlap is dropped.
    starts = [max(0, min(start, frames - crop)) for start in range(first, frames, crop)]
    stops = [min(start + crop, frames) for start in starts]
    chunks = yield [
        Window(
            _targets(tokens, known[start:]) | tokens.context(source, start, stop),
            stop - max(start, len(known)),
        )
        for start, stop in zip(starts, stops, strict=True)
    ]
    parts = [known]
    for chunk, done, stop in zip(chunks, [len(known), *stops], stops, strict=False):
        parts.append(chunk.codes[done - stop :])
    return np.concatenate(parts)


def draw_keys(rngs: Sequence[np.random.Generator]) -> Int[np.ndarray, "keys 2"]:
    return np.array([rng.integers(2**32, size=2) for rng in rngs], np.uint32)


def complete(
    decoder: Decode, plans: Sequence[Plan], seeds: Sequence[Sequence[int]], settings: sampling.Settings
) -> list[Codes]:
    """Each plan's randomness comes from its own seeds alone."""
    rngs = [np.random.default_rng(entropy) for entropy in seeds]
    finished: dict[int, Codes] = {}
    replies: dict[int, list[Decoded] | None] = dict.fromkeys(range(len(plans)))
    while replies:
        asked = {}
        for row, reply in replies.items():
            try:
                asked[row] = next(plans[row]) if reply is None else plans[row].send(reply)
            except StopIteration as stop:
                finished[row] = stop.value
        key_data = draw_keys([rngs[row] for row in asked for _ in asked[row]])
        decoded = iter(
            decoder([window for windows in asked.values() for window in windows], key_data, settings)
        )
        replies = {row: list(itertools.islice(decoded, len(windows))) for row, windows in asked.items()}
    return [finished[row] for row in range(len(plans))]
