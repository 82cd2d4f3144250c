"""Tells the built-in corpus's voices apart, by their long-term spectra."""

from collections.abc import Mapping, Sequence

import numpy as np
import soxr

from audiolm_jax.audio import Clip

_RATE, _WINDOW, _HOP, _BINS = 16000, 1024, 160, 256  # up to 4 kHz, and fine enough to show the pitch


def _spectrum(clip: Clip) -> np.ndarray:
    """The mean log spectrum of the louder half of the frames, whatever the gain."""
    wave = soxr.resample(clip.wave, clip.sample_rate, _RATE)
    frames = np.lib.stride_tricks.sliding_window_view(wave, _WINDOW)[::_HOP] * np.hanning(_WINDOW)
    power = np.abs(np.fft.rfft(frames))[:, :_BINS] ** 2
    spectrum = np.log(power[power.sum(1) >= np.median(power.sum(1))] + 1e-10).mean(0)
    return spectrum - spectrum.mean()


class Voices:
    def __init__(self, examples: Mapping[str, Sequence[Clip]]) -> None:
        spectra = {name: np.array(list(map(_spectrum, clips))) for name, clips in examples.items()}
        self._means = {name: x.mean(0) for name, x in spectra.items()}
        self._spread = np.mean([x.std(0) for x in spectra.values()], axis=0)

    def nearest(self, clip: Clip) -> str:
        spectrum = _spectrum(clip)
        return min(
            self._means, key=lambda name: np.square((spectrum - self._means[name]) / self._spread).sum()
        )
