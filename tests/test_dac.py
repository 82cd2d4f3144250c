import numpy as np
import pytest
import torch
import transformers
from builders import melody, random_dac

import audiolm_jax

HOP = 320


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return random_dac(tmp_path_factory.mktemp("dac"))


def check_dac(folder, lengths):
    codec, reference = audiolm_jax.load_codec(folder), transformers.DacModel.from_pretrained(folder).eval()
    waves = [melody(10, 16000)[:samples] for samples in lengths]
    for wave, codes in zip(waves, codec.encode_batch(waves), strict=True):
        with torch.no_grad():
            expected = reference.encode(
                torch.tensor(np.pad(wave, (0, -len(wave) % HOP)))[None, None]
            ).audio_codes
            sound = reference.decode(audio_codes=expected[:, :4]).audio_values[0].numpy()
        expected = expected[0].T.numpy()
        assert codes.shape == expected.shape == (-(-len(wave) // HOP), 12)
        assert (codes == expected).mean() > 0.995
        np.testing.assert_allclose(codec.decode(expected[:, :4]), np.pad(sound, (0, 8)), atol=1e-4)
    assert (len(np.unique(codes)) > 16, 0.01 < sound.std() < 0.9) == (True, True)


def test_it_matches_transformers_whole_though_it_runs_in_windows(folder):
    check_dac(folder, [1, HOP, HOP + 1, 200 * HOP, 200 * HOP + 1, 450 * HOP])


def test_neighbours_in_a_batch_change_no_token(folder, monkeypatch):
    codec, waves = (
        audiolm_jax.load_codec(folder),
        [melody(seconds, 16000, seed=1) for seconds in (0.3, 4.5, 1)],
    )
    alone = [codec.encode(wave) for wave in waves]
    monkeypatch.setattr("audiolm_jax.runtime.on_cpu", lambda: False)
    np.testing.assert_equal(codec.encode_batch(waves), alone)
    assert (codec.frame_rate, codec.encode(np.zeros(0)).shape) == (50, (0, 12))
