import io
import os
import shutil

import jax
import numpy as np
import optax
import pytest
import tensorflow as tf
from builders import in_new_process, random_tokens, slow, stage_spec, token_layout, train_command, weights
from tensorboardX.proto.event_pb2 import Event

from audiolm_jax import audio, sharding
from audiolm_jax.cli.main import execute
from audiolm_jax.errors import UserError
from audiolm_jax.storage import checkpoints
from audiolm_jax.storage.records import Records
from audiolm_jax.training import logs
from audiolm_jax.training.optimizers import OptimizerConfig, learning_rate
from audiolm_jax.training.steps import Steps

PERIODS = ["--gin.TrainerConfig.checkpoint_period=5", "--gin.TrainerConfig.log_period=2"]


def gradient_step(spec, microbatches=1):
    """The weights after one step of plain SGD on examples of unequal length, and the loss."""
    rng, tokens = np.random.default_rng(0), spec.tokens
    batch = tokens.batch([tokens.example(random_tokens(tokens, n, rng), 0, n) for n in (12, 1, 7, 3, 12)], 6)
    steps = Steps(
        spec.build,
        optax.sgd(1.0),
        sharding.Partitioner(sharding.make_mesh()),
        microbatches,
    )
    state, outcome = steps.train(steps.initial(jax.random.key(0), {}), batch, jax.random.key(1), 1)
    return {"loss": logs.means(outcome.metrics)["loss"], **state.weights}


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=tolerance, err_msg=name)


@pytest.mark.parametrize(("stage", "layout"), [("semantic", "aligned"), ("coarse", "paper")])
def test_microbatched_equals_whole_with_dropout_on(stage, layout):
    spec = stage_spec(token_layout(stage, layout), dropout_rate=0.2)
    assert_close(gradient_step(spec, microbatches=3), gradient_step(spec))


def test_rematerialised_equals_stored_with_dropout_on():
    tokens = token_layout("fine", "aligned")
    stored = gradient_step(stage_spec(tokens, dropout_rate=0.3))
    assert_close(gradient_step(stage_spec(tokens, dropout_rate=0.3, remat=True)), stored)


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ("constant * linear_warmup * cosine_to_tenth", [1, 2, 1.1, 0.2]),
        ("constant * rsqrt_decay", [0.2, 0.2, 0.1, 2 / 700**0.5]),
        ("constant * linear_warmup * rsqrt_normalized_decay", [1, 2, 1, 2 / 7**0.5]),
        ("constant*decay_every", [2, 2, 1, 0.5]),
        ("linear_decay", [1, 2, 0, 0]),
        ("constant * linear_warmup * linear_to_zero", [1, 2, 1, 0]),
    ],
)
def test_learning_rates(factors, expected):
    config = OptimizerConfig(factors=factors, base_learning_rate=2, warmup_steps=100, steps_per_decay=300)
    assert [learning_rate(config, 700)(np.array(step)) for step in (50, 100, 400, 700)] == pytest.approx(
        expected, 1e-5
    )


@pytest.fixture(scope="module")
def trained(records_dir, tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("coarse")
    execute(train_command("coarse", records_dir, model_dir, 10, *PERIODS))
    return model_dir


def test_a_model_directory_holds_its_config_logs_and_checkpoints(trained):
    assert {"config.gin", "model-info.txt", "checkpoint_5", "checkpoint_10"} <= {
        p.name for p in trained.iterdir()
    }
    rows = logs.read_metrics(trained)
    assert [row["step"] for row in rows] == [2, 4, 5, 6, 8, 10]
    levels = [rows[-1][f"eval/loss_level_{level}"] for level in range(4)]
    assert np.mean(levels) == pytest.approx(rows[-1]["eval/loss"])
    assert rows[0]["tokens_per_second"] / rows[0]["steps_per_second"] > 4 * 25 * 4
    assert all(
        0 < row["mfu"] < 1 and 0 < row["data_wait_share"] < 1 and row["gradient_norm"] > 0 for row in rows
    )
    assert [row["seconds_left"] * row["steps_per_second"] for row in rows] == pytest.approx(
        [8, 6, 5, 4, 2, 0]
    )
    scalar = Event(summary={"value": [{"tag": "eval/loss", "simple_value": rows[-1]["eval/loss"]}]})
    assert scalar.SerializeToString() in next(trained.glob("events.out.tfevents.*")).read_bytes()


def test_the_saved_config_alone_trains_the_same_model(trained, tmp_path):
    execute(["train", f"--gin_file={trained / 'config.gin'}", f"--gin.MODEL_DIR={tmp_path}"])
    assert_close(weights(tmp_path), weights(trained), tolerance=0)


def test_a_warm_start_takes_the_weights_and_counts_from_zero(trained, records_dir, tmp_path):
    start = [f"--gin.INITIAL_CHECKPOINT_PATH={trained}", *PERIODS]
    execute(train_command("coarse", records_dir, tmp_path / "a", 1, *start))  # the first step's rate is 0
    assert_close(weights(tmp_path / "a"), weights(trained), tolerance=0)
    with pytest.raises(UserError, match=r"another model.*layers was 2 and is now 3"):
        execute(
            train_command(
                "coarse", records_dir, tmp_path / "b", 1, *start, "--gin.TransformerConfig.layers=3"
            )
        )
    assert not (tmp_path / "b").exists()


def test_adafactor_trains_and_resumes(records_dir, tmp_path):
    flags = [*PERIODS, "--gin.OptimizerConfig.name=adafactor", "--gin.OptimizerConfig.factors=constant"]
    for steps in (5, 40):
        execute(train_command("fine", records_dir, tmp_path, steps, *flags, "--gin.LEARNING_RATE=0.1"))
    first, *_, last = logs.read_metrics(tmp_path)
    assert (last["step"], last["loss"] < first["loss"] - 0.1) == (40, True)


@pytest.mark.parametrize(
    ("flag", "difference"),
    [
        ("--gin.LAYOUT=paper", "layout was 'aligned' and is now 'paper'"),
        ("--gin.BATCH_SIZE=8", "batch_size was 4 and is now 8"),
        ("--gin.LEARNING_RATE=0.5", "base_learning_rate was 0.003 and is now 0.5"),
        ("--gin.RANDOM_SEED=1", "random_seed was 0 and is now 1"),
    ],
)
def test_a_directory_is_not_resumed_with_other_settings(trained, records_dir, flag, difference):
    config = (trained / "config.gin").read_text()
    with pytest.raises(UserError, match=difference):
        execute(train_command("coarse", records_dir, trained, 20, flag))
    assert (trained / "config.gin").read_text() == config


def test_records_may_move_but_not_change(trained, records_dir, tmp_path):
    moved = shutil.copytree(records_dir, tmp_path / "records")
    execute(train_command("coarse", moved, trained, 10, "--gin.TransformerConfig.remat=True"))
    manifest = (moved / "records.json").read_text()
    (moved / "records.json").write_text(manifest.replace(Records(moved).manifest.corpus, "other"))
    with pytest.raises(UserError, match=r"records was .* and is now .*other"):
        execute(train_command("coarse", moved, trained, 10))


@pytest.mark.parametrize("stage", [slow("coarse"), "fine"])
def test_samples_reach_tensorboard_and_a_profile_is_written(records_dir, tmp_path, stage):
    flags = ["--gin.TrainerConfig.sample_period=3", "--gin.TrainerConfig.profile_steps=(2, 3)"]
    execute(train_command(stage, records_dir, tmp_path, 4, *flags))
    (path,) = tmp_path.glob("samples/events.*")
    (event,) = (Event.FromString(x.numpy()) for x in tf.data.TFRecordDataset(str(path)).skip(1))
    clips = {
        x.tag: audio.joined(audio.stream_audio(io.BytesIO(x.audio.encoded_audio_string)))
        for x in event.summary.value
    }
    assert (event.step, set(clips)) == (3, {"recorded/0", "generated/0"})
    assert clips["recorded/0"].seconds == clips["generated/0"].seconds >= 2
    assert not np.array_equal(clips["recorded/0"].wave, clips["generated/0"].wave)
    assert next(tmp_path.glob("plugins/profile/*/*.xplane.pb")).stat().st_size


@pytest.mark.slow
def test_weights_and_biases_gets_the_metrics_offline(records_dir, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    folders = {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    flags = ["--gin.TrainerConfig.wandb_project=mine", "--gin.TrainerConfig.sample_period=3"]
    result = in_new_process(
        *train_command("coarse", records_dir, tmp_path / "m", 4, *flags), env=os.environ | offline | folders
    )
    assert result.returncode == 0, result.stderr
    (run,) = tmp_path.glob("wandb/offline-run-*")
    assert (
        repr(logs.read_metrics(tmp_path / "m")[-1]["eval/loss"]).encode()
        in next(run.glob("*.wandb")).read_bytes()
    )
    assert len(list(run.rglob("*.wav"))) == 2


def test_a_config_that_no_run_wrote_is_not_overwritten(records_dir, tmp_path):
    (tmp_path / "config.gin").write_text("# mine")
    with pytest.raises(UserError, match="would overwrite"):
        execute(train_command("coarse", records_dir, tmp_path, 1))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["# mine"]


def test_a_run_that_diverges_stops_and_saves_nothing(records_dir, tmp_path):
    with pytest.raises(UserError, match="not finite"):
        execute(train_command("coarse", records_dir, tmp_path, 10, *PERIODS, "--gin.LEARNING_RATE=1e30"))
    assert checkpoints.latest(tmp_path) is None
