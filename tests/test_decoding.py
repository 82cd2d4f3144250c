import functools

import jax
import numpy as np
import pytest
from builders import VARIANTS, random_stage, random_tokens, stage_spec, token_layout
from scipy.spatial.distance import pdist

from audiolm_jax.generation import decoding
from audiolm_jax.generation.decoding import Decoder, Window
from audiolm_jax.generation.sampling import Settings, pulled, sample
from audiolm_jax.models import code_table
from audiolm_jax.models.layout import END
from audiolm_jax.models.stage import Stage

PLAIN = Settings(1.0, 0, 1.0)
FRAMES = 150  # every sequence is longer than the band


@functools.cache
def model(stage, layout, dtype="float32"):
    built = random_stage(stage_spec(token_layout(stage, layout, FRAMES), dtype))
    return built, Decoder(built)


def window(tokens, known_frames, frames, seed, earliest_end=None):
    segment = random_tokens(tokens, FRAMES, np.random.default_rng(seed))
    example = tokens.example(segment, 0, FRAMES - seed)
    example["targets"] = example["targets"][: known_frames * tokens.target.levels]
    return Window(example, frames, earliest_end)


def keys(*numbers):
    return np.array([[0, number] for number in numbers], np.uint32)


@pytest.mark.parametrize(
    ("stage", "layout", "dtype"),
    [*((*variant, "float32") for variant in VARIANTS), ("coarse", "paper", "bfloat16")],
)
def test_cached_equals_teacher_forced(stage, layout, dtype):
    built, decoder = model(stage, layout, dtype)
    tokens = decoder.tokens
    windows = [
        window(tokens, known, FRAMES - known - seed, seed) for seed, known in enumerate((0, 1, 70, 120))
    ]
    decoded = decoder(windows, keys(0, 1, 2, 3), PLAIN)
    examples = [
        w.known | {"targets": np.append(w.known["targets"], tokens.target.ids(new.codes))}
        for w, new in zip(windows, decoded, strict=True)
    ]
    log_probs = np.asarray(jax.nn.log_softmax(jax.jit(Stage.target_logits)(built, tokens.batch(examples, 4))))
    for row, (w, new) in enumerate(zip(windows, decoded, strict=True)):
        assert new.durations.sum() >= w.frames > new.durations[:-1].sum() - 1e-3
        positions = len(w.known["targets"]) + np.arange(new.codes.size)
        expected = log_probs[row, positions, new.codes.ravel()]
        np.testing.assert_allclose(new.log_probs.ravel(), expected, atol=1e-4 if dtype == "float32" else 5e-2)


@pytest.mark.parametrize(
    ("stage", "layout"), [("semantic", "aligned"), ("coarse", "paper"), ("fine", "aligned")]
)
def test_batched_equals_alone(stage, layout):
    _, decoder = model(stage, layout)
    windows = [window(decoder.tokens, known, 40 - seed, seed) for seed, known in enumerate((0, 9, 100))]
    for row, together in enumerate(decoder(windows, keys(0, 1, 2), PLAIN)):
        (alone,) = decoder([windows[row]], keys(row), PLAIN)
        np.testing.assert_array_equal(together.codes, alone.codes)
        np.testing.assert_array_equal(together.durations, alone.durations)


def test_new_prompts_lengths_and_settings_compile_nothing():
    _, decoder = model("coarse", "paper")
    decoder([window(decoder.tokens, 0, 5, 0)], keys(0), PLAIN)
    compiled = decoding.compiled_loop()._cache_size()
    decoder([window(decoder.tokens, 31, 77, 5, earliest_end=3)], keys(9), Settings(0.0, 3, 0.5))
    assert decoding.compiled_loop()._cache_size() == compiled


def test_a_unit_never_follows_itself():
    _, decoder = model("semantic", "aligned")
    start = window(decoder.tokens, 5, 140, 0)
    (new,) = decoder([start], keys(0), Settings(0.0, 0, 1.0))
    assert np.diff(np.append(start.known["targets"][-1], decoder.tokens.target.ids(new.codes))).all()


@pytest.mark.parametrize(
    ("end_logit", "earliest", "frames"), [(1e4, 0, 0), (1e4, 7, 7), (1e4, None, 20), (-1e4, 0, 20)]
)
def test_the_end_comes_first_between_frames_or_never(end_logit, earliest, frames):
    built = random_stage(stage_spec(token_layout("coarse", "paper", FRAMES)))
    # The first feature is then positive at every position, and the end's head reads that alone.
    built.transformer.final_norm.scale[...] = np.eye(32, dtype=np.float32)[0]
    built.transformer.blocks.out.weight[...] *= 0
    built.transformer.blocks.down.weight[...] *= 0
    for embedding in (built.special_embedding, built.level_embedding, built.source_embedding.weight):
        embedding[...] += 10
    built.end_head[...] = np.eye(32, dtype=np.float32)[0] * end_logit
    decoder = Decoder(built)
    (new,) = decoder([window(decoder.tokens, 0, 20, 0, earliest)], keys(0), PLAIN)
    assert new.codes.shape == (frames, 2)
    assert END not in decoder.tokens.target.ids(new.codes)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (Settings(1.0, 0, 1.0), [1, 4, 2, 3]),
        (Settings(0.5, 0, 1.0), [1, 16, 4, 9]),
        (Settings(0.0, 0, 1.0), [0, 1, 0, 0]),
        (Settings(1.0, 3, 1.0), [0, 4, 2, 3]),
        (Settings(1.0, 99, 1.0), [1, 4, 2, 3]),
        (Settings(1.0, 0, 0.65), [0, 4, 0, 3]),
        (Settings(1.0, 0, 1e-9), [0, 1, 0, 0]),
        (Settings(1.0, 2, 0.5), [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_its_settings(settings, expected):
    draws = 20_000
    logits = np.tile(np.append(np.log([1, 4, 2, 3]), -np.inf), (draws, 1))
    drawn = jax.jit(sample)(logits, jax.random.split(jax.random.key(0), draws), settings)
    shares, odds = np.bincount(drawn, minlength=5) / draws, np.append(expected, 0) / sum(expected)
    np.testing.assert_allclose(shares, odds, atol=0.015)
    assert not shares[odds == 0].any()


@pytest.mark.parametrize(
    ("temperature", "spread", "expected"), [(1, 1, [0, 4]), (1, 0, [3, 3]), (1, 0.35, [2, 3]), (0, 0, [4, 4])]
)
def test_a_code_is_pulled_towards_the_mean_of_its_distribution(temperature, spread, expected):
    """Five codes on a line, whose mean is at 2.8."""
    logits = np.tile(np.log([0.3, 1e-9, 1e-9, 1e-9, 0.7]), (2, 1))
    settings = Settings(temperature, 0, 1.0, spread)
    assert pulled(np.array([0, 4]), logits, np.arange(5.0)[:, None], settings).tolist() == expected


def test_a_model_s_features_give_back_the_distances_between_its_codes():
    vectors = np.random.default_rng(0).normal(size=(2, 40, 6)) * [9, 3, 1, 1, 0.5, 0.1] + 5
    found = code_table.unwhitened(code_table.CodeVectors(code_table.features(vectors)))
    for level in range(2):
        ratios = pdist(found[level]) / pdist(vectors[level])
        np.testing.assert_allclose(ratios, ratios[0], rtol=1e-4)
