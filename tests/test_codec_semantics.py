"""The codec's own first level as the semantic tokens, as the recipe `small` has it."""

import shutil

import numpy as np
import pytest
from builders import SMALLEST, random_dac

import audiolm_jax
from audiolm_jax.cli.main import execute
from audiolm_jax.data.tasks import Task, TaskConfig
from audiolm_jax.errors import UserError
from audiolm_jax.storage.records import Records


@pytest.fixture(scope="module")
def command(corpus_dir, codec_dir):
    settings = {
        "RunConfig.codec": codec_dir,
        "RunConfig.levels": 6,
        "RunConfig.least_fidelity": 0,
        "RunConfig.sample_seconds": 1,
        "StageConfig.crop_seconds": 1,
        "TRAIN_STEPS": 2,
    }
    flags = (f"--gin.{name}={x}" for name, x in settings.items())
    return ["run", "--recipe=small", f"--audio={corpus_dir}", *SMALLEST, *flags]


@pytest.fixture(scope="module")
def out(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    execute([*command, f"--out={out}"])
    return out


def test_no_encoder_is_needed_and_the_codes_are_as_with_one(out, records_dir):
    assert not list(out.rglob("semantic_tokenizer"))
    own, usual = Records(out / "records"), Records(records_dir).tokens("acoustic", "train", 0)
    np.testing.assert_array_equal(own.tokens("acoustic", "train", 0), usual)
    np.testing.assert_array_equal(own.tokens("semantic", "train", 0), usual[:, :1])


@pytest.mark.parametrize(
    ("stage", "layout", "levels"),
    [
        ("coarse", "aligned", (1, 4)),
        ("coarse", "paper", (0, 4)),
        ("soundstorm", "aligned", (1, 6)),
        ("fine", "aligned", (4, 6)),
    ],
)
def test_a_stage_that_is_told_the_first_level_in_time_does_not_model_it(out, stage, layout, levels):
    assert Task(Records(out / "records"), TaskConfig(stage, layout)).tokens.target.columns == slice(*levels)


def test_the_output_s_first_level_is_its_semantic_tokens_and_the_prompt_s_codes_stay(out, corpus_dir):
    records, model = Records(out / "records"), audiolm_jax.load(out / "bundle")
    clip, true = corpus_dir / records.segments("train")[0].source, records.tokens("acoustic", "train", 0)
    continued = model.generate(clip, seconds=2, prompt_seconds=0.8)
    assert continued.codes.shape == (35, 4)
    np.testing.assert_array_equal(continued.codes[:10], true[:10, :4])
    np.testing.assert_array_equal(continued.codes[:, 0], continued.semantic[:35])
    np.testing.assert_array_equal(model.generate(semantic_from=clip).codes[:, 0], true[:, 0])


def test_seeds_change_the_codes_only_where_the_spread_is_above_zero(out, corpus_dir):
    model, clip = audiolm_jax.load(out / "bundle"), corpus_dir / "clip2.wav"
    for spread, same in ((0, True), (1, False)):
        first, second = (model.generate(semantic_from=clip, seed=n, spread=spread).codes for n in (0, 1))
        assert np.array_equal(first, second) == same


def test_a_bundle_that_holds_a_file_of_the_user_s_is_not_replaced(command, out, tmp_path):
    copy = shutil.copytree(out, tmp_path / "copy")
    (copy / "bundle/notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"notes\.txt\. Move that away"):
        execute([*command, f"--out={copy}", "--gin.TRAIN_STEPS=3"])


def test_what_cannot_work_is_refused_at_once(command, tmp_path):
    for flag, cause in [
        (f"--gin.RunConfig.codec={random_dac(tmp_path / 'dac')}", "not trained to be semantic"),
        ("--gin.COARSE_LEVELS=1", "leaves the coarse stage none"),
    ]:
        with pytest.raises(UserError, match=cause):
            execute([*command, f"--out={tmp_path / 'out'}", flag, "--gin.RunConfig.levels=4"])
    assert not (tmp_path / "out").exists()
