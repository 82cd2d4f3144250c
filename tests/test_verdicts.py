"""What would end in noise is named before it does."""

import numpy as np
import pytest
from builders import melody

from audiolm_jax.cli.main import execute
from audiolm_jax.data.fidelity import LEAST, fidelity
from audiolm_jax.errors import UserError
from audiolm_jax.pipeline import verdicts


def test_fidelity_needs_more_than_the_loudness_and_colour():
    wave, rng = melody(4, 16000) * np.hanning(64000).astype(np.float32), np.random.default_rng(0)
    assert fidelity(wave, 0.5 * wave, 16000) == pytest.approx(1)
    for made in (0 * wave, np.abs(wave) * rng.normal(size=len(wave)), wave[::-1]):
        assert fidelity(wave, made.astype(np.float32), 16000) < LEAST


def test_a_codec_that_makes_noise_is_refused_before_anything_is_written(corpus_dir, codec_dir, tmp_path):
    flags = [f"--audio={corpus_dir}", f"--codec={codec_dir}", "--levels=6", f"--out={tmp_path / 'records'}"]
    with pytest.raises(UserError, match="does not reconstruct this audio at 6 levels"):
        execute(["tokenize", *flags])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("minutes", "expected"), [(4, "Expect noise."), (5, "Expect babble."), (60, None)])
def test_a_small_corpus_is_told_what_to_expect(minutes, expected, caplog):
    verdicts.on_corpus(60 * minutes, {60: "babble", 5: "noise"})
    assert caplog.messages[0].endswith(f"is for 60 or more. {expected}") if expected else not caplog.messages
