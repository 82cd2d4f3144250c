"""tests/stored holds one of each format. Those files never change: a new version gets files of its own."""

import json
import shutil

import jax
import numpy as np
import pytest
from builders import STORED, melody

import audiolm_jax
from audiolm_jax.cli.main import execute
from audiolm_jax.data.tasks import Task, TaskConfig
from audiolm_jax.errors import UserError
from audiolm_jax.evaluation.listening import tally
from audiolm_jax.generation.parts import Parts
from audiolm_jax.storage import checkpoints, results
from audiolm_jax.storage.records import Records
from audiolm_jax.training import logs


def test_the_tokenizers_give_the_tokens_that_the_records_hold():
    parts, records = Parts(STORED / "bundle"), Records(STORED / "records")
    segment = records.segments("train")[0]
    wave = (melody(1.2, 16000, seed=0) * 32768).round()[: segment.length * 640] / 32768
    codes = records.tokens("acoustic", "train", 0)
    assert (segment.source, codes.shape) == ("clip0.wav", (segment.length, 3))
    np.testing.assert_array_equal(parts.codec.encode(wave), codes)
    (tokens,) = parts.semantic_tokenizer.encode_batch([wave])
    np.testing.assert_array_equal(tokens, records.tokens("semantic", "train", 0)[:, 0])
    np.testing.assert_allclose(
        parts.codec.decode(codes)[1000::3000][:3], [0.0059411, -0.005981, -0.035029], rtol=1e-3
    )


@pytest.mark.parametrize(
    ("name", "loss"), [("semantic", 1.985), ("coarse", 5.5673), ("fine", 2.2031), ("soundstorm", 1.8976)]
)
def test_each_stage_of_the_bundle_has_the_held_out_loss_that_it_was_trained_to(name, loss):
    task = Task(Records(STORED / "records"), TaskConfig(name, coarse_levels=2, crop_seconds=0.4))
    examples = task.tiles("validation", 99)
    batch = task.tokens.batch(examples, len(examples))
    total = jax.jit(lambda model: model.loss(batch, None)[1]["loss"])(Parts(STORED / "bundle").stage(name))
    assert total.sum / total.weight == pytest.approx(loss, abs=1e-3)


def test_the_checkpoint_trains_on(tmp_path):
    model_dir = shutil.copytree(STORED / "model", tmp_path / "model")
    places = f"--gin.MODEL_DIR={model_dir}", f"--gin.RECORDS_DIR={STORED / 'records'}"
    execute(["train", f"--gin_file={model_dir / 'config.gin'}", *places, "--gin.TRAIN_STEPS=6"])
    assert [row["step"] for row in logs.read_metrics(model_dir)] == [4, 6]
    assert logs.read_metrics(model_dir)[-1]["eval/loss"] == pytest.approx(3.579, abs=1e-2)


def test_the_ratings_give_the_stored_result():
    result = tally.result(STORED / "listening/real_or_generated")
    assert results.found_in(STORED / "listening") == [result]
    assert next(iter(result.rows.values())).cells["share"].value == 50


@pytest.mark.parametrize(
    ("name", "open_it"),
    [
        ("bundle/bundle.json", lambda root: audiolm_jax.load(root / "bundle")),
        ("bundle/codec/config.json", lambda root: audiolm_jax.load_codec(root / "bundle/codec")),
        ("bundle/semantic_tokenizer/semantic.json", lambda root: Parts(root / "bundle").semantic_tokenizer),
        ("records/records.json", lambda root: Records(root / "records")),
        ("records/acoustic/stream.json", lambda root: Records(root / "records").stream("acoustic")),
        ("model/checkpoint_4/description/metadata", lambda root: checkpoints.whole(root / "model")),
        ("listening/*/trials.json", lambda root: tally.result(root / "listening/real_or_generated")),
        ("listening/*/ratings/*", lambda root: tally.result(root / "listening/real_or_generated")),
    ],
)
def test_a_newer_version_is_refused(tmp_path, name, open_it):
    root = shutil.copytree(STORED, tmp_path / "stored")
    (path,) = root.glob(name)
    path.write_text(path.read_text().replace('"version": 1', '"version": 2', 1))
    assert json.loads(path.read_text())["version"] == 2
    with pytest.raises(UserError, match=r"has version 2 of .* Upgrade audiolm-jax"):
        open_it(root)
