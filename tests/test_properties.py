"""Seeded random cases of the token layout, crops, masks and time grid, and of spoilt input to the parsers."""

import contextlib
import json
import random
import shutil
from fractions import Fraction

import jax
import numpy as np
import pytest
from builders import STORED, random_tokens

from audiolm_jax import audio, timegrid
from audiolm_jax.cli.gin_statements import Reader
from audiolm_jax.cli.main import parse
from audiolm_jax.data import abx_items, corpus, segments, slm21
from audiolm_jax.data.tasks import Task, TaskConfig
from audiolm_jax.errors import UserError
from audiolm_jax.generation.parts import Parts
from audiolm_jax.models import masking
from audiolm_jax.models.layout import END, PAD, STAGES, runs
from audiolm_jax.storage import riegeli
from audiolm_jax.storage.records import Records, Stream

RATES = [Fraction(25, 2), Fraction(25), Fraction(50), Fraction(75)]


def test_any_layout_s_example_fits_its_shapes_and_gives_its_codes_back():
    for seed in range(300):
        pick, rng = random.Random(seed), np.random.default_rng(seed)
        stage, levels = pick.choice(STAGES), pick.randint(2, 9)
        streams = {
            "semantic": Stream(Fraction(25), 1, pick.randint(2, 40), ""),
            "acoustic": Stream(pick.choice(RATES), levels, pick.randint(2, 40), ""),
        }
        layout = "aligned" if stage == "soundstorm" else pick.choice(["paper", "aligned"])
        config = TaskConfig(stage, layout, pick.randint(1, levels - 1))
        tokens = config.tokens(streams, Fraction(2, 25) * pick.randint(2, 20))
        segment, target = random_tokens(tokens, 3 * tokens.frames, rng), tokens.target
        start = tokens.frames * pick.randint(0, 2)
        stop = start + pick.randint(1, tokens.frames)
        example, true = (
            tokens.example(segment, start, stop),
            segment[target.stream][start:stop, target.columns],
        )
        assert {name: x.shape[1:] for name, x in tokens.batch([example], 2).items()} == tokens.shapes
        ids = example["targets"][example["targets"] != END].reshape(-1, target.levels)
        np.testing.assert_array_equal(target.codes(ids), runs(true)[0] if stage == "semantic" else true)
        assert ((ids - target.first_id) // target.size == np.arange(target.levels)).all()
        given = example.get("inputs", example.get("conditioning", np.zeros(0)))
        assert ((given == PAD) | ((given > END) & (given < target.first_id))).all()


def test_any_crop_is_a_stretch_of_one_segment_and_tiles_cover_all_once():
    records = Records(STORED / "records")
    whole = [records.tokens("acoustic", "train", at)[:, :2] for at in range(len(records.lengths("train")))]
    for seed in range(30):
        task = Task(
            records, TaskConfig("coarse", coarse_levels=2, crop_seconds=random.Random(seed).uniform(0.1, 2))
        )

        def codes(example, task=task):
            return task.tokens.target.codes(example["targets"].reshape(-1, 2))

        np.testing.assert_array_equal(
            np.concatenate([codes(x) for x in task.tiles("train", 99)]), np.concatenate(whole)
        )
        for crop in map(codes, task.draws("train", seed, range(5))):
            assert any(
                np.array_equal(crop, x[at : at + task.tokens.frames]) for x in whole for at in range(len(x))
            )


def test_any_mask_spares_a_prompt_and_the_earlier_groups_and_hides_the_later_ones():
    lengths, keys = np.random.default_rng(0).integers(1, 21, 500), jax.random.split(jax.random.key(0), 500)
    draw = jax.jit(jax.vmap(lambda key, length: masking.training_mask(key, length, (4, 2, 20))))
    for length, group, hidden in zip(lengths, *jax.device_get(draw(keys, lengths)), strict=True):
        hidden = hidden[..., :length]
        assert not hidden[:group].any()
        if group < 3:
            after_prompt = hidden[-1, 0]
            assert after_prompt[-1] and (np.diff(after_prompt.astype(int)) >= 0).all()
            assert (hidden[group + 1 :] == after_prompt).all() and not hidden[..., ~after_prompt].any()


def test_any_time_on_any_grid_is_exact():
    rng = random.Random(0)
    for _ in range(2000):
        rate, frames = rng.choice([*RATES, 16000, 44100]), rng.randrange(10**5)
        assert timegrid.frames_within(float(Fraction(frames) / rate), rate) == frames
        assert timegrid.frames_covering(float(Fraction(frames) / rate), rate) == frames
        assert timegrid.convert(timegrid.convert(frames, rate, 48000), 48000, rate) == frames


def test_a_file_in_any_blocks_is_cut_into_pieces_that_join_up_on_the_grid():
    for seed in range(40):
        pick, rng = random.Random(seed), np.random.default_rng(seed)
        rate, grid = pick.choice([8000, 11025, 22050]), pick.choice(RATES)
        wave = rng.normal(size=pick.randint(rate // 4, 4 * rate)).astype(np.float32)
        blocks = [audio.Clip(x, rate) for x in np.split(wave, np.sort(rng.integers(len(wave), size=5)))]
        pieces = list(segments.cut(blocks, grid, longest_seconds=pick.uniform(0.3, 2)))
        np.testing.assert_array_equal(np.concatenate([x.clip.wave for x in pieces]), wave)
        assert [x.offset for x in pieces] == np.cumsum([0, *(x.steps for x in pieces[:-1])]).tolist()
        assert sum(x.steps for x in pieces) == len(wave) * grid // rate
        assert all(len(x.at(24000)) == x.steps * 24000 / grid for x in pieces)


def test_any_span_of_a_shard_reads_back_without_its_block_headers():
    rng = random.Random(0)
    file = rng.randbytes(200_000)
    content = riegeli.without_block_headers(file, 0)
    for _ in range(200):
        start, stop = sorted(rng.sample(range(len(content) + 1), 2))
        span = riegeli.span("", start, stop)
        assert riegeli.without_block_headers(file[span.start : span.stop], span.start) == content[start:stop]


def spoilt(text, rng):
    signs = [*"\"',;|\t\n\r\0 #=@%/\\[](){}-.09aé", "nan", "1e999", "null", "true", "[]", "{}", "\ufeff"]
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(text) + 1)
        text = (
            text[:at] + rng.choice([*signs, "", text[at // 2 : at]]) + text[at + rng.choice([0, 1, 1, 7]) :]
        )
    return text


GOLD = "id,filename,voice,frequency,type,correct\n1,a,x,2,t,1\n1,b,x,0,t,0\n"
GIN = "TRAIN_STEPS = 3\ncoarse/StageConfig.network = @TransformerConfig()\nA = {'b': (1, %C)}\n"


@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        (
            "a.csv",
            'path,speaker,text,split,offset\na.wav,7,"Yes, no",dev,0\nb.wav,8,Hi,train,0\n',
            corpus.listed,
        ),
        ("a.jsonl", '{"path": "a.wav", "speaker": 7}\n{"audio": "b.wav", "text": "Hi"}\n', corpus.listed),
        ("gold.csv", GOLD, lambda path: slm21.read_pairs(path, "lexical")),
        ("gold.csv", GOLD, lambda path: slm21.read_pairs(path, "syntactic")),
        ("a.item", "#file onset offset #phone a b c\na 0.5 1 b c d 7\n", abx_items.read_items),
        ("a.gin", GIN, lambda path: Reader(parse(["train", f"--gin_file={path}"])).given()),
    ],
)
@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_spoilt_text_is_read_or_refused_and_never_crashes(tmp_path, name, text, read):
    refused = 0
    for seed in range(300):
        (tmp_path / name).write_bytes(spoilt(text, random.Random(seed)).encode())
        try:
            read(tmp_path / name)
        except UserError:
            refused += 1
    assert 0 < refused < 300


def leaves(content):
    for key, value in content.items():
        yield content, key
        yield from leaves(value) if isinstance(value, dict) else ()


def test_a_manifest_with_any_value_spoilt_opens_or_is_refused(tmp_path):
    bundle, rng = shutil.copytree(STORED / "bundle", tmp_path / "bundle"), random.Random(0)
    text, opened = (bundle / "bundle.json").read_text(), 0
    for _ in range(300):
        owner, key = rng.choice(list(leaves(content := json.loads(text))))
        owner[key] = rng.choice([None, 0, -1, 10**12, 0.5, "x", "fine", "1/0", [], {}, True])
        (bundle / "bundle.json").write_text(json.dumps(content))
        with contextlib.suppress(UserError):
            opened += all(spec.tokens.shapes and spec.tokens.target for spec in Parts(bundle).specs.values())
    assert 0 < opened < 300
