"""Samples of each mode of generation, to hear what a run has learnt."""

import logging
from pathlib import Path

from audiolm_jax import audio
from audiolm_jax.data.recordings import Recording
from audiolm_jax.generation.audiolm import load

log = logging.getLogger(__name__)

_UNCONDITIONAL = ("unconditional_0.wav", "unconditional_1.wav", "unconditional_2.wav")
_FROM_SOURCE = ("original.wav", "acoustic.wav", "continuation.wav")
NAMES = (*_UNCONDITIONAL, *_FROM_SOURCE)
_PROMPT_SHARE = 0.3


def write_samples(bundle: Path, source: Recording, out: Path, seconds: float) -> None:
    """`source` is a recording for the model to say again, and to go on from the start of."""
    model, original = load(bundle), audio.joined(source.read().blocks, seconds)
    prompt_seconds = min(float(original.seconds), seconds * _PROMPT_SHARE)
    clips = [
        *model.generate(seconds=seconds, seed=range(len(_UNCONDITIONAL))),
        original,
        model.generate(semantic_from=original),
        model.generate(original, seconds - prompt_seconds, prompt_seconds=prompt_seconds),
    ]
    for name, clip in zip(NAMES, clips, strict=True):
        clip.save(out / name)
    log.info("Wrote %s.", out)
