"""SoundStorm's passes and loop, and the flat variant's public functions."""

import functools
import math

import jax
import numpy as np
import pytest
from builders import random_stage, random_tokens, slow, soundstorm_spec

from audiolm_jax import soundstorm
from audiolm_jax.errors import UserError
from audiolm_jax.generation import masked_decoding, windows
from audiolm_jax.generation.masked_decoding import MaskedDecoder, Network
from audiolm_jax.generation.sampling import Settings
from audiolm_jax.layers.linear import jit_for_decoding
from audiolm_jax.models import masking
from audiolm_jax.models.soundstorm import MASK, SoundStorm
from audiolm_jax.training.config import TrainerConfig
from audiolm_jax.training.optimizers import OptimizerConfig
from audiolm_jax.training.steps import make_steps

FRAMES, SAMPLED = 12, Settings(1.0, 0, 1.0)
KEYS = np.arange(8, dtype=np.uint32).reshape(4, 2)
EITHER = pytest.mark.parametrize("flat", [False, True], ids=["summed", "flat"])


@functools.cache
def model_of(flat):
    return random_stage(soundstorm_spec(flat))


def window(tokens, prompt, frames, seed=0):
    example = tokens.example(random_tokens(tokens, frames, np.random.default_rng(seed)), 0, frames)
    return windows.Window(
        example | {"targets": example["targets"][: prompt * tokens.target.levels]}, frames - prompt
    )


def cosine(count, done, passes):
    return math.floor(count * math.cos(math.pi / 2 * done / passes) + 1e-9)


def test_the_schedule_is_the_cosine_s():
    cases = np.array(
        [(n, done, of) for n in (0, 1, 2, 10, 500) for of in (1, 3, 16) for done in range(1, of + 1)]
    )
    assert masking.left_hidden(*cases.T).tolist() == [cosine(*case) for case in cases]


@EITHER
def test_each_pass_fixes_its_count_of_the_surest_and_the_passes_make_the_loop(flat):
    model, passes, spans = model_of(flat), (5,) if flat else (5, 3), [(0, 12), (4, 11)]
    tokens, network, target = model.spec.tokens, masked_decoding.prepared(model), model.spec.tokens.target
    asked = [window(tokens, *span, seed=row) for row, span in enumerate(spans)]
    start = canvas = model.canvas(tokens.batch([x.known for x in asked], 2), np.array([12, 11]))
    count = np.array([(frames - prompt) * model.spec.groups[1] for prompt, frames in spans])
    predict, not_greedy = jax.jit(lambda x, group: jax.nn.softmax(model.logits(model.tables(), x, group))), 0
    for group, total in enumerate(model.spec.schedule(passes)):
        for done in range(total):
            odds, before = np.asarray(predict(canvas, np.array(group))), np.asarray(canvas.ids)
            canvas = jit_for_decoding(Network.refine)(
                network, canvas, group, done, total, count, KEYS[:2], SAMPLED
            )
            after, hidden = np.asarray(canvas.ids), np.asarray(masked_decoding.hidden_in(canvas, group))
            changed = after != before
            assert (before[changed] == MASK).all()
            assert changed.sum() == changed[:, group].sum()
            assert hidden.sum((1, 2)).tolist() == [cosine(n, done + 1, total) for n in count]
            fixed = changed[:, group]
            greedy = target.codes(after[:, group])[fixed] == odds.argmax(-1)[fixed]
            assert greedy.all() or done + 1 < total
            not_greedy += (~greedy).sum()
            for row in range(2) if flat else ():  # its confidence does not depend on the draw
                assert odds[row].max(-1)[fixed[row]].min() >= odds[row].max(-1)[hidden[row]].max(initial=0)
    assert not_greedy
    np.testing.assert_array_equal(canvas.source, start.source)
    looped = MaskedDecoder(model)(asked, KEYS[:2], SAMPLED._replace(passes=passes))
    for ids, (prompt, frames), decoded in zip(after.reshape(2, -1, FRAMES), spans, looped, strict=True):
        np.testing.assert_array_equal(ids.T[prompt:frames], target.ids(decoded.codes))


def test_the_paper_s_confidence_is_that_of_the_token_drawn(monkeypatch):
    """Even frames are sure of code 0 at 60% and odd ones at 50%. Any other draw has at most 8%."""
    model = model_of(False)
    top = np.where(np.arange(FRAMES) % 2, 0.5, 0.6)[:, None]
    logits = np.log(np.hstack([top, (1 - top) / 7 * np.ones(7)]), dtype=np.float32)
    monkeypatch.setattr(SoundStorm, "logits", lambda *_: jax.numpy.asarray(logits)[None, None])
    tokens, network = model.spec.tokens, masked_decoding.prepared(model)
    canvas = model.canvas(tokens.batch([window(tokens, 0, FRAMES).known], 1), np.array([FRAMES]))
    # The same pass, with ever fewer to leave hidden, shows the order in which it would fix them.
    refine = jax.jit(lambda count: network.refine(canvas, 0, 0, 100, count, KEYS[:1], SAMPLED).ids[0, 0, 0])
    ids = np.array([refine(np.array([count])) for count in range(FRAMES, 0, -1)])
    sureness = logits[np.arange(FRAMES), tokens.target.codes(ids[-1])]
    assert (ids != MASK).sum(1).tolist() == list(range(1, FRAMES + 1))
    assert (np.diff(sureness[(ids == MASK).sum(0).argsort()]) <= 0).all()
    assert len(set(sureness)) > 2


@EITHER
def test_a_batch_equals_its_windows_alone_and_neither_length_nor_schedule_compiles(flat):
    decoder, loop = MaskedDecoder(model_of(flat)), jit_for_decoding(Network.loop)
    asked = [window(decoder.tokens, *span, seed=row) for row, span in enumerate([(0, 1), (3, 12), (6, 7)])]
    together, compiled = decoder(asked, KEYS[:3], SAMPLED), loop._cache_size()
    for row, decoded in enumerate(together):
        np.testing.assert_array_equal(decoded.codes, decoder([asked[row]], KEYS[row, None], SAMPLED)[0].codes)
    decoder([asked[1]], KEYS[:1], Settings(0.5, 3, 0.9, 0.5, (7,)))
    assert loop._cache_size() == compiled


def test_buckets_are_few_and_waste_little():
    lengths = np.arange(1, 1501)
    buckets = np.array([masked_decoding.bucket(int(n), 1500) for n in lengths])
    assert ((lengths <= buckets) & (buckets <= np.clip(1.25 * lengths, 64, 1500))).all()
    assert len(set(buckets)) < 20


@pytest.mark.parametrize("flat", [False, slow(True)])
def test_a_made_up_voice_is_learnt_and_kept_far_past_the_window(flat):
    """Each level follows from the conditioning and from a voice, which only the prompt tells."""
    spec, rng = soundstorm_spec(flat, frames=6, heads=2), np.random.default_rng(0)
    tokens = spec.tokens

    def segment(frames):
        semantic, voice = rng.integers(8, size=(2 * frames, 1)), np.full(frames, rng.integers(4))
        early, late = semantic[0::2, 0], semantic[1::2, 0]
        acoustic = np.column_stack([early, voice, 7 - early, 2 * voice, 3 * (early if flat else late)]) % 8
        return {"semantic": semantic, "acoustic": acoustic}

    config = TrainerConfig(300, 16, OptimizerConfig(base_learning_rate=1e-2, warmup_steps=30))
    steps, key = make_steps(spec.build, config), jax.random.key(0)
    state = steps.initial(key, {})
    for step in range(config.train_steps):
        batch = tokens.batch([tokens.example(segment(6), 0, 6) for _ in range(16)], 16)
        state, _ = steps.train(state, batch, key, step)
    new = [segment(20) for _ in range(8)]
    sources = [x[tokens.source.stream][:, tokens.source.columns] for x in new]
    answers = [x["acoustic"][:, tokens.target.columns] for x in new]
    plans = [windows.aligned_plan(tokens, x, y[:2], 20) for x, y in zip(sources, answers, strict=True)]
    decoder = MaskedDecoder(spec.with_weights(state.weights))
    assert (
        sum(map(np.array_equal, windows.complete(decoder, plans, [[0]] * 8, SAMPLED), answers, strict=True))
        >= 7
    )


@pytest.fixture(scope="module")
def flat():
    sizes = {"codebooks": 4, "codebook_size": 9, "width": 16, "layers": 1, "heads": 2, "kernel": 4}
    return soundstorm.build(**sizes, steps=4, window=80)


@pytest.mark.parametrize("shape", [(3, 4, 10), (3, 40)])
def test_the_public_step_repeated_equals_the_public_loop(flat, shape):
    first = np.random.default_rng(0).integers(9, size=(3, 10))
    whole = soundstorm.generate(flat, first, seed=3)
    tokens = np.pad(first[:, None], ((0, 0), (0, 3), (0, 0)), constant_values=-1).reshape(shape)
    mask = tokens < 0
    assert soundstorm.logits(flat, tokens, mask).shape == (3, 30, soundstorm.output_size(flat)) == (3, 30, 9)
    for step in range(4):
        tokens, mask = soundstorm.refine(flat, tokens, mask, step, seed=3)
        assert mask.sum() == 3 * cosine(30, step + 1, 4)
        np.testing.assert_array_equal(tokens < 0, mask)
    np.testing.assert_array_equal(tokens.reshape(3, 4, 10), whole)
    np.testing.assert_array_equal(whole[:, 0], first)
    assert whole.max() < 9
    assert not np.array_equal(whole, soundstorm.generate(flat, first, seed=4))


def test_the_public_step_follows_the_schedule_of_any_first_mask(flat):
    rng = np.random.default_rng(0)
    tokens = rng.integers(9, size=(2, 4, 10))
    mask = (rng.random(tokens.shape) < 0.5) & (np.arange(4) > 0)[:, None]
    new, left = soundstorm.refine(flat, tokens, mask, 0, steps=2, first_mask=mask)
    assert left.sum((1, 2)).tolist() == [cosine(n, 1, 2) for n in mask.sum((1, 2))]
    np.testing.assert_array_equal(new[~mask], tokens[~mask])


ZEROS = np.zeros((1, 4, 5), int)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: soundstorm.generate(model, [[0, 9]]), "from 0 to 8"),
        (lambda model: soundstorm.generate(model, [0, 1]), r"must be \[batch, frames\]"),
        (lambda model: soundstorm.generate(model, [[0]], steps=0), "Bad steps"),
        (lambda model: soundstorm.refine(model, ZEROS, ZEROS == 0, 0), "nothing of codebook 0"),
        (lambda model: soundstorm.refine(model, ZEROS, ZEROS > 0, 4), "from 0 to 3"),
        (lambda model: soundstorm.refine(model, ZEROS[:, :3], ZEROS > 0, 0), r"\[batch, 4, frames\]"),
        (lambda model: soundstorm.logits(model, np.zeros((1, 324), int), ZEROS > 0), "takes 80 at once"),
        (lambda _: soundstorm.build(width=24), "even depth"),
        (lambda _: soundstorm.build(dropout=1), "dropout_rate"),
        (lambda _: soundstorm.build(codebooks=1), "at least 2"),
    ],
)
def test_bad_arguments_are_refused(flat, call, cause):
    with pytest.raises(UserError, match=cause):
        call(flat)
