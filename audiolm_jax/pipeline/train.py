"""Trains one stage, on records or on a seqio task."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from audiolm_jax import hosts, runtime
from audiolm_jax.data import loader, statistics
from audiolm_jax.data.tasks import Task
from audiolm_jax.errors import UserError
from audiolm_jax.models import code_table
from audiolm_jax.models.layout import STAGES, Example, IdRange, TokenLayout
from audiolm_jax.models.spec import Spec
from audiolm_jax.models.stage import StageSpec
from audiolm_jax.models.stored import read_spec
from audiolm_jax.paths import Location
from audiolm_jax.pipeline import model_dirs, paper, training_samples, verdicts
from audiolm_jax.pipeline.train_job import TrainJob
from audiolm_jax.storage import checkpoints, documents
from audiolm_jax.storage.records import Records, Split
from audiolm_jax.training import memory, trainer

log = logging.getLogger(__name__)


class _Data(NamedTuple):
    tokens: TokenLayout
    feed: loader.Feed
    examples: Callable[[Split, int], list[Example]]  # up to so many, the same on every host
    task: Task | None  # over the records, if there are any


class Prepared(NamedTuple):
    data: _Data
    spec: Spec
    vectors: dict[str, np.ndarray]  # the weights that are never trained
    description: checkpoints.Description


def stored_spec(checkpoint: checkpoints.Checkpoint) -> Spec:
    return read_spec(checkpoint.description().model, checkpoint.path)


def _without_remat(spec: Spec) -> Spec:
    """It changes no result, so a run may switch it, and it is not stored."""
    return dataclasses.replace(spec, network=dataclasses.replace(spec.network, remat=False))


def _warm_start(path: Location, spec: Spec) -> Mapping[str, Any]:
    checkpoint = checkpoints.find(path)
    stored = stored_spec(checkpoint)
    # The crop and the ways of training and decoding may change; the tokens and the weights' shapes may not.
    free = (
        {"dtype", "z_loss", "mean_duration", "token_dropout", "passes"}
        & vars(stored).keys()
        & vars(spec).keys()
    )
    alike = dataclasses.replace(
        spec,
        tokens=dataclasses.replace(spec.tokens, frames=stored.tokens.frames),
        network=dataclasses.replace(
            spec.network, dropout_rate=stored.network.dropout_rate, remat=stored.network.remat
        ),
        **{name: getattr(stored, name) for name in free},
    )
    if alike != stored:
        raise UserError(f"{checkpoint.path} is of another model: {documents.differences(stored, alike)}.")
    return checkpoint.read("weights")


def _open_data(job: TrainJob) -> _Data:
    config, seed = job.model, job.trainer.random_seed
    sets = {Records(root): weight for root, weight in job.records_dir.items()}
    task = Task(sets, config.task) if sets else None
    if task and job.task in STAGES:
        return _Data(task.tokens, loader.RecordsFeed(task, seed), task.tiles, task)
    if job.task in STAGES or not (task or config.name == "semantic"):
        raise UserError("No value is set for RECORDS_DIR. Add --gin.RECORDS_DIR=VALUE.")
    from audiolm_jax.data import seqio_feed

    tokens = (
        task.tokens if task else seqio_feed.layout_without_records(job.task, job.task_feature_lengths or {})
    )
    feed = seqio_feed.SeqioFeed(job.task, tokens, seed)
    return _Data(tokens, feed, feed.examples, task)


def _vectors(task: Task | None, ids: IdRange | None) -> Any:
    vectors = task.records.vectors(ids.stream) if task and ids else None
    return None if ids is None or vectors is None else code_table.features(vectors[ids.columns])


def prepare(job: TrainJob, dtype: runtime.ComputeType | None = None) -> Prepared:
    """`dtype` is for a job that names none. Without it, a run keeps its own or takes the fastest here."""
    config, data = job.model, _open_data(job)
    if job.token_rates != "any":
        paper.require_rates(data.tokens, paper.RATES[job.token_rates])
    resumed = None if dtype else checkpoints.described(job.model_dir)
    stored = stored_spec(resumed) if resumed else None
    ranges = {"source_vectors": data.tokens.source, "target_vectors": data.tokens.target}
    found = {name: _vectors(data.task, ids) for name, ids in ranges.items() if config.code_vectors}
    vectors = {name: values for name, values in found.items() if values is not None}
    source_depth, target_depth = (vectors[name].shape[-1] if name in vectors else None for name in ranges)
    spec = config.spec(data.tokens, dtype or (stored.dtype if stored else runtime.fastest_compute_type()))
    spec = dataclasses.replace(spec, source_depth=source_depth, target_depth=target_depth)
    if isinstance(spec, StageSpec) and data.task and config.name == "semantic":
        spec = dataclasses.replace(spec, mean_duration=statistics.mean_duration(data.task))
    tokenizers = {
        str(name): data.task.records.stream_manifest(name).tokenizer
        for name in data.tokens.streams
        if data.task
    }
    training = job.trainer.identity | data.feed.identity
    description = checkpoints.Description(documents.to_json(_without_remat(spec)), tokenizers, training)
    return Prepared(data, spec, vectors, description)


def train(job: TrainJob, config_text: str) -> None:
    """`config_text` is kept in the model directory as the record of the run."""
    runtime.enable_compilation_cache()
    model_dirs.require_own(job.model_dir)
    settings, (data, spec, vectors, description) = job.trainer, prepare(job)
    tokens, start = data.tokens, job.initial_checkpoint_path
    held_out, seen = (
        data.examples("validation", settings.eval_examples),
        data.examples("train", statistics.SAMPLE),
    )
    if not seen:
        raise UserError(f"The task {job.task} has no examples in a split named train.")
    if not held_out:
        log.warning(
            "Nothing is held out, which takes two files or a validation split, so there is no such loss."
        )
    unigram = statistics.unigram(tokens, seen)
    counted = {"unigram": unigram.astype(np.float32)}
    # A new model starts as the unigram model, so that a short run spends no steps on counting.
    fresh = vectors | {"head_bias": np.log(unigram[:, :-1] * tokens.target.size).astype(np.float32)}
    problem = trainer.Problem(
        build=spec.build,
        description=description,
        given_weights=lambda: {**(_warm_start(start, spec) if start else fresh), **counted},
        feed=data.feed,
        held_out=loader.fixed_batches(tokens, held_out, settings.batch_size),
        baselines=statistics.unigram_losses(tokens, unigram, held_out) if held_out else {},
        flops_per_example=lambda _: spec.training_flops(),
        sample=training_samples.sampler(spec, data.task.records) if data.task else None,
        forms=memory.forms_of(spec),
    )

    def on_start() -> None:
        model_dirs.keep_config(job.model_dir, config_text)
        departures = paper.departures(spec, settings.batch_size, settings.train_steps)
        log.info("Unlike the paper: %s.", "; ".join(departures))

    trainer.train(problem, settings, job.model_dir, on_start)
    if hosts.is_first():
        verdicts.on_stage(job.model.name, job.model_dir)
