"""Cuts a file into segments on the time grid, holding about one of them in memory."""

import dataclasses
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from audiolm_jax import audio, timegrid

LONGEST_SECONDS = 120  # four of the longest crop, so that crops vary


@dataclasses.dataclass(frozen=True)
class Piece:
    offset: int  # steps of the grid
    steps: int
    grid_rate: Fraction
    clip: audio.Clip  # at the file's own rate, so that every stream is resampled once, from the same cut

    def at(self, sample_rate: int) -> audio.Wave:
        return self.clip.on_grid(self.steps, self.grid_rate, sample_rate)


def _quietest_step(wave: audio.Wave, steps: int, samples_per_step: float) -> int:
    """The boundary with the least energy on its two sides, in the last quarter of `steps`."""
    first = steps - max(1, steps // 4)
    edges = np.rint(np.arange(first, steps + 2) * samples_per_step).astype(int)
    energy = np.add.reduceat(np.square(wave[edges[0] : edges[-1]]), edges[:-1] - edges[0])
    return first + 1 + int(np.argmin(energy[:-1] + energy[1:]))


def cut(path: Path, grid_rate: Fraction, longest_seconds: float = LONGEST_SECONDS) -> Iterator[Piece]:
    """Consecutive pieces of a file. What is left after the last whole step is dropped."""
    longest = timegrid.frames_within(longest_seconds, grid_rate)
    offset, decoded, blocks = 0, 0, []
    for block in audio.stream_audio(path):
        rate = block.sample_rate
        blocks.append(block.wave)
        decoded += len(block.wave)
        while (waiting := timegrid.frames_within(Fraction(decoded, rate), grid_rate) - offset) > longest:
            wave = np.concatenate(blocks)
            steps = _quietest_step(wave, longest, float(rate / grid_rate))
            # Counted from the file's start, so that rounding never adds up.
            samples = timegrid.convert(offset + steps, grid_rate, rate) - (decoded - len(wave))
            yield Piece(offset, steps, grid_rate, audio.Clip(wave[:samples], rate))
            offset, blocks = offset + steps, [wave[samples:].copy()]
    if not waiting:
        raise audio.UnreadableAudio(path, f"it is shorter than one frame of {float(1 / grid_rate):g} s")
    yield Piece(offset, waiting, grid_rate, audio.Clip(np.concatenate(blocks), rate))
