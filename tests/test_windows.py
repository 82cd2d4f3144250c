"""The plans, driven by stand-ins for a decoder whose right answer is known."""

from fractions import Fraction

import numpy as np
import pytest
from builders import token_layout

from audiolm_jax.generation import windows
from audiolm_jax.generation.windows import Decoded
from audiolm_jax.models.layout import LOOK_BEHIND

CROP, SIZE = 12, 10_000
LENGTHS = [(0, 1), (0, 12), (0, 30), (1, 13), (5, 12), (7, 61), (11, 12), (40, 41), (40, 70)]  # known, in all


def drive(tokens, plan, answer):
    def decoder(asked, key_data, settings):
        for window in asked:
            assert 0 < window.frames <= CROP - len(window.known["targets"]) // tokens.target.levels
            tokens.batch([window.known], 1)  # fails on a feature that is too long
        return [Decoded(*answer(window), None) for window in asked]

    return windows.complete(decoder, [plan], [[0]], None)[0]


def clock(frames, levels):
    """Each frame holds its own number."""
    return np.arange(frames)[:, None].repeat(levels, axis=1)


def read_the_clock(tokens):
    def answer(window):
        known = tokens.target.codes(window.known["targets"].reshape(-1, tokens.target.levels))[:, 0]
        if "inputs" in window.known:
            told = window.known["inputs"][:: tokens.source.levels]
        else:
            told = window.known["conditioning"][LOOK_BEHIND:, 0]
        times = tokens.source.codes(told)[: len(known) + window.frames]
        np.testing.assert_array_equal(times[: len(known)], known)
        return times[len(known) :, None].repeat(tokens.target.levels, axis=1), None

    return answer


@pytest.mark.parametrize(("known", "frames"), LENGTHS)
@pytest.mark.parametrize("codec_rate", [Fraction(25, 2), 25, 75])
def test_aligned_windows_stay_in_step_with_their_source(known, frames, codec_rate):
    tokens = token_layout("coarse", "aligned", CROP, codec_rate, SIZE)
    source = clock(2 * frames, 1)
    expected = source[[int(frame * tokens.source_per_frame) for frame in range(frames)]].repeat(2, axis=1)
    plan = windows.aligned_plan(tokens, source, expected[:known], frames)
    np.testing.assert_array_equal(drive(tokens, plan, read_the_clock(tokens)), expected)


@pytest.mark.parametrize(("known", "frames"), LENGTHS)
@pytest.mark.parametrize("layout", ["paper", "aligned"])
def test_fine_chunks_cover_every_frame_once(known, frames, layout):
    tokens = token_layout("fine", layout, CROP, size=SIZE)
    plan = windows.chunked_plan(tokens, clock(frames, 2), clock(known, 3))
    np.testing.assert_array_equal(drive(tokens, plan, read_the_clock(tokens)), clock(frames, 3))


@pytest.mark.parametrize(("known", "frames"), LENGTHS)
@pytest.mark.parametrize("duration", [1, 1.7, 3])
def test_semantic_windows_go_on_from_their_last_unit(known, frames, duration):
    tokens = token_layout("semantic", "aligned", CROP, size=SIZE)

    def count_on(window):
        first = tokens.target.codes(window.known["targets"]).max(initial=-1) + 1
        units = int(np.ceil(window.frames / duration))
        return first + clock(units, 1), np.full(units, duration)

    result = drive(tokens, windows.semantic_plan(tokens, clock(known, 1), frames), count_on)
    assert len(result) == frames
    assert set(np.diff(result[:, 0], prepend=-1)) <= {0, 1}
    assert result[-1, 0] + 1 - known == pytest.approx((frames - known) / duration, abs=1 + frames / CROP * 2)


@pytest.mark.parametrize(("known", "frames"), LENGTHS)
@pytest.mark.parametrize("pace", [0.5, 1, 1.5])
@pytest.mark.parametrize("exact", [True, False])
def test_a_self_timed_stage_says_each_unit_once_at_any_pace(known, frames, pace, exact):
    tokens = token_layout("coarse", "paper", CROP, 25, SIZE)

    def say_the_rest(window):
        units = tokens.source.codes(window.known["inputs"])
        said = tokens.target.codes(window.known["targets"])[::2]
        assert not len(said) or said[0] == units[0]
        rest = units[units > said.max(initial=-1)]
        count = window.frames if window.earliest_end is None else round(len(rest) * pace)
        count = min(max(count, window.earliest_end or 0), window.frames)
        return rest[np.linspace(0, len(rest) - 1, count).round().astype(int), None].repeat(2, axis=1), None

    source = clock(known + (frames - known) * windows.SLOWEST_PACE if exact else frames, 1)
    plan = windows.self_timed_plan(tokens, source, clock(known, 2), frames if exact else None)
    result = drive(tokens, plan, say_the_rest)[:, 0]
    np.testing.assert_array_equal(result[:known], np.arange(known))
    assert (np.diff(result) >= 0).all()
    if exact:
        assert len(result) == frames
    elif pace == 1 or (pace > 1 and frames > CROP):
        assert set(result) == set(range(frames))
