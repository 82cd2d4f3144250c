"""Tells users what to expect of a corpus and of a trained stage, so that noise never comes as a surprise."""

import logging
from collections.abc import Mapping

from audiolm_jax.data import statistics
from audiolm_jax.paths import Location
from audiolm_jax.storage import checkpoints

log = logging.getLogger(__name__)


def on_corpus(seconds: float, too_little: Mapping[float, str]) -> None:
    if short_of := [minutes for minutes in too_little if seconds / 60 < minutes]:
        log.warning(
            "The corpus has %.1f minutes of audio, and this recipe is for %g or more. Expect %s.",
            seconds / 60,
            max(short_of),
            too_little[min(short_of)],
        )


def on_stage(name: str, model_dir: Location) -> None:
    """Of the checkpoint that export takes."""
    best, last = checkpoints.find(model_dir, usual=checkpoints.best), checkpoints.find(model_dir)
    if not (held_out := best.held_out()):
        log.warning("The %s stage has no held-out loss, so nothing shows that it has learnt.", name)
        return
    gain = 1 - held_out.loss / held_out.unigram_loss
    text = (
        f"The {name} stage needs {held_out.loss:.2f} nats a held-out token, {abs(gain):.0%} "
        f"{'fewer' if gain > 0 else 'more'} than a unigram model's {held_out.unigram_loss:.2f}."
    )
    if best != last:
        text += f" That is at step {best.step:,}: it was worse by step {last.step:,}."
    if 100 * gain < statistics.NEXT_TO_NOTHING:
        log.warning("%s Expect noise from it. It needs more audio or more steps.", text)
    else:
        log.info("%s", text)
