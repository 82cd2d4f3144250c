"""Trains a tokenizer on raw audio, and exports it."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from audiolm_jax import atomic, runtime
from audiolm_jax.audio import Clip
from audiolm_jax.data import feature_sample
from audiolm_jax.data.audio_crops import AudioCrops, Cutter
from audiolm_jax.data.corpus import Corpus, scan
from audiolm_jax.errors import UserError
from audiolm_jax.layers.weights import template_of, weights_of, with_weights
from audiolm_jax.models.layout import Example
from audiolm_jax.models.pretraining import Pretraining
from audiolm_jax.models.semantic_decoder import SemanticDecoderTraining
from audiolm_jax.models.soundstream import SoundStreamTraining
from audiolm_jax.models.stored import read_pretraining
from audiolm_jax.models.w2v_bert import W2vBertTraining
from audiolm_jax.paths import Location
from audiolm_jax.pipeline import model_dirs
from audiolm_jax.storage import checkpoints, documents
from audiolm_jax.storage.documents import TypedLocation
from audiolm_jax.tokenizers import kmeans, trained
from audiolm_jax.tokenizers.semantic import SemanticTokenizer, load_semantic
from audiolm_jax.training import trainer
from audiolm_jax.training.config import TrainerConfig

log = logging.getLogger(__name__)

_SAMPLES = 4
_RESIDUAL_FRAMES = 50  # a cluster

_reconstruct = jax.jit(lambda model, batch: model.reconstruct(batch, None)[0])


@dataclasses.dataclass(frozen=True)
class TokenizerJob:
    model: SoundStreamTraining | W2vBertTraining
    trainer: TrainerConfig
    audio: TypedLocation
    model_dir: TypedLocation
    subsets: str | tuple[str, ...] = ()
    semantic: TypedLocation | None = (
        None  # a tokenizer, from whose tokens a SoundStream's decoder learns alone
    )
    initial_checkpoint_path: TypedLocation | None = None

    def __post_init__(self) -> None:
        is_codec = isinstance(self.model, SoundStreamTraining)
        if self.semantic and not is_codec:
            raise UserError("Only a SoundStream takes a semantic tokenizer.")
        if is_codec and not self.semantic and (self.trainer.num_microbatches or 1) > 1:
            raise UserError("SoundStream's codebooks learn from the whole batch. Set num_microbatches to 1.")


def _for_tokens(model: SoundStreamTraining, tokenizer: SemanticTokenizer) -> SemanticDecoderTraining:
    if (model.network.sample_rate, model.network.hop) != (tokenizer.sample_rate, tokenizer.hop):
        raise UserError(
            f"A token of {tokenizer.name} is {tokenizer.hop} samples at {tokenizer.sample_rate} Hz, and the "
            f"decoder makes {model.network.hop} at {model.network.sample_rate}. "
            "Change SoundStreamConfig.strides."
        )
    network = dataclasses.replace(model.network, width=tokenizer.encoder.width, codes=tokenizer.clusters)
    fields: dict[str, Any] = vars(model) | {"network": network}
    return SemanticDecoderTraining(**fields, semantic=tokenizer.fingerprint)


def stored_model(checkpoint: checkpoints.Checkpoint) -> Pretraining:
    return read_pretraining(checkpoint.description().model, checkpoint.path)


def resolved_model(
    job: TokenizerJob, dtype: runtime.ComputeType
) -> tuple[Pretraining, SemanticTokenizer | None]:
    """`dtype` is for a job that names none."""
    model = dataclasses.replace(job.model, dtype=job.model.dtype or dtype)
    if job.semantic and isinstance(model, SoundStreamTraining):
        tokenizer = load_semantic(job.semantic)
        return _for_tokens(model, tokenizer), tokenizer
    return model, None


def _warm_start(path: Location, model: Pretraining) -> Mapping[str, Any]:
    checkpoint = checkpoints.find(path)
    stored, wanted = stored_model(checkpoint), weights_of(template_of(model.build))
    weights = checkpoint.read("weights")
    shapes = [{name: x.shape for name, x in each.items()} for each in (weights, wanted)]
    if shapes[0] != shapes[1] or getattr(stored, "semantic", None) != getattr(model, "semantic", None):
        raise UserError(f"{checkpoint.path} is of another model: {documents.differences(stored, model)}.")
    return weights


def _residual_codebooks(corpus: Corpus, tokenizer: SemanticTokenizer, levels: int) -> np.ndarray:
    if levels == 1:
        return tokenizer.kmeans.centroids[None]
    frames = _RESIDUAL_FRAMES * tokenizer.clusters
    features = feature_sample.sample_features(corpus, tokenizer.encoder, tokenizer.manifest.pool, frames, 1)
    return kmeans.with_residual_levels(tokenizer.kmeans, features, levels)


def _sampler(model: Pretraining, batch: Example) -> Callable[[Mapping[str, Any]], dict[str, Clip]]:
    batch = {name: x[:_SAMPLES] for name, x in batch.items()}

    def sample(weights: Mapping[str, Any]) -> dict[str, Clip]:
        made = _reconstruct(with_weights(template_of(model.build), weights), batch)
        both = {"recorded": batch["wave"], "reconstructed": np.asarray(made)}
        return {
            f"{name}/{row}": Clip(x, model.rates[0])
            for name, rows in both.items()
            for row, x in enumerate(rows)
        }

    return sample


def pretrain(job: TokenizerJob, config_text: str, corpus: Corpus | None = None) -> None:
    """`config_text` is kept in the model directory as the record of the run."""
    runtime.enable_compilation_cache()
    model_dirs.require_own(job.model_dir)
    settings, start, resumed = job.trainer, job.initial_checkpoint_path, checkpoints.described(job.model_dir)
    audio = corpus or scan(job.audio, [job.subsets] if isinstance(job.subsets, str) else job.subsets)
    dtype = (resumed and stored_model(resumed).dtype) or runtime.fastest_compute_type()
    model, tokenizer = resolved_model(job, dtype)
    cutter: Cutter = model.examples
    fresh: Callable[[], Mapping[str, Any]] = dict
    if tokenizer and isinstance(model, SemanticDecoderTraining):
        cutter, levels = functools.partial(model.examples_heard_by, tokenizer), model.network.levels
        fresh = lambda: {"codebooks": _residual_codebooks(audio, tokenizer, levels)}  # noqa: E731
    feed = AudioCrops(audio, model, cutter, settings.random_seed)
    held_out = feed.fixed_batches("validation", settings.eval_examples, settings.batch_size)
    shown = isinstance(model, SoundStreamTraining) and (held_out or feed.fixed_batches("train", 1, _SAMPLES))
    problem = trainer.Problem(
        build=model.build,
        description=checkpoints.Description(
            documents.to_json(model.stored), {}, settings.identity | feed.identity
        ),
        given_weights=functools.partial(_warm_start, start, model) if start else fresh,
        feed=feed,
        held_out=held_out,
        baselines={},
        flops_per_example=model.training_flops,
        sample=_sampler(model, shown[0]) if shown else None,
    )
    trainer.train(
        problem, settings, job.model_dir, lambda: model_dirs.keep_config(job.model_dir, config_text)
    )


def export_tokenizer(checkpoint: checkpoints.Checkpoint, out: Location) -> None:
    config, weights = stored_model(checkpoint).exported(checkpoint.read("weights"))
    with atomic.new_folder(out) as draft:
        trained.write(draft, config, weights)
    log.info("Wrote %s: %s at step %d.", out, config.FORMAT, checkpoint.step)
