import json
import shutil

import numpy as np
import pytest
from builders import melody, small_mimi
from references import check_codec, check_features

import audiolm_jax
from audiolm_jax.errors import UserError
from audiolm_jax.storage import tensors
from audiolm_jax.tokenizers import kmeans
from audiolm_jax.tokenizers.semantic import load_semantic

HOP = 1920


@pytest.fixture(scope="module")
def codec(codec_dir):
    return audiolm_jax.load_codec(codec_dir)


@pytest.fixture(scope="module")
def encoder(encoder_dir):
    return audiolm_jax.load_encoder(encoder_dir, layer=2)


def test_features_match_transformers(encoder, encoder_dir):
    check_features(encoder, encoder_dir, 2, [melody(seconds, 16000) for seconds in (0.08, 1, 3.33)])


def test_the_codec_matches_transformers_whole_though_it_runs_in_chunks(codec, codec_dir):
    wave = melody(7, 24000)
    check_codec(
        codec, codec_dir, 6, [wave[:samples] for samples in (1, HOP - 1, HOP, HOP + 1, 20 * HOP + 1, None)]
    )
    assert len(np.unique(codec.encode(wave, levels=6))) > 16


@pytest.mark.parametrize("levels", [1, 8])
def test_any_number_of_levels_round_trips(codec, levels):
    wave = melody(1, 24000)
    codes = codec.encode(wave, levels=levels)
    np.testing.assert_array_equal(codes[:, :6], codec.encode(wave, levels=6)[:, :levels])
    assert codec.decode(codes).shape == (13 * HOP,)


def test_neighbours_in_a_batch_change_no_token(codec, encoder, monkeypatch):
    monkeypatch.setattr("audiolm_jax.runtime.on_cpu", lambda: False)  # where batches hold many clips
    waves = [melody(seconds, 16000, seed) for seed, seconds in enumerate((0.3, 1.1, 0.9, 2.5))]
    for wave, codes, features in zip(
        waves, codec.encode_batch(waves, 6), encoder.features_batch(waves), strict=True
    ):
        np.testing.assert_array_equal(codes, codec.encode(wave, 6))
        np.testing.assert_array_equal(features, encoder.features(wave))


def test_the_semantic_tokenizer_gives_its_full_rate_at_any_length(semantic_dir):
    tokens = load_semantic(semantic_dir).encode_batch([melody(seconds, 16000) for seconds in (0.04, 1, 31)])
    assert [len(row) for row in tokens] == [1, 25, 775]
    assert set(tokens[-1]) == set(range(16))


def test_kmeans_finds_planted_clusters_whatever_each_dimension_s_scale():
    rng = np.random.default_rng(0)
    truth = rng.integers(12, size=3000)
    features = (rng.normal(size=(12, 20))[truth] + rng.normal(0, 0.05, (3000, 20))) * np.logspace(-3, 3, 20)
    features = np.column_stack([features, np.ones(3000)]).astype(np.float32)
    assigned = kmeans.fit(features, 12, seed=0).assign(features)
    assert len(set(zip(truth, assigned, strict=True))) == len(set(assigned)) == 12


def test_centroids_from_another_layer_are_refused(semantic_dir, tmp_path):
    folder = shutil.copytree(semantic_dir, tmp_path / "semantic")
    manifest = json.loads((folder / "semantic.json").read_text())
    (folder / "semantic.json").write_text(json.dumps(manifest | {"layer": 1}))
    with pytest.raises(UserError, match="not the ones that were fitted together"):
        load_semantic(folder)


def test_the_fingerprint_follows_the_weights_and_not_the_folder(codec, tmp_path):
    codec.save(tmp_path / "copy")
    assert audiolm_jax.load_codec(tmp_path / "copy").fingerprint == codec.fingerprint
    assert audiolm_jax.load_codec(small_mimi(tmp_path / "other", seed=1)).fingerprint != codec.fingerprint


def test_missing_weights_are_never_filled_in(codec_dir, tmp_path):
    folder = shutil.copytree(codec_dir, tmp_path / "codec")
    weights = tensors.read(folder / "model.safetensors")
    del weights["upsample.conv.weight"]
    tensors.write(folder / "model.safetensors", weights)
    with pytest.raises(UserError, match=r"lack upsample\.conv\.weight"):
        audiolm_jax.load_codec(folder)


def test_bad_arguments_name_their_cause(codec, encoder, encoder_dir):
    for call, cause in [
        (lambda: codec.encode(np.zeros((2, 100), np.float32)), "mono"),
        (lambda: codec.encode(np.zeros(100, np.int16)), "floats"),
        (lambda: codec.encode(np.zeros(100), levels=9), "1 to 8 levels"),
        (lambda: codec.decode(np.array([[32]])), "0 to 31"),
        (lambda: codec.decode(np.array([[-1]])), "0 to 31"),
        (lambda: encoder.features(np.zeros(31 * 16000)), "to 30 s"),
        (lambda: audiolm_jax.load_encoder(encoder_dir, layer=4), "no layer 4"),
        (lambda: audiolm_jax.load_codec(encoder_dir), "no known codec"),
        (lambda: audiolm_jax.load_codec("/no/such/folder"), "neither a folder nor a hub name"),
    ]:
        with pytest.raises(UserError, match=cause):
            call()
