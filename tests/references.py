"""Compares the ported tokenizers with transformers, in float32."""

import numpy as np
import torch
import transformers


def check_features(encoder, name, layer, waves):
    reference = transformers.Wav2Vec2BertModel.from_pretrained(name, num_hidden_layers=layer).eval()
    for wave in waves:
        # The port completes its last window with zeros, so that it gives its full rate.
        padded = np.pad(wave, (0, 240))[: len(wave) // 320 * 320 + 240]
        inputs = transformers.SeamlessM4TFeatureExtractor()(padded, sampling_rate=16000, return_tensors="pt")
        with torch.no_grad():
            expected = reference(**inputs).last_hidden_state[0].numpy()
        features = encoder.features(wave)
        assert features.shape == expected.shape == (len(wave) // 320, encoder.width)
        assert np.linalg.norm(features - expected) < 1e-3 * np.linalg.norm(expected)


def check_codec(codec, name, levels, waves):
    reference = transformers.MimiModel.from_pretrained(name).eval()
    for wave in waves:
        with torch.no_grad():
            expected = reference.encode(torch.tensor(wave)[None, None], num_quantizers=levels).audio_codes
            sound = reference.decode(expected).audio_values[0, 0].numpy()
        codes = codec.encode(wave, levels=levels)
        assert codes.shape == (-(-len(wave) // 1920), levels)
        assert (codes == expected[0].T.numpy()).mean() >= 0.99
        error = codec.decode(expected[0].T.numpy()) - sound
        assert np.linalg.norm(error) < 10 ** (-40 / 20) * np.linalg.norm(sound)
