"""The default tokenizers on their real weights, which are downloaded once, and on the built-in corpus."""

import numpy as np
import pytest
import transformers
from references import check_codec, check_features, check_wav2vec2

import audiolm_jax
from audiolm_jax.data import fidelity, spoken_grammar
from audiolm_jax.data.corpus import scan
from audiolm_jax.data.grammar import Grammar
from audiolm_jax.data.voices import VOICES
from audiolm_jax.evaluation import recogniser
from audiolm_jax.storage.pretrained import Pretrained
from audiolm_jax.tokenizers.ctc import CtcModel


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spoken")
    spoken_grammar.speak(folder, clips=3)
    assert spoken_grammar.is_spoken(folder)
    return [recording for split in scan(folder).splits.values() for recording in split]


def test_each_voice_speaks_sentences_of_the_grammar(recordings):
    assert {recording.speaker for recording in recordings} == set(VOICES)
    for recording in recordings:
        words = recording.read().transcript.lower().replace(".", "").split()
        assert set(words) <= Grammar().words
        assert 1.5 < len(words) / recording.seconds() < 4.5


def test_no_sentence_comes_twice():
    sentences = spoken_grammar.corpus_sentences(3 * spoken_grammar.MOST_CLIPS)
    assert len({*sentences, *spoken_grammar.reserved_sentences()}) == 3 * spoken_grammar.MOST_CLIPS + 300


def test_w2v_bert_matches_transformers(recordings):
    name = "facebook/w2v-bert-2.0"
    check_features(
        audiolm_jax.load_encoder(name, layer=15),
        name,
        15,
        [audiolm_jax.read_audio(recordings[0].path, 16000)],
    )


def test_wav2vec2_matches_transformers_and_hears_the_same_words(recordings):
    name, wave = recogniser.DEFAULT, audiolm_jax.read_audio(recordings[0].path, 16000)
    check_wav2vec2(audiolm_jax.load_encoder(name, layer=12), name, 12, [wave])
    heard = CtcModel(Pretrained(name)).transcribe(wave)
    assert heard == transformers.pipeline("automatic-speech-recognition", name)(wave)["text"]
    assert len(heard.split()) > 8


def test_mimi_has_a_high_fidelity_on_speech(recordings):
    codec = audiolm_jax.load_codec("kyutai/mimi")
    wave = audiolm_jax.read_audio(recordings[0].path, 24000)
    assert fidelity.fidelity(wave, codec.decode(codec.encode(wave, 12)), 24000) > 0.85


def test_mimi_matches_transformers(recordings):
    codec = audiolm_jax.load_codec("kyutai/mimi")
    assert (codec.sample_rate, codec.frame_rate, codec.levels, codec.codebook_size) == (24000, 12.5, 32, 2048)
    wave = np.concatenate([audiolm_jax.read_audio(recording.path, 24000) for recording in recordings])
    check_codec(codec, "kyutai/mimi", 12, [wave[: 11 * 24000 + 77]])  # longer than its attention's window
