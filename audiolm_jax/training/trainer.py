"""The one training loop. Every host runs all of it, and the first also holds the lease and the logs."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from audiolm_jax import hosts
from audiolm_jax.audio import Clip
from audiolm_jax.data.loader import Feed
from audiolm_jax.errors import UserError
from audiolm_jax.exits import PreemptedTogether
from audiolm_jax.models.losses import Metrics
from audiolm_jax.paths import Location
from audiolm_jax.storage import checkpoint_writer, checkpoints, documents, lease
from audiolm_jax.training import boards, host_rows, logs, memory, stopping
from audiolm_jax.training.config import TrainerConfig
from audiolm_jax.training.optimizers import learning_rate
from audiolm_jax.training.pace import Pace
from audiolm_jax.training.steps import Batch, Build, Outcome, Steps, TrainState, make_steps

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Problem:
    """What to train, and on what."""

    build: Build
    description: checkpoints.Description
    given_weights: Callable[[], Mapping[str, Any]]  # those that a new run does not draw at random
    feed: Feed
    held_out: Sequence[Batch]  # whole batches, the same on every host
    # Logged beside the held-out metrics. With `unigram_loss` among them, the best step is kept.
    baselines: Mapping[str, float]
    flops_per_example: Callable[[int], float]  # at a step
    sample: Callable[[Mapping[str, Any]], Mapping[str, Clip]] | None = None  # from weights on the host
    forms: tuple[memory.Form, ...] = ()  # to choose from by memory, where microbatches change no result


def _beside_weights(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path({"": state.optimizer, "skipped": state.skipped})
    return {jax.tree_util.keystr(path, simple=True, separator="/").lstrip("/"): x for path, x in leaves}


def _restore(checkpoint: checkpoints.Checkpoint, shapes: TrainState) -> TrainState:
    named = _beside_weights(shapes)
    stored = checkpoint.restore("optimizer", named)
    rest = jax.tree.unflatten(jax.tree.structure(shapes[1:]), [stored[name] for name in named])
    return TrainState(checkpoint.restore("weights", shapes.weights), *rest)


@dataclasses.dataclass
class _Loop:
    problem: Problem
    config: TrainerConfig
    model_dir: Location
    steps: Steps
    writer: checkpoint_writer.Writer
    run_log: logs.RunLog | None
    told_to_stop: Callable[[], bool]
    still_alive: Callable[[], None]

    def __post_init__(self) -> None:
        self._share = host_rows.share_of(self.steps.rows, self.config.batch_size)
        self._rate = jax.jit(learning_rate(self.config.optimizer, self.config.train_steps))
        self._pace = Pace()

    def _on_devices(self, own_rows: Batch) -> Batch:
        return host_rows.to_devices(own_rows, self.steps.rows, self.config.batch_size)

    def _fit(self, *arguments: Any) -> None:
        """Compiles the step in the form that suits the devices' memory, and says which that is."""
        forms, compile_as = (
            self.problem.forms,
            functools.partial(memory.compiled, arguments=lambda _: arguments),
        )
        if forms:
            fit = memory.fitted(forms, self.config, memory.device_bytes(), compile_as)
        else:
            fit = compile_as(memory.Form(self.problem.build), self.config)
        self.steps = fit.steps
        if self.run_log:
            log.info(fit.summary())
            logs.write_model_info(
                self.model_dir, fit.steps.variables, fit.steps.shapes.weights, fit.summary()
            )

    def _check(self, outcome: Outcome, step: int) -> int:
        """Waits for a step, and returns how many in a row were skipped. No run ends on a streak."""
        in_a_row = int(outcome.skipped.in_a_row)
        if in_a_row >= self.config.max_skipped_steps or (in_a_row > 1 and step == self.config.train_steps):
            raise UserError(
                f"The loss or its gradient was not finite in {in_a_row} steps in a row, up to step {step}. "
                "Start a new directory from the last checkpoint, with a lower learning rate."
            )
        return in_a_row

    def _evaluate(self, state: TrainState, last: bool) -> Metrics:
        """Gives way to SIGTERM, unless the run is at its end anyway."""
        metrics = []
        for batch in self.problem.held_out:
            if not last and self.told_to_stop():
                return {}
            own_rows = {name: x[list(self._share.rows)] for name, x in batch.items()}
            metrics.append(jax.device_get(self.steps.evaluate(state.weights, self._on_devices(own_rows))))
            self.still_alive()
        return logs.summed(metrics) if metrics else {}

    def _scores(self, sums: Metrics) -> tuple[dict[str, float], checkpoints.HeldOut | None]:
        """For the log, and for ranking checkpoints. A tokenizer's losses do not rank: its targets move."""
        values, held_out = {**logs.means(sums), **self.problem.baselines} if sums else {}, None
        if "unigram_loss" in values and math.isfinite(values["loss"]):
            held_out = checkpoints.HeldOut(values["loss"], values["unigram_loss"], int(sums["loss"].weight))
        return {f"eval/{name}": value for name, value in values.items()}, held_out

    def _values(self, outcomes: Sequence[Outcome], step: int) -> dict[str, float]:
        sums, skipped = logs.summed(outcome.metrics for outcome in outcomes), int(outcomes[-1].skipped.in_all)
        flops = self.config.batch_size * sum(
            self.problem.flops_per_example(step - n) for n in range(len(outcomes))
        )
        return {
            **logs.means(sums),
            "learning_rate": float(self._rate(max(0, step - 1 - skipped))),
            "skipped_steps": skipped,
            **self._pace.values(
                len(outcomes), float(sums["loss"].weight), flops, self.config.train_steps - step
            ),
        }

    def _save(self, state: TrainState, step: int, held_out: checkpoints.HeldOut | None) -> None:
        if self.run_log:
            self.run_log.flush()
        readers = hosts.gather(self.problem.feed.state())
        self.writer.save(step, state.weights, _beside_weights(state), readers, held_out)

    def _sample(self, state: TrainState, step: int) -> None:
        if self.problem.sample:
            weights = self.steps.replicate(state.weights)
            if self.run_log:
                self.run_log.write_audio(step, self.problem.sample(jax.device_get(weights)))
            hosts.wait_for_all()

    def _batches(self, first: int, readers: Sequence[bytes]) -> Iterator[tuple[int, Batch]]:
        own = self.problem.feed.batches(range(first, self.config.train_steps), self._share, readers)
        with contextlib.closing(own):
            yield from enumerate(map(self._on_devices, self._pace.timed(own)), start=first + 1)

    def run(self, state: TrainState, first: int, readers: Sequence[bytes], dropout_key: jax.Array) -> None:
        config, save_due = self.config, False
        unlogged: list[Outcome] = []
        for step, batch in self._batches(first, readers):
            if step == first + 1:
                self._fit(state, batch, dropout_key, step)
            if self.run_log:
                self.run_log.before_step(step, state)
            state, outcome = self.steps.train(state, batch, dropout_key, step)
            if unlogged:  # stay one step ahead of the device, and no more
                self._check(unlogged[-1], step - 1)
            unlogged.append(outcome)
            self.still_alive()

            last, stop = step == config.train_steps, self.told_to_stop()
            evaluate = last or step % config.eval_period == 0
            sample = config.sample_period and step % config.sample_period == 0
            save_due |= step % config.checkpoint_period == 0
            if not (stop or evaluate or sample or save_due or step % config.log_period == 0):
                continue
            healthy = not self._check(outcome, step)
            values = self._values(unlogged, step)
            scores, held_out = self._scores(self._evaluate(state, last) if evaluate else {})
            if self.run_log:
                self.run_log.write(step, values | scores)
            stop = stop or self.told_to_stop()
            # Weights that may have diverged must not push the good checkpoints out.
            if last or stop or (healthy and (save_due or self.writer.would_be_best(held_out))):
                self._save(state, step, held_out)
                save_due = False
            if stop and not last:
                raise PreemptedTogether(f"Stopped on SIGTERM, with step {step} saved.")
            if sample:
                self._sample(state, step)
            unlogged = []
            self._pace.restart()


def _resume_point(description: checkpoints.Description, model_dir: Location) -> checkpoints.Checkpoint | None:
    resumed = checkpoints.described(model_dir)
    if resumed:
        resumed.require_same(description)
    return resumed


def train(problem: Problem, config: TrainerConfig, model_dir: Location, on_start: Callable[[], None]) -> None:
    """Trains up to `train_steps`, from the latest checkpoint in `model_dir` if there is one.

    The first host calls `on_start` once there is work to do and everything has been checked.
    """
    steps, resumed = make_steps(problem.build, config), _resume_point(problem.description, model_dir)
    if resumed and resumed.step >= config.train_steps and not resumed.damage():
        log.info("%s is at step %d already.", model_dir, resumed.step)
        return
    given = {} if resumed else problem.given_weights()
    if config.wandb_project:
        boards.require_wandb()

    with contextlib.ExitStack() as held:
        still_alive = held.enter_context(stopping.watchdog(config.watchdog_seconds))
        held.enter_context(lease.held_by_all(model_dir, config.lease_seconds))
        hosts.on_first(lambda: checkpoint_writer.remove_unfinished(model_dir))
        hosts.on_first(lambda: checkpoint_writer.set_aside_damaged(model_dir))
        resumed = _resume_point(problem.description, model_dir)  # the last holder may have saved since
        given = {} if resumed else given or problem.given_weights()
        first, run_log = resumed.step if resumed else 0, None
        init_key, dropout_key = jax.random.split(jax.random.key(config.random_seed))
        state = _restore(resumed, steps.shapes) if resumed else steps.initial(init_key, given)
        del given
        if hosts.is_first():
            log.info("Training %s from step %d on %s.", model_dir, first, hosts.devices())
            on_start()
            run_log = logs.RunLog(model_dir, first, config, documents.to_json(problem.description))
            held.callback(run_log.close)
        told_to_stop = held.enter_context(stopping.on_sigterm())
        writer = checkpoint_writer.Writer(
            model_dir, problem.description, config.keep_checkpoints, config.keep_period
        )
        held.callback(writer.close)
        loop = _Loop(problem, config, model_dir, steps, writer, run_log, told_to_stop, still_alive)
        loop.run(state, first, resumed.readers() if resumed else [], dropout_key)
