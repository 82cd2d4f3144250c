import functools
import os
import shutil

import jax
import numpy as np
import optax
import pytest
from builders import in_new_process, random_tokens, stage_spec, token_layout, train_command
from tensorboardX.proto.event_pb2 import Event

from audiolm_jax import sharding
from audiolm_jax.cli.main import execute
from audiolm_jax.errors import UserError
from audiolm_jax.models.stage import Stage
from audiolm_jax.pipeline.train import stored_weights
from audiolm_jax.storage import checkpoints
from audiolm_jax.training import logs
from audiolm_jax.training.optimizers import OptimizerConfig, learning_rate
from audiolm_jax.training.steps import Steps

PERIODS = ["--gin.TrainerConfig.checkpoint_period=5", "--gin.TrainerConfig.log_period=2"]


def gradient_step(spec, microbatches=1):
    """The weights after one step of plain SGD on examples of unequal length, and the loss."""
    rng, tokens = np.random.default_rng(0), spec.tokens
    batch = tokens.batch([tokens.example(random_tokens(tokens, n, rng), 0, n) for n in (12, 1, 7, 3, 12)], 6)
    steps = Steps(functools.partial(Stage, spec), optax.sgd(1.0), sharding.make_mesh(1), microbatches)
    state, metrics = steps.train(steps.initial(jax.random.key(0), {}), batch, jax.random.key(1), 1)
    return {"loss": logs.means([metrics])["loss"], **state.weights}


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=tolerance, err_msg=name)


def weights(model_dir):
    return stored_weights(checkpoints.find(model_dir))


@pytest.mark.parametrize(("stage", "layout"), [("semantic", "aligned"), ("coarse", "paper")])
def test_microbatched_equals_whole(stage, layout):
    spec = stage_spec(token_layout(stage, layout))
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
    scalar = Event(summary={"value": [{"tag": "eval/loss", "simple_value": rows[-1]["eval/loss"]}]})
    assert scalar.SerializeToString() in next(trained.glob("events.out.tfevents.*")).read_bytes()


def test_resumed_equals_uninterrupted(trained, records_dir, tmp_path):
    model_dir = shutil.copytree(trained, tmp_path / "model")
    (model_dir / "checkpoint_10").rename(
        model_dir / "checkpoint_10.orbax-checkpoint-tmp"
    )  # killed in mid-save
    execute(train_command("coarse", records_dir, model_dir, 10, *PERIODS))
    assert_close(weights(model_dir), weights(trained), tolerance=0)
    losses = [
        [(row["step"], row["loss"]) for row in logs.read_metrics(folder)] for folder in (model_dir, trained)
    ]
    assert losses[0] == losses[1]


def test_the_saved_config_alone_trains_the_same_model(trained, tmp_path):
    execute(["train", f"--gin_file={trained / 'config.gin'}", f"--gin.MODEL_DIR={tmp_path}"])
    assert_close(weights(tmp_path), weights(trained), tolerance=0)


def test_sharded_equals_single(trained, records_dir, tmp_path):
    mesh = ["--gin.TrainerConfig.num_partitions=2", "--gin.TrainerConfig.num_microbatches=1"]
    command = train_command("coarse", records_dir, tmp_path, 10, *PERIODS, *mesh)
    result = in_new_process(*command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"})
    assert result.returncode == 0, result.stderr
    assert "'model'" in (tmp_path / "model-info.txt").read_text()
    assert_close(weights(tmp_path), weights(trained), tolerance=2e-4)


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


def test_a_directory_is_not_resumed_with_another_model(trained, records_dir):
    config = (trained / "config.gin").read_text()
    with pytest.raises(UserError, match=r"layout was 'aligned' and is now 'paper'"):
        execute(train_command("coarse", records_dir, trained, 20, "--gin.LAYOUT=paper"))
    assert (trained / "config.gin").read_text() == config


def test_a_config_that_no_run_wrote_is_not_overwritten(records_dir, tmp_path):
    (tmp_path / "config.gin").write_text("# mine")
    with pytest.raises(UserError, match="would overwrite"):
        execute(train_command("coarse", records_dir, tmp_path, 1))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["# mine"]


def test_a_run_that_diverges_stops_and_saves_nothing(records_dir, tmp_path):
    with pytest.raises(UserError, match="not finite"):
        execute(train_command("coarse", records_dir, tmp_path, 10, *PERIODS, "--gin.LEARNING_RATE=1e30"))
    assert checkpoints.latest(tmp_path) is None
