"""SoundStorm's training mask and loss."""

import functools
import math

import jax
import numpy as np
import pytest
from builders import random_stage, random_tokens, soundstorm_spec

from audiolm_jax.layers.dropout import split_keys
from audiolm_jax.models import masking
from audiolm_jax.models.soundstorm import MASK, SoundStorm

DRAWS, LENGTH, FRAMES = 40_000, 40, 50


@functools.cache
def draws(groups, levels):
    keys = jax.random.split(jax.random.key(0), DRAWS)
    draw = jax.jit(jax.vmap(lambda key: masking.training_mask(key, LENGTH, (groups, levels, FRAMES))))
    return jax.device_get(draw(keys))


def assert_uniform(values, count):
    np.testing.assert_allclose(np.bincount(values, minlength=count) * count / len(values), 1, atol=0.15)


def test_the_mask_hides_part_of_a_uniform_level_and_all_finer_ones_after_a_uniform_prompt():
    level, hidden = draws(4, 1)
    hidden = hidden[:, :, 0]
    assert_uniform(level, 4)
    assert not hidden[np.arange(4) < level[:, None]].any()
    assert not hidden[..., LENGTH:].any()
    level, hidden = level[level < 3], hidden[level < 3, :, :LENGTH]  # where the last level shows the prompt
    prompt = hidden[:, -1].argmax(-1)
    assert_uniform(prompt, LENGTH)
    after = np.arange(LENGTH) >= prompt[:, None]
    assert ((hidden == after[:, None]) | (np.arange(4) <= level[:, None])[..., None]).all()
    assert not (hidden & ~after[:, None]).any()

    # Given the prompt, the count is binomial in p = cos(u). That gives these odds of each count out of 10.
    odds = np.cos((np.arange(1000) + 0.5) * np.pi / 2000)
    expected = [math.comb(10, n) * (odds**n * (1 - odds) ** (10 - n)).mean() for n in range(11)]
    counts = hidden[np.arange(len(level)), level, -10:].sum(-1)[prompt <= LENGTH - 10]
    np.testing.assert_allclose(np.bincount(counts) / len(counts), expected, atol=0.01)


def test_the_flat_mask_treats_all_levels_alike_and_apart():
    group, hidden = draws(1, 4)
    assert not group.any()
    after_the_prompt = np.arange(1, LENGTH + 1) / LENGTH
    np.testing.assert_allclose(hidden[:, 0, :, :LENGTH].mean(0) - 2 / np.pi * after_the_prompt, 0, atol=0.01)
    assert hidden[:, 0, :2, LENGTH - 1].all(-1).mean() == pytest.approx(0.5, abs=0.01)  # the mean of cos^2


@pytest.fixture(scope="module", params=[False, True], ids=["summed", "flat"])
def model(request):
    return random_stage(soundstorm_spec(flat=request.param))


def examples(tokens, lengths):
    rng = np.random.default_rng(0)
    return [tokens.example(random_tokens(tokens, n, rng), 0, n) for n in lengths]


@jax.jit
def logits_of(model, canvas, group):
    return model.logits(model.tables(), canvas, group)


def test_the_loss_covers_the_hidden_tokens_of_the_group_in_hand_alone(model):
    tokens, keys = model.spec.tokens, jax.random.split(jax.random.key(1), 8)
    batch = tokens.batch(examples(tokens, [12, 1, 7, 12, 9, 3, 11]), 8)
    true = model.canvas(batch)
    draw = jax.vmap(masking.training_mask, (0, 0, None))
    group, hidden = draw(split_keys(keys, 2)[0], true.valid.sum(-1), true.ids.shape[1:])
    assert (true.hiding(hidden).ids[hidden] == MASK).all()
    nats = []
    for row, own in enumerate(group):
        log_probs = np.asarray(jax.nn.log_softmax(logits_of(model, true.hiding(hidden), own)[row]))
        labels = tokens.target.codes(np.asarray(true.ids[row, own]))
        nats += [-log_probs[at][labels[at]] for at in zip(*np.nonzero(hidden[row, own]), strict=True)]
    _, metrics = jax.jit(SoundStorm.loss)(model, batch, keys)
    assert metrics["loss"] == pytest.approx((sum(nats), len(nats)), rel=1e-5)
    assert sum(x.weight for name, x in metrics.items() if "level" in name) == len(nats) > 10


def test_the_held_out_loss_counts_every_token_once(model):
    tokens = model.spec.tokens
    _, metrics = jax.jit(SoundStorm.loss)(model, tokens.batch(examples(tokens, [12, 5]), 3), None)
    levels = range(5)[tokens.target.columns]
    assert {name: x.weight for name, x in metrics.items()} == {
        "loss": 17 * len(levels),
        **{f"loss_level_{level}": 17 for level in levels},
    }


def test_padding_changes_no_valid_frame_and_the_future_changes_the_past(model):
    tokens, first = model.spec.tokens, np.array(0)
    long = model.canvas(tokens.batch(examples(tokens, [12]), 1))
    short = jax.tree.map(lambda x: x[..., :7], long)
    padded = long._replace(valid=np.arange(12)[None] < 7)  # with real tokens in the padding
    alone = logits_of(model, short, first)
    np.testing.assert_allclose(logits_of(model, padded, first)[:, :, :7], alone, atol=1e-5)
    assert not np.allclose(logits_of(model, long, first)[:, :, 0], alone[:, :, 0], atol=1e-3)
