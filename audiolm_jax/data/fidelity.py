"""Whether a codec reconstructs a corpus. No stage can sound better than the codes that it learns from."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Annotated

import jax
import numpy as np
from jaxtyping import Float
from pydantic import Field

from audiolm_jax import audio
from audiolm_jax.data.recordings import Recording
from audiolm_jax.errors import UserError
from audiolm_jax.layers import spectra
from audiolm_jax.tokenizers.interfaces import Codec

log = logging.getLogger(__name__)

Least = Annotated[float, Field(ge=0, le=1)]
LEAST = 0.5  # on speech, Mimi has 0.42 at one level, which nobody understands, and 0.93 at four
_FILES, _SECONDS = 4, 4  # from the start of each
_BANDS, _WINDOW_SECONDS = 32, 0.064


def _shapes(wave: audio.Wave, sample_rate: int) -> Float[np.ndarray, "frames bands"]:
    """A compressed mel spectrogram, less what noise of the same loudness and colour would share with it."""
    window = 4 * round(_WINDOW_SECONDS * sample_rate / 4)
    power = np.square(np.abs(jax.jit(spectra.stft, static_argnums=1)(wave[None], window)[0]))
    mel = (power @ spectra.mel_weights(_BANDS, window, sample_rate)) ** 0.15
    return mel - mel.mean(0) - mel.mean(1, keepdims=True) + mel.mean()


def fidelity(original: audio.Wave, made: audio.Wave, sample_rate: int) -> float:
    """A correlation: 1 for the same sound, and about 0 for an unrelated one."""
    first, second = (_shapes(x[: len(original)], sample_rate) for x in (original, made))
    return float((first * second).sum() / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-20))


def _openings(recordings: Sequence[Recording], sample_rate: int) -> Iterator[audio.Wave]:
    for index in np.random.default_rng(0).permutation(len(recordings)):
        try:
            yield audio.joined(recordings[index].read().blocks, _SECONDS).at(sample_rate)
        except audio.UnreadableAudio:
            continue


def require(codec: Codec, levels: int, recordings: Sequence[Recording], least: float) -> None:
    """Unreadable and silent files say nothing about a codec."""
    heard = (wave for wave in _openings(recordings, codec.sample_rate) if wave.any())
    if not least or not (waves := list(itertools.islice(heard, _FILES))):
        return
    wave = np.concatenate(waves)
    found = fidelity(wave, codec.decode(codec.encode(wave, levels)), codec.sample_rate)
    if not found >= least:
        raise UserError(
            f"The codec {codec.name} does not reconstruct this audio at {levels} levels: its fidelity is "
            f"{found:.2f}, and under {least:g} the stages would learn to make noise. Use more levels or "
            "another codec, or train this one for longer. To go on anyway, set --least-fidelity of tokenize "
            "or RunConfig.least_fidelity to 0."
        )
    log.info("The codec reconstructs this audio with a fidelity of %.2f.", found)
