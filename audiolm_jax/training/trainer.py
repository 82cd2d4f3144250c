"""The one training loop."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
from pydantic import Field, PositiveInt
from tqdm import tqdm

from audiolm_jax import sharding
from audiolm_jax.errors import UserError
from audiolm_jax.models.losses import Metrics
from audiolm_jax.storage import checkpoints
from audiolm_jax.training import logs
from audiolm_jax.training.optimizers import OptimizerConfig, learning_rate, make_optimizer
from audiolm_jax.training.steps import Batch, Build, Steps, TrainState

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainerConfig:
    train_steps: PositiveInt  # absolute: a resumed run stops here too
    batch_size: PositiveInt  # over all devices
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    num_microbatches: PositiveInt = 1
    num_partitions: PositiveInt = 1
    random_seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    log_period: PositiveInt = 25
    eval_period: PositiveInt = 1000
    eval_examples: PositiveInt = 1024  # at most
    checkpoint_period: PositiveInt = 1000
    keep_checkpoints: PositiveInt = 3


@dataclasses.dataclass(frozen=True)
class Problem:
    """What to train, and on what."""

    build: Build
    description: checkpoints.Description
    given_weights: Callable[[], Mapping[str, Any]]  # those that a new run does not draw at random
    batches: Callable[[range], Iterator[Batch]]  # one for each step
    held_out: Sequence[Batch]
    baselines: Mapping[str, float]  # logged beside the held-out metrics


def _by_name(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _restore(checkpoint: checkpoints.Checkpoint, shapes: TrainState) -> TrainState:
    named = _by_name(shapes.optimizer)
    stored = checkpoint.restore("optimizer", named)
    optimizer = jax.tree.unflatten(jax.tree.structure(shapes.optimizer), [stored[name] for name in named])
    return TrainState(checkpoint.restore("weights", shapes.weights), optimizer)


def make_steps(build: Build, config: TrainerConfig) -> Steps:
    mesh = sharding.make_mesh(config.num_partitions)
    if config.batch_size % (mesh.shape["data"] * config.num_microbatches):
        raise UserError(
            f"A batch of {config.batch_size} cannot be split over {mesh.shape['data']} replicas and "
            f"{config.num_microbatches} microbatches. Change BATCH_SIZE or num_microbatches."
        )
    return Steps(build, make_optimizer(config.optimizer, config.train_steps), mesh, config.num_microbatches)


def train(problem: Problem, config: TrainerConfig, model_dir: Path, on_start: Callable[[], None]) -> None:
    """Trains up to `train_steps`, from the latest checkpoint in `model_dir` if there is one.

    `on_start` is called once there is work to do and everything has been checked.
    """
    resumed = checkpoints.latest(model_dir)
    first = resumed.step if resumed else 0
    if first >= config.train_steps:
        log.info("%s is at step %d already.", model_dir, first)
        return
    steps = make_steps(problem.build, config)
    init_key, dropout_key = jax.random.split(jax.random.key(config.random_seed))
    state = _restore(resumed, steps.shapes) if resumed else steps.initial(init_key, problem.given_weights())
    rate = jax.jit(learning_rate(config.optimizer, config.train_steps))
    logs.write_model_info(model_dir, steps.variables, steps.shapes.weights)
    on_start()

    with (
        checkpoints.Writer(model_dir, problem.description, config.keep_checkpoints) as writer,
        contextlib.closing(logs.MetricsLog(model_dir, first)) as metrics_log,
        tqdm(
            desc=model_dir.name, initial=first, total=config.train_steps, unit="step", disable=None
        ) as progress,
    ):
        unlogged: list[Metrics] = []
        since = time.perf_counter()
        for step, batch in enumerate(problem.batches(range(first, config.train_steps)), start=first + 1):
            state, metrics = steps.train(state, batch, dropout_key, step)
            jax.block_until_ready(unlogged[-1:])  # stay one step ahead of the device, and no more
            unlogged.append(metrics)
            progress.update()

            last = step == config.train_steps
            evaluate, save = (last or step % n == 0 for n in (config.eval_period, config.checkpoint_period))
            if not (evaluate or save or step % config.log_period == 0):
                continue
            values = logs.means(unlogged)
            if not all(map(math.isfinite, values.values())):
                raise UserError(
                    f"The loss in {model_dir} was not finite by step {step}. Lower the learning rate."
                )
            values["learning_rate"] = float(rate(step - 1))
            values["steps_per_second"] = len(unlogged) / (time.perf_counter() - since)
            progress.set_postfix(loss=f"{values['loss']:.3f}", refresh=False)
            if evaluate and problem.held_out:
                held_out = logs.means(steps.evaluate(state.weights, batch) for batch in problem.held_out)
                values |= {f"eval/{name}": value for name, value in {**held_out, **problem.baselines}.items()}
                log.info("Step %d: loss %.3f, held out %.3f.", step, values["loss"], held_out["loss"])
            metrics_log.write(step, values)
            if save:
                writer.save(step, state.weights, _by_name(state.optimizer))
            unlogged, since = [], time.perf_counter()
