"""Trains one stage on records."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from audiolm_jax import atomic, runtime
from audiolm_jax.data import loader, statistics
from audiolm_jax.data.tasks import Task
from audiolm_jax.errors import UserError
from audiolm_jax.layers.transformer import TransformerConfig
from audiolm_jax.layers.weights import weights_of
from audiolm_jax.models import code_table
from audiolm_jax.models.layout import STREAMS, IdRange, LayoutName, StageName
from audiolm_jax.models.stage import Stage, StageSpec
from audiolm_jax.paths import LocalPath
from audiolm_jax.storage import checkpoints, documents
from audiolm_jax.storage.records import Records
from audiolm_jax.training import logs, trainer

log = logging.getLogger(__name__)

CONFIG = "config.gin"


@dataclasses.dataclass(frozen=True)
class StageConfig:
    """A stage as users choose it. The records decide the rest of its `StageSpec`."""

    name: StageName
    network: TransformerConfig
    layout: LayoutName = "aligned"
    coarse_levels: PositiveInt = 4
    crop_seconds: PositiveFloat | None = None  # None is the paper's: 30, 10 or 3
    code_vectors: bool = False  # make the embeddings and heads projections of the tokenizers' own vectors
    z_loss: NonNegativeFloat = 1e-4
    dtype: runtime.ComputeType | None = None  # None is the machine's fastest, chosen when a run starts


@dataclasses.dataclass(frozen=True)
class TrainJob:
    model: StageConfig
    trainer: trainer.TrainerConfig
    records_dir: LocalPath
    model_dir: LocalPath
    task: StageName
    initial_checkpoint_path: LocalPath | None = None

    def __post_init__(self) -> None:
        if self.task != self.model.name:
            raise UserError(f"The {self.model.name} model cannot train on the {self.task} task.")


def stored_spec(checkpoint: checkpoints.Checkpoint) -> StageSpec:
    return documents.from_json(StageSpec, checkpoint.description().model, checkpoint.path)


def stored_weights(checkpoint: checkpoints.Checkpoint) -> Mapping[str, Any]:
    return checkpoint.restore("weights", weights_of(Stage.shapes_only(stored_spec(checkpoint))))


def _vectors(records: Records, ids: IdRange | None) -> Any:
    vectors = records.vectors(ids.stream) if ids else None
    return None if ids is None or vectors is None else code_table.features(vectors[ids.columns])


def _warm_start(path: Path, spec: StageSpec) -> Mapping[str, Any]:
    checkpoint = checkpoints.find(path)
    stored = stored_spec(checkpoint)
    # The crop and the way of training may change; the tokens and the weights' shapes may not.
    alike = dataclasses.replace(
        spec,
        tokens=dataclasses.replace(spec.tokens, frames=stored.tokens.frames),
        network=dataclasses.replace(
            spec.network, dropout_rate=stored.network.dropout_rate, remat=stored.network.remat
        ),
        dtype=stored.dtype,
        z_loss=stored.z_loss,
        mean_duration=stored.mean_duration,
    )
    if alike != stored:
        raise UserError(f"{checkpoint.path} is of another model: {documents.differences(stored, alike)}.")
    return jax.device_get(stored_weights(checkpoint))


def prepare(job: TrainJob) -> tuple[Task, StageSpec, dict[str, np.ndarray]]:
    """The task, the model and its fixed weights. Refuses a model directory that holds another model."""
    config, records = job.model, Records(job.records_dir)
    task = Task(records, config.name, config.layout, config.coarse_levels, config.crop_seconds)
    resumed = checkpoints.latest(job.model_dir)
    stored = stored_spec(resumed) if resumed else None
    ranges = {"source_vectors": task.tokens.source, "target_vectors": task.tokens.target}
    found = {name: _vectors(records, ids) for name, ids in ranges.items() if config.code_vectors}
    vectors = {name: values for name, values in found.items() if values is not None}
    source_depth, target_depth = (vectors[name].shape[-1] if name in vectors else None for name in ranges)
    spec = StageSpec(
        task.tokens,
        config.network,
        dtype=config.dtype or (stored.dtype if stored else runtime.fastest_compute_type()),
        z_loss=config.z_loss,
        source_depth=source_depth,
        target_depth=target_depth,
        mean_duration=statistics.mean_duration(task) if config.name == "semantic" else 1.0,
    )
    if stored and stored != spec:
        raise UserError(
            f"{job.model_dir} holds a run with another model or other records "
            f"({documents.differences(stored, spec)}). Choose another directory."
        )
    return task, spec, vectors


def train(job: TrainJob, config_text: str) -> None:
    """`config_text` is kept in the model directory as the record of the run."""
    runtime.enable_compilation_cache()
    if (job.model_dir / CONFIG).exists() and not (job.model_dir / logs.MODEL_INFO).exists():
        raise UserError(f"Training would overwrite {job.model_dir / CONFIG}. Choose another MODEL_DIR.")
    settings, (task, spec, vectors) = job.trainer, prepare(job)
    held_out = task.tiles("validation", settings.eval_examples)
    if not held_out:
        log.warning("The records hold out no audio, which takes two files, so there is no held-out loss.")
    start, unigram = job.initial_checkpoint_path, statistics.unigram(task)
    # A new model starts as the unigram model, so that a short run spends no steps on counting.
    fresh = vectors | {"head_bias": np.log(unigram[:, :-1] * task.tokens.target.size).astype(np.float32)}
    tokenizers = {str(name): task.records.stream_manifest(name).tokenizer for name in STREAMS[job.task]}
    problem = trainer.Problem(
        build=functools.partial(Stage, spec),
        description=checkpoints.Description(documents.to_json(spec), tokenizers),
        given_weights=lambda: _warm_start(start, spec) if start else fresh,
        batches=functools.partial(loader.training_batches, task, settings.batch_size, settings.random_seed),
        held_out=loader.fixed_batches(task, held_out, settings.batch_size),
        baselines={"unigram_loss": statistics.unigram_loss(task, unigram, held_out)} if held_out else {},
    )
    trainer.train(
        problem, settings, job.model_dir, lambda: atomic.write_text(job.model_dir / CONFIG, config_text)
    )
